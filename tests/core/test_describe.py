"""The table that `describe` returns."""

import re

import jax
import optax
import pytest
from flax import nnx

import flaxtune as ft

SHAPES = {"stem": (100, 20), "layer10": (4, 4), "layer2": (3,), "head": (5,)}
PARAMS = {name: nnx.Param(jax.ShapeDtypeStruct(shape, "float32")) for name, shape in SHAPES.items()}
LABELS = ft.by_depth(["stem", "layer*", "head"])


def parse_table(table):
    return [re.split(r"  +", line) for line in table.splitlines()]


def test_table_has_a_column_per_phase_and_needs_only_shapes():
    schedule = ft.Schedule(
        [
            ft.Phase({"head": 0}, solve=True),
            ft.Phase(
                {"layer10": 0.03, "head": optax.constant_schedule(1)}, 1, until=ft.Plateau(), relative=True
            ),
            ft.Phase({"stem": 1e-5}, steps=7),
        ]
    )
    assert parse_table(ft.describe(PARAMS, LABELS, schedule)) == [
        ["group", "tensors", "parameters", "0: no steps", "1: up to 1 epoch", "2: 7 steps"],
        ["stem", "1", "2,000", "frozen", "frozen", "1e-05"],
        ["layer2", "1", "3", "frozen", "frozen", "frozen"],
        ["layer10", "1", "16", "frozen", "0.03 x scale", "frozen"],
        ["head", "1", "5", "fitted", "schedule x scale", "frozen"],
        ["trainable", "5", "21", "2,000"],
        ["total", "4", "2,024"],
    ]


def test_custom_label_function_works_without_learning_rates():
    rows = parse_table(ft.describe(PARAMS, lambda _: "all"))
    assert rows[1:] == [["all", "4", "2,024"], ["total", "4", "2,024"]]


def test_unknown_group_is_rejected():
    with pytest.raises(ft.InputError, match="no group 'haed'"):
        ft.describe(PARAMS, LABELS, {"haed": 1.0})
