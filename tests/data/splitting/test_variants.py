"""Repunctuated texts and mirrored or rotated images share a split, and remain separate examples."""

import io
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from flaxtune.data.scan import hash_bytes
from flaxtune.data.settings import Reading, Splitting
from flaxtune.data.sources import open_source
from flaxtune.data.splitting.evaluation import create_evaluation_dataset
from flaxtune.data.splitting.history import write_split_history
from flaxtune.data.splitting.split import split_examples, write_splits
from flaxtune.data.splitting.variants import compute_text_key
from flaxtune.errors import InputError
from tests.helpers.scenes import make_scene

TEXT_COUNT = 40


def open_texts(data):
    return open_source(data, Reading(text_column="text"))


def scan_texts(examples, cache_count=0):
    content_hashes = [hash_bytes(example.read_content().encode()) for example in examples]
    return SimpleNamespace(content_hashes=content_hashes, fingerprints=None)


def make_texts(suffixes, card_ids=range(TEXT_COUNT)):
    texts = [f"where is card {card_id} now{suffix}" for suffix in suffixes for card_id in card_ids]
    return texts, ["ab"[card_id % 2] for _ in suffixes for card_id in card_ids]


def split_texts(data, parent_splits_files=(), **splitting):
    source = open_texts(data)
    return split_examples(source, scan_texts(source.examples), Splitting(**splitting), parent_splits_files)


def get_splits_by_card_id(dataset):
    splits = defaultdict(set)
    for row in dataset.rows:
        splits[row.example.read_content().split()[3]].add(row.split)
    return splits


def save_run(dataset, directory, history_format="current"):
    directory.mkdir()
    write_splits(dataset, directory / "splits.csv")
    if history_format == "current":
        write_split_history(dataset.history, directory)
    elif history_format == "format 3":
        history = dataset.history
        np.savez(
            directory / "seen.npz",
            contents=history.content_hashes,
            groups=history.group_hashes,
            splits=history.splits,
            sketches=history.fingerprints,
        )
    return directory / "splits.csv"


def encode_jpeg(image):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=70)
    return Image.open(stream)


def list_orientations(image):
    return [image, *map(image.transpose, Image.Transpose)]


@pytest.mark.parametrize(
    "texts",
    [
        ["where is it", "Where is it?", "where, is it...", "¿Where is it ?!", '"where is it"'],
        ["can't top-up", "cant top up", "can\N{RIGHT SINGLE QUOTATION MARK}t topup", "can`t top - up"],
        ["it costs 3.5", "It costs: 3.5.", "it costs (3.5)", "it costs...3.5"],
        ["covid-19 in C++", "covid 19 in c++!"],
        ["你好世界", "你好\N{FULLWIDTH COMMA}世界。"],
        ["👍", "👍!"],
    ],
)
def test_punctuation_variants_share_a_key(texts):
    assert len(set(map(compute_text_key, texts))) == 1


def test_significant_punctuation_and_symbols_change_the_key():
    numbers = ["3.5", "35", "3 5", "3/5", "3:5", "-35", ".35", "35%", "$35", "€35"]
    texts = [
        *numbers,
        "C",
        "C++",
        "C#",
        "?",
        "!",
        "...",
        ":)",
        ":(",
        "👍",
        "👎",
        "ok 👍",
        "ok 👎",
        "a<b",
        "a>b",
    ]
    assert len(set(map(compute_text_key, texts))) == len(texts)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.text("abcéж語", min_size=1), st.text(".,;:!?'\"()-… ")), min_size=1))
def test_key_ignores_any_punctuation_between_words(parts):
    punctuated = "".join(word + separator for word, separator in parts)
    unpunctuated = " ".join(word for word, _ in parts)
    assert (
        compute_text_key(punctuated)
        == compute_text_key(unpunctuated)
        != compute_text_key(f"{unpunctuated} a")
    )


@pytest.mark.parametrize("splitting", [{}, {"stratify": "exact"}, {"folds": 3, "fold": 1}])
def test_text_variants_share_a_split_and_keep_their_labels(splitting):
    texts, _ = make_texts(["", ".", "?"])
    labels = ["question" if text.endswith("?") else "statement" for text in texts]
    dataset = split_texts((texts, labels), **splitting)
    assert all(len(splits) == 1 for splits in get_splits_by_card_id(dataset).values())
    assert all(len(indices) for indices in dataset.splits.values())
    assert sum(map(len, dataset.splits.values())) == len(texts)
    assert np.unique(dataset.leakage_groups, return_counts=True)[1].tolist() == [3] * TEXT_COUNT


def test_text_variant_in_a_later_predefined_split_is_excluded():
    data = {
        "train": make_texts([""]),
        "val": make_texts([""], [50, 51]),
        "test": make_texts(["?"], [0, 50, 60]),
    }
    dataset = split_texts(data)
    evaluation_dataset = create_evaluation_dataset(open_texts(data), scan_texts)
    for actual in (dataset, evaluation_dataset):
        assert [actual.rows[index].example.read_content() for index in actual.splits["test"]] == [
            "where is card 60 now?"
        ]


