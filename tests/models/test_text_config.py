"""Each setting of a text checkpoint is applied as sentence-transformers applies it, or rejected by name."""

import json

import numpy as np
import onnxruntime
import pytest
import scipy.special
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

import flaxtune as ft
from flaxtune.export.sentence import write_sentence_transformer
from flaxtune.inputs.text import Texts
from flaxtune.models.families.bert import BertFamily
from flaxtune.models.stages import run_stages
from flaxtune.storage.schema import parse_fields, serialize_value
from tests.helpers.tiny_models import WORDS, update_json, write_tiny_bert

WIDTH = 8
TEXTS = ["red car", "The Sky is vÉry blue [SEP] not green [sep]", "a </s> car <s>", "the car is red " * 12]
UNSTRIPPED_TEXTS = [f"\n {text} \t" for text in TEXTS]
PROMPT_OPTIONS = {"prompts": {"search": "the sky: "}, "default_prompt_name": "search"}


def save_encoder(directory, encoder_type):
    """Save a random encoder and its tokenizer with transformers."""
    if encoder_type == "roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), "Ġr"]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = transformers.RobertaTokenizer(vocabulary, [("Ġ", "r")])
    else:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", "The", "Sky", *WORDS]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = transformers.BertTokenizer(vocabulary, do_lower_case=encoder_type == "bert")
    config = transformers.AutoConfig.for_model(
        encoder_type.removesuffix("-cased"),
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=64,
        initializer_range=0.5,
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def save_model(directory, encoder_type="bert", pooling="mean", include_prompt=True, layers=(), **options):
    """Save a model with sentence-transformers."""
    save_encoder(directory / "encoder", encoder_type)
    encoder = modules.Transformer(str(directory / "encoder"), max_seq_length=40)
    pipeline = [encoder, modules.Pooling(WIDTH, pooling, include_prompt), *layers]
    SentenceTransformer(modules=pipeline, **options).save(str(directory / "model"), create_model_card=False)
    return directory / "model"


def encode_with_reference(directory, texts):
    return SentenceTransformer(str(directory)).encode(texts)


def compute_embeddings(directory):
    model, card = ft.load_pretrained(directory)
    ((_, batch),) = Texts(card.tokenizer, card.max_tokens, prompt=card.prompt).iterate_batches(
        TEXTS, len(TEXTS)
    )
    return np.asarray(run_stages(model, model.stages[:-1], batch))


def create_dense_pipeline():
    torch.manual_seed(1)
    return [
        modules.Dense(WIDTH, 12),
        modules.Dropout(0.5),
        modules.Normalize(),
        modules.Dense(12, 12, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dense(12, 10, activation_function=torch.nn.ReLU(), use_residual=True),
        modules.Dense(10, 10, activation_function=torch.nn.SiLU()),
        modules.Dense(10, 9, activation_function=torch.nn.Sigmoid()),
        modules.Dense(9, 7, activation_function=None),
        modules.Normalize(),
    ]


ALL_POOLING_MODES = ("lasttoken", "max", "cls", "mean", "weightedmean", "mean_sqrt_len_tokens")


@pytest.fixture(
    scope="module",
    params=[
        {"layers": create_dense_pipeline()},
        {"layers": [modules.Normalize()], "truncate_dim": 5, "pooling": "cls"},
        {"pooling": ALL_POOLING_MODES, **PROMPT_OPTIONS},
        {"pooling": ALL_POOLING_MODES, "include_prompt": False, **PROMPT_OPTIONS},
        {"encoder_type": "roberta", "include_prompt": False, **PROMPT_OPTIONS},
        {
            "encoder_type": "roberta",
            "pooling": "max",
            "include_prompt": False,
            "prompts": PROMPT_OPTIONS["prompts"],
        },
    ],
)
def pipeline_directory(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("pipeline"), **request.param)


@pytest.mark.slow
def test_pipeline_matches_sentence_transformers(pipeline_directory):
    expected = encode_with_reference(pipeline_directory, TEXTS)
    np.testing.assert_allclose(compute_embeddings(pipeline_directory), expected, atol=1e-4)


def test_pipeline_architecture_round_trips_through_json(pipeline_directory):
    architecture = ft.load_pretrained(pipeline_directory)[1].architecture
    stored = json.loads(json.dumps(serialize_value(architecture)))
    assert BertFamily(**parse_fields(BertFamily, stored)) == architecture


def test_exported_pipeline_matches_the_original(pipeline_directory, tmp_path):
    expected = encode_with_reference(pipeline_directory, TEXTS)
    model, card = ft.load_pretrained(pipeline_directory)
    ft.replace_head(model, 3)
    texts = Texts(card.tokenizer, card.max_tokens, prompt=card.prompt)
    write_sentence_transformer(model, card.architecture, texts, tmp_path / "export", {})
    logits = encode_with_reference(tmp_path / "export", [f" \t{text}\r\n" for text in TEXTS])
    np.testing.assert_allclose(logits, expected @ model.head.kernel[...], atol=1e-4)
    np.testing.assert_allclose(compute_embeddings(tmp_path / "export"), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoder_type", "file_name", "changes"),
    [
        ("bert", "tokenizer_config.json", {"model_max_length": 6}),
        ("bert", "tokenizer_config.json", {"do_lower_case": False}),
        ("bert", "tokenizer_config.json", {"strip_accents": False}),
        ("bert-cased", "tokenizer_config.json", {"do_lower_case": True}),
        ("roberta", "tokenizer_config.json", {"add_prefix_space": True}),
        ("bert", "sentence_bert_config.json", {"max_seq_length": 60}),
        ("bert", "sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 6}}),
        ("bert-cased", "sentence_bert_config.json", {"do_lower_case": True}),
        ("roberta", "sentence_bert_config.json", {"do_lower_case": True}),
    ],
)
def test_tokenizer_setting_is_applied(encoder_type, file_name, changes, tmp_path):
    directory = save_model(tmp_path, encoder_type)
    original = encode_with_reference(directory, TEXTS)
    update_json(directory / file_name, changes)
    expected = encode_with_reference(directory, TEXTS)
    assert np.abs(expected - original).max() > 1e-2
    np.testing.assert_allclose(compute_embeddings(directory), expected, atol=1e-4)


@pytest.mark.parametrize("flags", [(), ("lasttoken",), ("mean_tokens", "max_tokens", "cls_token")])
def test_legacy_pooling_flags_match_sentence_transformers(flags, tmp_path):
    directory = save_model(tmp_path)
    config = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False}
    config |= {f"pooling_mode_{flag}": True for flag in flags}
    (directory / "1_Pooling/config.json").write_text(json.dumps(config))
    expected = encode_with_reference(directory, TEXTS)
    np.testing.assert_allclose(compute_embeddings(directory), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("config.json", {"quantization_config": {"bits": 8}}),
        ("config.json", {"auto_map": {"AutoModel": "custom.Encoder"}}),
        ("config.json", {"add_cross_attention": True}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"99": {"content": "covid"}}}),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}),
        ("2_Dense/config.json", {"activation_function": "custom.Tanh"}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
        ("2_Dense/config.json", {"in_features": 3}),
    ],
)
def test_unsupported_setting_is_rejected_by_name(file_name, changes, tmp_path):
    update_json(write_tiny_bert(tmp_path) / "config.json", {"label_names": None})
    update_json(tmp_path / file_name, changes)
    with pytest.raises(ft.InputError) as error:
        ft.load_pretrained(tmp_path)
    assert next(iter(changes)) in str(error.value).replace(str(tmp_path), "")


