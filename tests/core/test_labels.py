"""Patterns, paths, and the labels that `by_path` and `by_depth` assign."""

import dataclasses
import fnmatch

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxtune as ft
from flaxtune.core.paths import flatten_with_keys
from flaxtune.core.patterns import compile_glob

PARAMS = {
    name: {"kernel": np.ones((2, 2), np.float32), "bias": np.ones(2, np.float32)}
    for name in ["stem", "layer1", "layer2", "layer10", "head"]
}


def match_keys_with_fnmatch(key_globs, keys):
    """Return whether `key_globs` matches a prefix of `keys`. This is the reference for `compile_glob`."""
    if not key_globs:
        return True
    if key_globs[0] == "**" and len(key_globs) > 1:
        return any(match_keys_with_fnmatch(key_globs[1:], keys[start:]) for start in range(len(keys)))
    if not keys or not fnmatch.fnmatchcase(keys[0], key_globs[0]):
        return False
    return match_keys_with_fnmatch(key_globs[1:], keys[1:])


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from(["**", "*", "a", "a*", "*1", "a?", "a[12]", "a[!1]", "a[0-9]*", "a.1"]),
        min_size=1,
        max_size=3,
    ),
    st.lists(st.sampled_from(["a", "a1", "a2", "a10", "a.1", "ab1", "1"]), min_size=1, max_size=4),
)
def test_glob_matches_each_key_like_fnmatch(key_globs, keys):
    is_match = bool(compile_glob("/".join(key_globs)).match("/".join(keys)))
    assert is_match == match_keys_with_fnmatch(key_globs, keys)


@given(st.lists(st.integers(0, 200), min_size=1, unique=True))
def test_groups_are_in_pattern_order_and_then_natural_sort_order(indices):
    params = {"head": 0.0, "stem": 0.0, "layers": {f"b{index}": {"w": 0.0} for index in indices}}
    groups = ft.by_depth(["stem", "layers/*", "head"]).groups(params)
    assert groups == ("stem", *(f"layers/b{index}" for index in sorted(indices)), "head")


def test_first_matching_pattern_applies_and_the_default_group_sorts_first():
    labels = ft.by_path({"biases": "**/bias", "late": ["layer[2-9]", "head"]}, default="rest")
    assert labels.groups(PARAMS) == ("rest", "biases", "late")
    assert labels(PARAMS)["head"] == {"kernel": "late", "bias": "biases"}
    assert labels(PARAMS)["layer10"]["kernel"] == "rest"


def test_empty_default_group_is_omitted():
    assert ft.by_path({"all": "*"}, default="rest").groups(PARAMS) == ("all",)


def test_by_depth_names_the_outermost_subtree_that_matches():
    params = {"net": {"block1": {"block9": {"w": 0.0}}, "block2": {"w": 0.0}}}
    assert ft.by_depth(["**/block*"]).groups(params) == ("net/block1", "net/block2")


def test_predicates_receive_keys_shape_and_dtype():
    labels = ft.by_path(
        {
            "head": nnx.PathContains("head"),
            "vectors": lambda _, leaf: leaf.ndim == 1 and leaf.dtype == np.float32,
        },
        default="rest",
    )
    assert labels(PARAMS)["stem"] == {"kernel": "rest", "bias": "vectors"}
    assert labels(jax.tree.map(nnx.Param, PARAMS)) == labels(PARAMS)


def test_predicates_do_not_receive_values():
    with pytest.raises(AttributeError):
        ft.by_path({"large": lambda _, leaf: leaf.sum() > 1}, default="rest")(PARAMS)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (ft.by_depth(["stem", "layer*", "haed"]), "'haed' matches no leaf. The nearest paths are 'head'"),
        (ft.by_path({"a": ["stem", "bias"]}, default="b"), r"'bias' matches no leaf.*'\*\*/'"),
        (ft.by_path({"all": "*", "top": "head"}), "'head' is shadowed.*belong to 'all'"),
        (ft.by_depth(["layer*", "head"]), "No pattern matches 2 of the 10 leaves: 'stem/bias'.*default="),
        (ft.by_depth(["layer[9-1]"]), "not a valid glob"),
    ],
)
def test_pattern_mismatch_raises_an_error_that_names_the_cause(labels, message):
    with pytest.raises(ValueError, match=message):
        labels(PARAMS)


@pytest.mark.parametrize("groups", [["stem"], {"a": []}, {"a": 3}, {"a": nnx.Linear}, {1: "stem"}])
def test_malformed_patterns_are_rejected(groups):
    with pytest.raises(ft.InputError):
        ft.by_path(groups)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class DataclassParams:
    layers: list
    value: np.ndarray


def test_paths_are_the_same_in_every_container():
    leaf = np.ones(2)
    unboxed_params = {"layers": {0: leaf, 1: leaf}, "value": leaf}
    boxed_params = {"layers": [nn.Partitioned(leaf, ("x",)), nn.Partitioned(leaf, (None,))], "value": leaf}
    trees = [
        unboxed_params,
        {"params": unboxed_params},
        FrozenDict({"params": boxed_params}),
        nnx.State(jax.tree.map(nnx.Param, unboxed_params)),
        DataclassParams([leaf, leaf], leaf),
        jax.eval_shape(lambda: unboxed_params),
    ]
    for tree in trees:
        assert flatten_with_keys(tree)[0] == [("layers", 0), ("layers", 1), ("value",)]
        assert jax.tree.leaves(ft.by_depth(["layers/*", "value"])(tree)) == ["layers/0", "layers/1", "value"]


def test_params_key_is_kept_if_it_has_siblings_or_is_a_leaf():
    assert flatten_with_keys({"params": {"w": 0.0}, "stats": {"m": 0.0}})[0] == [
        ("params", "w"),
        ("stats", "m"),
    ]
    assert flatten_with_keys({"params": 0.0})[0] == [("params",)]


def test_labels_compare_by_value():
    assert len({ft.by_path({"a": ["x", "y"]}), ft.by_path({"a": ("x", "y")}), ft.by_depth(["x", "y"])}) == 2


def test_labels_work_with_optax_multi_transform():
    labels = ft.by_path({"head": "head"}, default="body")
    tx = optax.multi_transform({"head": optax.sgd(0.5), "body": optax.set_to_zero()}, labels)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS))
    assert updates["head"]["bias"][0] == -0.5
    assert updates["stem"]["bias"][0] == 0
