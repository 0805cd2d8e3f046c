"""Inference of the task from the data, and parsing of multi-label and regression targets."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxtune.builder.arguments import parse_arguments
from flaxtune.builder.resolve import resolve_run
from flaxtune.data.splitting.assign import SplitRecord, assign_splits
from flaxtune.data.tables.number_parsing import parse_number_column
from flaxtune.errors import InputError
from flaxtune.execution.process_cache import ProcessCache
from tests.helpers.toy_runs import SIZE, StagedToyModel, make_image_arrays

MULTI_HOT_TARGETS = [[1, 0], [1, 1], [0, 0], [0, 1]]


class ResolvedTargets(NamedTuple):
    task_name: str
    outputs: tuple[str, ...]
    targets: list


@pytest.fixture
def resolve_targets(tmp_path):
    """A function that returns the task's name, its outputs and the parsed targets.

    It takes Python labels, or a table's target columns with "/" between the rows. A leading ";" makes the
    table semicolon-delimited.
    """
    for index in range(4):
        (tmp_path / f"{index}.png").touch()

    def write_table(text):
        header, *rows = text.split("/")
        delimiter = ";" if header.startswith(";") else ","
        lines = [f"image{delimiter}{header.lstrip(';')}"]
        lines += [f"{index % 4}.png{delimiter}{row}" for index, row in enumerate(rows)]
        (tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
        return tmp_path / "t.csv"

    def resolve_targets(labels, **settings):
        data = write_table(labels) if isinstance(labels, str) else (make_image_arrays(len(labels))[0], labels)
        request = parse_arguments(None, settings | {"image_size": SIZE}, data=data, model=StagedToyModel())
        resolved_run = resolve_run(request, ProcessCache())
        task = resolved_run.model_spec.task
        targets = [
            example.label if example.target is None else example.target.tolist()
            for example in resolved_run.source.examples
        ]
        return ResolvedTargets(task.name, task.outputs, targets)

    return resolve_targets


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ("miner,rust/1,0/1,1/0,0/0,1", {"target": "miner,rust"}),
        ("Miner,Rust,x/1,0,7/1,1,7/0,0,7/0,1,7", {"task": "multilabel"}),
        ("miner,rust/TRUE,no/1.0,yes/0.0,0/FALSE,x", {"target": ["miner", "rust"]}),
        ("miner,rust/x,/x,1/,/,x", {"target": ["miner", "rust"]}),
        ('tags/miner/"rust, miner"//rust', {"task": "multilabel", "target": "tags"}),
        ("label/miner/miner|rust//rust", {"task": "multilabel"}),
        ("label/miner/miner rust//rust", {"task": "multilabel"}),
        ("""label/['miner']/"['miner', 'rust']"/[]/['rust']""", {"task": "multilabel"}),
        ("label/miner/miner//rust/miner/rust", {"task": "multilabel"}),  # a row for each bounding box
        (np.array(MULTI_HOT_TARGETS), {"target": "miner,rust"}),
        ([["miner"], ["rust", "miner"], [], ["rust"]], {}),
    ],
)
def test_multilabel_formats_give_the_same_targets(resolve_targets, labels, settings):
    name, outputs, targets = resolve_targets(labels, **settings)
    assert (name, [label.lower() for label in outputs], targets) == (
        "multilabel",
        ["miner", "rust"],
        MULTI_HOT_TARGETS,
    )


def test_a_label_may_have_two_words(resolve_targets):
    resolved = resolve_targets("label/leaf rust/leaf miner//leaf rust", task="multilabel")
    assert resolved.outputs == ("leaf miner", "leaf rust")


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        ("w/1234.5/0.25/-3/1e3", {"target": "w"}),
        ('w/"1,234.5"/.25/-3/"1,000"', {"target": "w"}),
        (";w/1.234,5/0,25/\u22123/1.000", {"target": "w"}),
        (";w/1\u00a0234,50/0,25/-3/1 000", {"target": "w"}),
        ("label/1'234.5/0.25/-3/1'000", {"task": "regression"}),
        (np.array([1234.5, 0.25, -3, 1000]), {}),
    ],
)
def test_number_formats_give_the_same_targets(resolve_targets, labels, settings):
    name, _, targets = resolve_targets(labels, **settings)
    assert (name, targets) == ("regression", [[1234.5], [0.25], [-3], [1000]])


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_with_two_decimals_round_trip(values, separators):
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", separators)) for value in values]
    assert parse_number_column("w", cells, cells, None, True) == [round(value, 2) for value in values]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ("w/1.5//2", {"target": "w"}, "line 3: 'w' is empty"),
        ("w/1.5/2/NaN/3", {"target": "w"}, "line 4: 'w' is 'NaN', which is not a finite"),
        ("w/1.5/2/1e999/3", {"target": "w"}, "line 4"),
        ('w/1.5/"2,5"/3.5', {"target": "w"}, "line 3: 'w' is '2,5', which does not fit"),
        ('w/"1,234"/"2,500"', {"task": "regression", "target": "w"}, "line 2.*1234 or 1.234.*decimal_mark"),
        (";w/1.234/2.500", {"target": "w"}, "line 2.*decimal_mark"),
        ([1.5, np.inf, 2.0], {}, "Example 1 has inf"),
        ("w/0/1/4", {"target": "w"}, "--task classification or --task regression"),
        ("a,b/1,0/0,1", {"target": "a,b"}, "--task classification or --task multilabel"),
        ("label/a/b/a|b", {}, "--task classification or --task multilabel"),
        ("a,b,c/1,1,3/0,0,2", {}, "--task multilabel"),
        ("w,v/1.5,2/2.5,3", {}, "--task regression, and --target"),
        ("a,b/1,0/1,2", {"task": "multilabel", "target": "a,b"}, "line 3: 'b' is '2'"),
        ("w/1.5/2/3/4/5", {"target": "w"}, "line 6: '0.png' has a different split or target in .*line 2"),
        ("w/1.5/2", {"target": "weight"}, "no column 'weight'"),
        ("w/1.5/2", {"task": "regresion"}, "nearest are 'regression'"),
    ],
)
def test_ambiguous_or_invalid_targets_are_rejected_with_the_cause(resolve_targets, labels, settings, message):
    with pytest.raises(InputError, match=message):
        resolve_targets(labels, **settings)


def test_decimal_mark_setting_resolves_an_ambiguous_point(resolve_targets):
    resolved = resolve_targets(
        ";w/1.234/2.500", target="w", reading={"decimal_mark": "comma"}, task="regression"
    )
    assert resolved.targets == [[1234], [2500]]


def test_point_is_a_decimal_mark_in_a_comma_delimited_table(resolve_targets):
    assert resolve_targets("w/1.234/2.500", target="w").targets == [[1.234], [2.5]]


def test_task_setting_reads_integers_as_classes(resolve_targets):
    resolved = resolve_targets("w/0/1/4", target="w", task="classification")
    assert (resolved.task_name, resolved.outputs) == ("classification", ("0", "1", "4"))


def test_task_setting_reads_one_hot_columns_as_classes(resolve_targets):
    assert resolve_targets("a,b/1,0/0,1", target="a,b", task="classification").targets == ["a", "b"]


def test_column_of_strings_is_a_classification(resolve_targets):
    assert resolve_targets("kind/x/y", target="kind").task_name == "classification"


@given(st.integers(0, 1000))
def test_splits_are_stratified_by_a_rare_label(seed):
    rng = np.random.default_rng(seed)
    targets = np.stack([rng.random(200) < 0.5, rng.permutation(200) < 20], axis=1)
    data = (make_image_arrays(200)[0], targets)
    request = parse_arguments(None, {"image_size": SIZE}, data=data, model=StagedToyModel())
    records = [
        SplitRecord(example.stratum, f"{seed}/{example.name}", example.name, target=example.label)
        for example in resolve_run(request, ProcessCache()).source.examples
    ]
    splits = np.array(assign_splits(records, request.config.split))
    assert Counter(splits[targets[:, 1]]) == {"train": 14, "val": 3, "test": 3}