@pytest.mark.parametrize("history_format", ["current", "format 3", "splits.csv only"])
def test_text_variants_keep_their_split_in_warm_starts(tmp_path, history_format):
    first = split_texts(make_texts([""]), val=0.3, test=0.3)
    first_file = save_run(first, tmp_path / "first", history_format)
    second = split_texts(make_texts([""], range(100, 120)), [first_file])
    second_file = save_run(second, tmp_path / "second")
    variants = make_texts(["?!"])
    expected = get_splits_by_card_id(first)
    assert get_splits_by_card_id(split_texts(variants)) != expected
    assert get_splits_by_card_id(split_texts(variants, [second_file])) == expected
    assert get_splits_by_card_id(split_texts(variants, file=str(first_file))) == expected

    dataset = create_evaluation_dataset(open_texts(variants), scan_texts, [second_file])
    actual = {dataset.rows[index].example.read_content().split()[3] for index in dataset.splits["test"]}
    assert actual == {card_id for card_id, splits in expected.items() if splits == {"test"}}


@pytest.mark.parametrize(
    "data", [make_texts([""]), {"train": make_texts([""]), "val": make_texts([""], [50, 51])}]
)
def test_evaluation_reports_a_missing_test_split(tmp_path, data):
    splits_file = save_run(split_texts(data, test=0), tmp_path / "run")
    with pytest.raises(InputError, match=r"(?s)has no test split.*validation texts.*include_training"):
        create_evaluation_dataset(open_texts(data), scan_texts, [splits_file])


def test_note_names_the_fold():
    assert "fold 2 of 4" in split_texts(make_texts([""]), folds=4, fold=2).notes[-1]
    assert split_texts(make_texts([""])).notes == []


@pytest.mark.parametrize("size", [(128, 128), (203, 131)])
def test_all_orientations_share_a_split_and_keep_their_labels(load_dataset, size):
    images = [image for seed in range(20) for image in list_orientations(make_scene(seed).resize(size))]
    dataset = load_dataset((images, list(range(8)) * 20))
    assert sum(map(len, dataset.splits.values())) == len(images)
    assert len({(int(row.example.name) // 8, row.split) for row in dataset.rows}) == 20
    assert np.unique(dataset.leakage_groups, return_counts=True)[1].tolist() == [8] * 20


def test_reencoded_and_resized_orientations_share_a_split(load_dataset):
    images = [
        copy
        for seed in range(10)
        for image in list_orientations(make_scene(seed).resize((150, 100)))
        for copy in (image, encode_jpeg(image), image.resize((image.width * 2 // 3, image.height * 2 // 3)))
    ]
    dataset = load_dataset((images, ["a", "b"] * 120))
    assert np.unique(dataset.leakage_groups, return_counts=True)[1].tolist() == [24] * 10


def test_mirrored_frames_of_a_fixed_camera_are_grouped_in_pairs(load_dataset):
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 14, (40, 128, 128, 1))
    frames = np.clip(np.asarray(make_scene(0)) + noise, 0, 255).astype(np.uint8)
    dataset = load_dataset(([*frames, *frames[:, :, ::-1]], [0, 1] * 40))
    groups = dataset.leakage_groups[np.argsort(list(map(int, dataset.names)))]
    assert groups[:40].tolist() == groups[40:].tolist()
    assert len(set(groups)) == 40


def test_mirrored_image_with_a_defect_is_not_a_variant(load_dataset):
    defective_image = make_scene(0).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    ImageDraw.Draw(defective_image).rectangle((60, 60, 68, 68), fill="black")
    dataset = load_dataset(([*map(make_scene, range(9)), defective_image], [0, 1] * 5))
    assert len(set(dataset.leakage_groups)) == 10


def test_rotated_image_in_a_later_predefined_split_is_excluded(load_dataset):
    test_images = [*list_orientations(make_scene(0))[1:], make_scene(99)]
    dataset = load_dataset(
        {"train": (list(map(make_scene, range(20))), [0, 1] * 10), "test": (test_images, [0, 1] * 4)}
    )
    assert [dataset.names[index] for index in dataset.splits["test"]] == ["test/7"]


@pytest.mark.parametrize("argument", ["parent_splits_file", "file"])
def test_rotated_images_keep_their_split_in_warm_starts(tmp_path, load_dataset, get_splits_by_name, argument):
    first = load_dataset((list(map(make_scene, range(28))), [0, 1] * 14), val=0.3, test=0.3)
    splits_file = save_run(first, tmp_path / "first", "format 3")
    rotated = [encode_jpeg(make_scene(seed).transpose(seed % 7)) for seed in range(28)]
    assert get_splits_by_name(load_dataset((rotated, [0, 1] * 14))) != get_splits_by_name(first)
    assert get_splits_by_name(
        load_dataset((rotated, [0, 1] * 14), **{argument: str(splits_file)})
    ) == get_splits_by_name(first)
