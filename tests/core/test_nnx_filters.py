"""NNX filters as patterns, with `nnx.state` as the reference."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import flaxtune as ft

ADAPTER_LABELS = ft.by_path({"adapters": nnx.LoRAParam}, default="base")
FILTERS = st.recursive(
    st.sampled_from([nnx.LoRAParam, nnx.Param, nnx.BatchStat, nnx.PathContains("head"), nnx.WithTag("new")]),
    lambda inner: (
        st.builds(nnx.Any, inner, inner) | st.builds(nnx.All, inner, inner) | st.builds(nnx.Not, inner)
    ),
    max_leaves=4,
)


def make_model(adapter_type=nnx.LoRAParam):
    body = nnx.Dict(w=nnx.Param(jnp.ones(1)), a=adapter_type(jnp.ones(1)))
    head = nnx.Dict(w=nnx.Param(jnp.ones(1), tag="new"), a=adapter_type(jnp.ones(1)))
    return nnx.Dict(body=body, head=head)


def list_matching_paths(pattern, params):
    param_labels = ft.by_path({"matched": pattern}, default="unmatched")(params)
    return [path for path, group in nnx.to_flat_state(param_labels) if group == "matched"]


@pytest.mark.slow
@given(FILTERS)
def test_filter_selects_the_same_leaves_as_nnx_state(pattern):
    model = make_model()
    expected = [path for path, _ in nnx.to_flat_state(nnx.state(model, pattern))]
    if expected:
        assert list_matching_paths(pattern, nnx.state(model)) == expected
    else:
        with pytest.raises(ft.InputError, match="matches no leaf"):
            list_matching_paths(pattern, nnx.state(model))


def test_string_inside_a_filter_is_a_glob():
    assert list_matching_paths(nnx.All(nnx.LoRAParam, "hea?"), nnx.state(make_model())) == [("head", "a")]


def test_unmatched_string_inside_a_filter_is_rejected():
    with pytest.raises(ft.InputError, match="'haed', inside an NNX filter"):
        list_matching_paths(nnx.Any(nnx.LoRAParam, "haed"), nnx.state(make_model()))


@pytest.mark.slow
@pytest.mark.parametrize("use_scheduled", [False, True])
def test_nnx_optimizer_updates_use_the_variable_types_from_init(use_scheduled):
    model = make_model()
    learning_rates = {"adapters": 0.25}
    if use_scheduled:
        tx = ft.scheduled(optax.sgd, ADAPTER_LABELS, ft.Schedule([ft.Phase(learning_rates, steps=1)]))
    else:
        tx = ft.optimizer(optax.sgd, ADAPTER_LABELS, learning_rates)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    assert [leaf[0] for leaf in jax.tree.leaves(nnx.state(model))] == [0.75, 1, 0.75, 1]


def test_resolved_labels_work_on_plain_arrays():
    params = nnx.state(make_model())
    assert ADAPTER_LABELS.resolve(params)(nnx.to_pure_dict(params))["body"] == {"a": "adapters", "w": "base"}


@pytest.mark.parametrize(
    "pattern", [nnx.LoRAParam, nnx.Not(nnx.LoRAParam), nnx.Any(nnx.LoRAParam, nnx.PathContains("head"))]
)
def test_unresolved_type_filter_rejects_plain_arrays(pattern):
    arrays = nnx.to_pure_dict(nnx.state(make_model()))
    with pytest.raises(ft.InputError, match="plain arrays"):
        ft.optimizer(optax.sgd, ft.by_path({"a": pattern}, default="b"), {"a": 0.1}).init(arrays)


def test_optimizer_rejects_a_second_model_with_different_variable_types():
    tx = ft.optimizer(optax.sgd, ft.by_path({"base": nnx.Not(nnx.LoRAParam)}, default="rest"), {"base": 0.1})
    tx.init(nnx.state(make_model()))
    with pytest.raises(ft.InputError, match="different Variable types"):
        tx.init(nnx.state(make_model(nnx.Param)))


def test_tied_weight_belongs_to_the_group_of_its_alphabetically_first_path():
    tied_weight = nnx.Param(jnp.ones(1))
    model = nnx.Dict(embed=nnx.Dict(w=tied_weight), decoder=nnx.Dict(w=tied_weight))
    assert ft.by_depth(["*"]).groups(nnx.state(model)) == ("decoder",)
