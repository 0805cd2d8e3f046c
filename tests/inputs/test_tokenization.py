"""Tokenization of whitespace, long texts and unknown tokens."""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import flaxtune as ft
from flaxtune.inputs import tokenization
from flaxtune.inputs.text import Texts
from flaxtune.inputs.tokenization import TextEncoder, add_preprocessing
from tests.helpers.tiny_models import WORDS, write_tiny_bert

TOKENIZER_TYPES = ["byte-level", "wordpiece", "unigram"]
FRAGMENTS = [*WORDS[:4], "Red", "é", "[SEP]", "[sep]", "</s>", ":", *" \t\r\n\x1c\x85\xa0\u3000"]
THAI = "บัตรของฉันหายเมื่อวาน"
KNOWN_TEXTS = [" ".join(words) for words in itertools.permutations(WORDS[:7], 2)]
UNKNOWN_TEXTS = [THAI + "ก" * index for index in range(20)]


@functools.cache
def build_tokenizer(tokenizer_type):
    options = {"special_tokens": ["[UNK]", "[SEP]", "</s>"], "show_progress": False}
    if tokenizer_type == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    elif tokenizer_type == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece())
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
    tokenizer.train_from_iterator([" ".join(WORDS), "[sep]: ?"], trainer)
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@pytest.mark.parametrize("prompt", ["", "the (sky)? Red: ", "is:\n", "a"])
@settings(max_examples=60)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=5), st.lists(st.sampled_from(FRAGMENTS), max_size=5))
@example([" ", "[SEP]", " "], [" ", "</s>", " ", "[sep]", "\n"])
def test_exported_tokenizers_give_the_runs_tokens_for_a_raw_text(tokenizer_type, prompt, prefix, suffix):
    original = build_tokenizer(tokenizer_type)
    text = "".join([*prefix, "car", *suffix])
    expected = original.encode(prompt + text.strip()).ids
    texts = Texts(original.to_str(), 128, prompt=prompt)
    ((_, batch),) = texts.iterate_batches([text], 1)
    assert batch["input_ids"][batch["attention_mask"]].tolist() == expected
    assert Tokenizer.from_str(texts.create_tokenizer().to_str()).encode(text).ids == expected
    without_prompt = Tokenizer.from_str(add_preprocessing(original.to_str(), prompt, prepend_prompt=False))
    assert without_prompt.encode(prompt + text).ids == expected


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@given(st.lists(st.tuples(st.sampled_from(["red ", " ", "car", "é"]), st.integers(1, 3000)), max_size=5))
def test_long_text_gets_the_first_tokens_of_its_full_encoding(tokenizer_type, repetitions):
    text = "".join(["a ", *(fragment * count for fragment, count in repetitions), " sky"])
    tokenizer = build_tokenizer(tokenizer_type)
    expected = tokenizer.encode(text).ids
    (actual,) = TextEncoder(tokenizer.to_str(), 16, "").encode([text])
    assert actual.ids.tolist() == expected[:16]
    assert actual.is_truncated == (len(expected) > 16)


@pytest.mark.parametrize(("fragment", "max_length"), [("red ", 2000), ("x", tokenization.MAX_CHARACTERS)])
def test_tokenizer_reads_a_bounded_prefix(fragment, max_length):
    tokenizer_json = build_tokenizer("wordpiece").to_str()
    tokenizer = mock.Mock(wraps=tokenization.load_tokenizer(tokenizer_json, 16))
    tokenizer.model = models.WordPiece(unk_token="[UNK]")
    with mock.patch.object(tokenization, "load_tokenizer", return_value=tokenizer):
        (actual,) = TextEncoder(tokenizer_json, 16, "").encode([fragment * 5_000_000])
    prefixes = [call.args[0] for call in tokenizer.encode.call_args_list]
    prefixes += tokenizer.encode_batch.call_args.args[0]
    assert actual.is_truncated
    assert max(map(len, prefixes)) <= max_length


@given(st.integers(512, 8192))
@example(513)
def test_long_text_is_padded_by_at_most_half(token_count):
    texts = Texts(max_tokens=8192)
    lengths = texts.get_padded_lengths(texts.pad_tokens([np.ones(token_count, int)]))
    assert token_count <= lengths[0] <= texts.coarsen_lengths(lengths)[0] <= 1.5 * token_count


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_unknown_tokens_are_weighted_by_their_characters(tokenizer_type):
    encoder = TextEncoder(build_tokenizer(tokenizer_type).to_str(), 128, "the sky is very blue not green: ")
    thai, english = encoder.encode([f"a {THAI}?", "the car is red 🙂"])
    assert thai.is_mostly_unknown == (tokenizer_type != "byte-level")
    assert not english.is_mostly_unknown


@pytest.fixture(scope="module")
def run_with_unknown_tokens(tmp_path_factory):
    model = write_tiny_bert(tmp_path_factory.mktemp("model"))
    data = (KNOWN_TEXTS + UNKNOWN_TEXTS[:2], ["a", "b"] * 22)
    return ft.fine_tune(data, model, tmp_path_factory.mktemp("run"), epochs=0, quiet=True)


def test_training_rejects_many_texts_of_unknown_tokens(tmp_path):
    model = write_tiny_bert(tmp_path / "model")
    with pytest.raises(ft.InputError, match=r"20 of the 62 texts are mostly unknown.*multilingual-MiniLM"):
        ft.plan((KNOWN_TEXTS + UNKNOWN_TEXTS, ["a", "b"] * 31), model=model, quiet=True)


@pytest.mark.slow
def test_report_counts_a_few_texts_of_unknown_tokens(run_with_unknown_tokens):
    report = (run_with_unknown_tokens.folder / "report.html").read_text()
    assert "2 of the 44 texts are mostly unknown" in report


@pytest.mark.slow
def test_evaluation_rejects_many_texts_of_unknown_tokens(run_with_unknown_tokens):
    with pytest.raises(ft.InputError, match="18 of the 18 texts are mostly unknown"):
        run_with_unknown_tokens.evaluate((UNKNOWN_TEXTS[2:], ["a", "b"] * 9))


def test_prediction_warns_of_unknown_tokens(caplog):
    list(Texts(build_tokenizer("wordpiece").to_str()).iterate_batches([THAI, "red car"], 2))
    assert "1 of the 2 texts are mostly unknown" in caplog.text


def test_export_batch_does_not_warn_of_unknown_tokens(caplog):
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, THAI: 1}, unk_token="[UNK]"))
    batch = Texts(tokenizer.to_str()).create_export_batch()
    assert len(batch["input_ids"]) == 3
    assert "mostly unknown" not in caplog.text


@pytest.mark.parametrize(("noise_length", "expected"), [(None, 8192), (512, 512)])
def test_sample_batch_has_noise_length_tokens_or_else_max_tokens(noise_length, expected):
    texts = Texts(max_tokens=8192, noise_length=noise_length)
    assert texts.create_sample_batch(texts.get_example_spec())["input_ids"].shape == (2, expected)


def test_prompt_that_fills_max_tokens_is_rejected():
    with pytest.raises(ft.InputError, match="fills max_tokens=4"):
        TextEncoder(build_tokenizer("wordpiece").to_str(), 4, "the sky is blue: ")
