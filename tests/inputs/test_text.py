"""Training, prediction and export with texts."""

import csv
import json
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

import flaxtune as ft
from flaxtune.execution import stage_runner
from flaxtune.execution.compiled import CompiledFunction
from flaxtune.tasks.metrics.classification import compute_probabilities
from tests.helpers.text_data import make_sentences
from tests.helpers.tiny_models import write_tiny_bert
from tests.helpers.toy_runs import assert_close, drop_timings, run_cli, to_leaf_bytes

SETTINGS = {"epochs": 2, "batch_size": 16, "precision": "f32", "quiet": True}


def write_table(path, texts, labels):
    """Write a CSV file as a spreadsheet program does in Europe: with semicolons and a byte order mark."""
    rows = [(index, text, label) for index, (text, label) in enumerate(zip(texts, labels, strict=True))]
    with open(path, "w", newline="", encoding="utf-8-sig") as stream:
        csv.writer(stream, delimiter=";").writerows([("id", "Text", "label"), *rows])
    return path


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A table of 120 texts, 30 duplicates in upper case, and one text that looks like a formula."""
    texts, labels = make_sentences(120)
    duplicates = [f"  {text.upper()}" for text in texts[:30]]
    path = tmp_path_factory.mktemp("texts") / "texts.csv"
    return write_table(path, [*texts, *duplicates, "=red"], [*labels, *labels[:30], "red"])


@pytest.fixture(scope="module")
def run(table, bert, tmp_path_factory):
    return ft.fine_tune(table, bert, tmp_path_factory.mktemp("run"), **SETTINGS)


@pytest.mark.slow
def test_table_of_texts_trains_to_high_accuracy(run):
    assert run.summary["test"]["accuracy"] > 0.9


@pytest.mark.slow
def test_report_notes_truncated_texts(run):
    assert "texts are truncated to their first 16 tokens" in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_duplicate_texts_share_a_split(run):
    rows = list(csv.DictReader((run.folder / "splits.csv").read_text().splitlines()))
    text_split_pairs = {(row["text"].lower(), row["split"]) for row in rows}
    assert len(text_split_pairs) == len({text for text, _ in text_split_pairs}) < len(rows)


@pytest.mark.slow
def test_splits_csv_escapes_formulas_in_texts(run):
    rows = csv.DictReader((run.folder / "splits.csv").read_text().splitlines())
    assert "'=red" in [row["text"] for row in rows]


@pytest.mark.slow
def test_evaluating_splits_csv_reproduces_the_test_loss(run):
    scores = run.evaluate(run.folder / "splits.csv")
    assert scores["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-4)


@pytest.mark.slow
def test_prediction_does_not_depend_on_the_batch(run):
    texts, _ = make_sentences(7, seed=1)
    assert_close(run.probabilities(texts), np.concatenate([run.probabilities(text) for text in texts]), 1e-6)


@pytest.mark.slow
def test_few_texts_compile_fewer_functions_and_get_the_same_predictions(run):
    def predict_and_count_functions(texts):
        reloaded_run = ft.load(run.folder)
        with mock.patch.object(
            CompiledFunction, "compile", autospec=True, side_effect=CompiledFunction.compile
        ) as compile_spy:
            predictions = reloaded_run.probabilities(texts)
        return predictions, len({call.args[0] for call in compile_spy.call_args_list})

    texts, _ = make_sentences(600, seed=3)
    subset_predictions, subset_function_count = predict_and_count_functions(texts[:200])
    all_predictions, all_function_count = predict_and_count_functions(texts)
    assert_close(subset_predictions, all_predictions[:200], 1e-6)
    assert subset_function_count < all_function_count


@pytest.mark.slow
def test_coarse_length_buckets_train_the_same_model(bert, tmp_path, monkeypatch):
    """The train step takes 12 tokens. The frozen stages give it 16 in one run, and 8 or 12 in the other."""
    texts, labels = make_sentences(90)
    short_texts = [" ".join(text.split()[: 4 + index % 2 * 4]) for index, text in enumerate(texts)]
    coarse_run = ft.fine_tune((short_texts, labels), bert, tmp_path / "coarse", **SETTINGS)
    monkeypatch.setattr(stage_runner, "MIN_EXAMPLES_FOR_FINE_LENGTHS", 0)
    fine_run = ft.fine_tune((short_texts, labels), bert, tmp_path / "fine", **SETTINGS)
    expected = [record["val_loss"] for record in fine_run.history]
    assert [record["val_loss"] for record in coarse_run.history] == pytest.approx(expected, rel=1e-2)


@pytest.mark.slow
def test_run_resumed_without_the_cache_equals_an_uninterrupted_one(run, table, bert, tmp_path):
    def interrupt_at_step_3(record):
        if record["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ft.fine_tune(table, bert, tmp_path, on_step=interrupt_at_step_3, save_minutes=0, **SETTINGS)
    resumed_run = ft.fine_tune(table, bert, tmp_path, cache=False, **SETTINGS)
    assert drop_timings(resumed_run.history) == drop_timings(run.history)
    assert to_leaf_bytes(resumed_run.model) == to_leaf_bytes(run.model)


@pytest.mark.slow
def test_predict_command_accepts_a_table_and_literal_texts(run, table):
    rows = list(csv.reader(run_cli("predict", run.folder, table, "blue blue blue sky").stdout.splitlines()))
    assert len(rows) == 153
    assert rows[-2][0] == "'=red"
    assert rows[-1][:2] == ["blue blue blue sky", "blue"]


@pytest.mark.slow
def test_path_string_in_a_list_is_a_text(run, table):
    assert run.predict([str(table)])[0].path == str(table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "schedule", "model_type"),
    [("multilabel", "quick", "distilbert"), ("regression", "lora", "roberta")],
)
def test_lists_of_texts_train_with_other_tasks_and_schedules(task, schedule, model_type, tmp_path):
    texts, labels = make_sentences(90)
    targets = [[label] if task == "multilabel" else len(label) + 0.5 for label in labels]
    model = write_tiny_bert(tmp_path / "model", model_type)
    run = ft.fine_tune((texts, targets), model, tmp_path / "run", task=task, schedule=schedule, quiet=True)
    assert run.summary["test"][run.summary["selected"]["metric"]] > 0.6


@pytest.mark.slow
def test_blank_cell_is_rejected_with_its_line(bert, tmp_path):
    table = write_table(tmp_path / "blank.csv", ["red", " ", "blue"], "abc")
    with pytest.raises(ft.InputError, match="line 3: 'text' is empty"):
        ft.plan(table, model=bert, quiet=True)


@pytest.mark.slow
def test_empty_text_is_rejected_with_its_index(bert):
    with pytest.raises(ft.InputError, match=r"Example 1.*empty"):
        ft.plan((["red", "", "a", "is"], list("abab")), model=bert, quiet=True)


@pytest.mark.slow
def test_text_model_rejects_a_directory_of_images(bert, photos):
    with pytest.raises(ft.InputError, match="has no labeled texts"):
        ft.plan(photos, model=bert, quiet=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"), [({"max_tokens": 99}, "at most 16"), ({"image_size": 32}, "would do nothing")]
)
def test_text_model_rejects_inapplicable_settings(bert, settings, message):
    with pytest.raises(ft.InputError, match=message):
        ft.plan(make_sentences(30), model=bert, quiet=True, **settings)


def test_image_model_rejects_a_table_of_texts(small_resnet, tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\nred,a\nblue,b\n")
    with pytest.raises(ft.InputError, match="add a text model"):
        ft.plan(tmp_path / "texts.csv", model=small_resnet)


@pytest.mark.slow
def test_predict_rejects_a_text_file_without_a_header(run, tmp_path):
    (tmp_path / "new.txt").write_text("very red\nblue again\n")
    with pytest.raises(ft.InputError, match="Save the texts as a table"):
        run.predict(tmp_path / "new.txt")


@pytest.mark.slow
def test_onnx_export_with_its_tokenizer_matches_the_run(run, tmp_path):
    run.export(tmp_path, "onnx")
    texts, _ = make_sentences(5, seed=2)
    encodings = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    onnx_inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, onnx_inputs)
    assert_close(actual, run.probabilities(texts), 1e-5)


@pytest.mark.slow
def test_default_export_loads_as_a_pretrained_model(run, tmp_path):
    assert run.export(tmp_path) == "sentence-transformers"
    assert json.loads((tmp_path / "config.json").read_text())["label_names"] == ["blue", "green", "red"]
    assert to_leaf_bytes(ft.load_pretrained(tmp_path)[0].blocks) == to_leaf_bytes(run.model.blocks)


@pytest.mark.slow
def test_sentence_transformers_export_matches_the_run(run, tmp_path):
    from sentence_transformers import SentenceTransformer  # imports PyTorch, which would slow down collection

    run.export(tmp_path)
    texts, _ = make_sentences(5, seed=2)
    logits = SentenceTransformer(str(tmp_path)).encode(texts)
    assert_close(compute_probabilities(logits), run.probabilities(texts))