def test_unsupported_module_is_rejected_by_name(tmp_path):
    with pytest.raises(ft.InputError, match="lists Transformer, Pooling, LayerNorm"):
        ft.load_pretrained(save_model(tmp_path, layers=[modules.LayerNorm(WIDTH)]))


def test_pickled_dense_weights_are_rejected(tmp_path):
    directory = save_model(tmp_path, layers=[modules.Dense(WIDTH, 4)])
    (directory / "2_Dense/model.safetensors").rename(directory / "2_Dense/pytorch_model.bin")
    with pytest.raises(ft.InputError, match=r"2_Dense has no model\.safetensors.*never read"):
        ft.load_pretrained(directory)


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    """Return a RoBERTa with every pooling mode, a Dense module, `truncate_dim` and an unpooled prompt."""
    layers = [modules.Dense(len(ALL_POOLING_MODES) * WIDTH, 12), modules.Normalize()]
    return save_model(
        tmp_path_factory.mktemp("pretrained"),
        "roberta",
        pooling=ALL_POOLING_MODES,
        include_prompt=False,
        layers=layers,
        truncate_dim=10,
        **PROMPT_OPTIONS,
    )


def train_on_word_pairs(model, output_directory, schedule):
    texts = [f"{label} {word}" for label in WORDS[:3] for word in WORDS]
    labels = [text.split()[0] for text in texts]
    return ft.fine_tune(
        (texts, labels), model, output_directory, schedule=schedule, precision="f32", quiet=True
    )


@pytest.fixture(scope="module")
def linear_probe_run(pretrained_directory, tmp_path_factory):
    schedule = [{"rates": {"head": 0}, "solve": True}]
    return train_on_word_pairs(
        pretrained_directory, tmp_path_factory.mktemp("linear_probe") / "run", schedule
    )


@pytest.fixture(scope="module")
def warm_started_run(linear_probe_run, tmp_path_factory):
    schedule = [{"rates": {"pool": 1e-3, "head": 1e-3}, "epochs": 1}]
    return train_on_word_pairs(
        linear_probe_run.folder, tmp_path_factory.mktemp("warm_start") / "run", schedule
    )


@pytest.mark.slow
def test_stored_run_keeps_the_dense_modules_and_prompt(pretrained_directory, linear_probe_run):
    expected = encode_with_reference(pretrained_directory, TEXTS)
    np.testing.assert_allclose(ft.load(linear_probe_run.folder).embed(TEXTS), expected, atol=1e-4)


@pytest.mark.slow
def test_warm_start_trains_the_dense_modules(pretrained_directory, warm_started_run):
    pretrained_embeddings = encode_with_reference(pretrained_directory, TEXTS)
    assert 0 < np.abs(warm_started_run.embed(TEXTS) - pretrained_embeddings).max() < 0.1


@pytest.mark.slow
def test_sentence_transformers_export_keeps_the_dense_modules_and_prompt(warm_started_run, tmp_path):
    warm_started_run.export(tmp_path / "export", "sentence-transformers")
    actual = scipy.special.softmax(encode_with_reference(tmp_path / "export", UNSTRIPPED_TEXTS), axis=1)
    np.testing.assert_allclose(actual, warm_started_run.probabilities(UNSTRIPPED_TEXTS), atol=1e-4)


@pytest.mark.slow
def test_onnx_export_keeps_the_dense_modules_and_prompt(warm_started_run, tmp_path):
    warm_started_run.export(tmp_path / "export", "onnx")
    encodings = Tokenizer.from_file(str(tmp_path / "export/tokenizer.json")).encode_batch(UNSTRIPPED_TEXTS)
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
    }
    (actual,) = onnxruntime.InferenceSession(tmp_path / "export/model.onnx").run(None, inputs)
    np.testing.assert_allclose(actual, warm_started_run.probabilities(UNSTRIPPED_TEXTS), atol=1e-4)
