"""The sentence-transformers export, loaded by sentence-transformers and by transformers."""

import numpy as np
import pytest
import scipy.special

import flaxtune as ft
from tests.helpers.text_data import make_sentences
from tests.helpers.tiny_models import write_tiny_bert

pytestmark = pytest.mark.slow

TEXTS = make_sentences(5, seed=2)[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text_run")
    model = write_tiny_bert(directory / "bert")
    return ft.fine_tune(make_sentences(60), model, directory / "run", schedule="full", epochs=1, quiet=True)


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert run.export(directory) == "sentence-transformers"
    return directory


def test_sentence_transformers_computes_the_runs_logits(run, export_directory):
    import sentence_transformers

    logits = sentence_transformers.SentenceTransformer(str(export_directory)).encode(TEXTS)
    np.testing.assert_allclose(scipy.special.softmax(logits, axis=1), run.probabilities(TEXTS), atol=1e-4)


def test_transformers_computes_the_runs_embeddings(run, export_directory):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
    encoder = transformers.AutoModel.from_pretrained(export_directory).eval()
    batch = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    mean_pooled = (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    np.testing.assert_allclose(mean_pooled.detach(), run.embed(TEXTS), atol=1e-4)


def test_format_of_another_input_kind_is_rejected(run, tmp_path):
    with pytest.raises(ft.InputError, match="as sentence-transformers or onnx, not as timm"):
        run.export(tmp_path, "timm")
