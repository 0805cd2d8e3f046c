"""A splits.csv round-trips, whatever the names of the user's text and target columns."""

import csv
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flaxtune.data.images.loader import scan_images
from flaxtune.data.row_cache import Allowance
from flaxtune.data.scan import hash_bytes
from flaxtune.data.settings import Budget, Preprocess, Reading, Splitting
from flaxtune.data.splitting.split import split_examples, write_splits
from flaxtune.tasks.registry import TASKS
from flaxtune.tasks.sources import open_for_task

FIXED_NAMES = ["content", "Content", "image", "split", "group", "left_out", "Left out", "label", "image_root"]
ROW_COUNT = 30


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


def load_table(table, reading, task_name="classification", target=None, **splitting):
    task = TASKS[task_name]()
    source = open_for_task(task, table, reading, target)
    source = replace(task, outputs=task.get_output_names(source)).parse_targets(source)
    if source.text_column:
        content_hashes = [hash_bytes(example.read_content().encode()) for example in source.examples]
        scan = SimpleNamespace(content_hashes=content_hashes, fingerprints=None)
    else:
        scan = scan_images(source.examples, Preprocess(8), Allowance(Budget()), 0)
    return split_examples(source, scan, Splitting(**splitting))


def assert_round_trip(table, reading, task_name="classification", target=None):
    original_reading = replace(reading, split_column=None, group_column=None)
    original = load_table(table, original_reading, task_name, target, val=0.3, test=0.3)
    splits_file = table.with_name("splits.csv")
    write_splits(original, splits_file)
    header = splits_file.read_text().splitlines()[0].casefold().replace(" ", "_").split(",")
    assert len(set(header)) == len(header)

    pinned = load_table(table, original_reading, task_name, target, file=str(splits_file))
    assert pinned.fingerprint == original.fingerprint
    reloaded = load_table(splits_file, replace(reading, image_column="image"), task_name, target)
    assert reloaded.fingerprint == original.fingerprint
    assert reloaded.source.columns == original.source.columns


@pytest.mark.parametrize("name", FIXED_NAMES)
def test_text_column_may_have_a_fixed_name(tmp_path, name):
    rows = [(f"question {index}", "ab"[index % 2]) for index in range(ROW_COUNT)]
    table = write_csv(tmp_path / "data.csv", [name, "intent"], rows)
    assert_round_trip(table, Reading(text_column=name, label_column="intent"))


@pytest.mark.parametrize("name", FIXED_NAMES)
@pytest.mark.parametrize("task_name", ["classification", "regression", "multilabel"])
def test_target_column_may_have_a_fixed_name(tmp_path, name, task_name):
    target = (name,) if task_name == "classification" else (name, "other")
    rows = [(f"question {index}", index % 2, index // 2 % 2) for index in range(ROW_COUNT)]
    table = write_csv(tmp_path / "data.csv", ["text", name, "other"], rows)
    assert_round_trip(table, Reading(text_column="text"), task_name, target)


@pytest.mark.parametrize("name", ["content", "image", "split", "group", "left_out"])
def test_target_column_of_images_may_have_a_fixed_name(write_images, name):
    rows = [(f"{index}.png", index / 4) for index in range(ROW_COUNT)]
    table = write_csv(write_images(*(row[0] for row in rows)) / "data.csv", ["scan", name], rows)
    assert_round_trip(table, Reading(image_column="scan"), "regression", (name,))


def test_format_3_file_with_a_repeated_column_name_round_trips(tmp_path):
    rows = [(f"question {index}", "ab"[index % 2]) for index in range(ROW_COUNT)]
    table = write_csv(tmp_path / "data.csv", ["content", "label"], rows)
    reading = Reading(text_column="content")
    original = load_table(table, reading, val=0.3, test=0.3)
    splits_file = tmp_path / "splits.csv"
    write_splits(original, splits_file)
    splits_file.write_text(splits_file.read_text().replace("data.content", "content"))
    assert load_table(table, reading, file=str(splits_file)).fingerprint == original.fingerprint
    assert load_table(splits_file, reading).fingerprint == original.fingerprint
