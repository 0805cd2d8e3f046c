"""`tree_mask` and `tree_unmask`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import flaxtune as ft


def mask_all(value):
    return ft.tree_mask(value, cond=lambda _: True)


def test_non_float_leaves_are_masked_by_default():
    floats = [1.0, np.ones(2), jnp.ones(2, jnp.bfloat16)]
    tree = {"floats": floats, "rest": [1, True, "relu", jnp.tanh, np.arange(2), jax.random.key(0)]}
    masked = ft.tree_mask(tree)
    assert list(map(id, jax.tree.leaves(masked))) == list(map(id, floats))
    assert jax.tree.structure(ft.tree_unmask(mask_all(masked))) == jax.tree.structure(tree)
    assert ft.tree_unmask(masked)["rest"][:4] == tree["rest"][:4]


@pytest.mark.slow
def test_grad_and_optax_skip_a_masked_leaf():
    params = {"a": mask_all(jnp.array(3.0)), "b": jnp.array(2.0)}
    grads = jax.grad(lambda params: ft.tree_unmask(params)["a"] * params["b"])(params)
    tx = ft.optimizer(lambda lr: optax.adamw(lr, weight_decay=1), ft.by_depth(["*"]), {"b": 0.5})
    updates, _ = tx.update(grads, tx.init(params), params)
    new_params = ft.tree_unmask(optax.apply_updates(params, updates))
    assert grads["b"] == 3
    assert new_params["a"] == 3
    assert float(new_params["b"]) == pytest.approx(0.5, abs=1e-4)


def test_jit_retraces_only_when_a_masked_value_changes():
    trace_count = 0

    @jax.jit
    def unmask_tree(tree):
        nonlocal trace_count
        trace_count += 1
        return ft.tree_unmask(tree)

    zeros = np.zeros(2000, np.float32)
    one_hot = np.where(np.arange(2000) == 1000, 1, zeros)
    values = [zeros, one_hot, zeros.reshape(2, -1), zeros.astype(np.int32), 1, 1.0, True, 0.0, -0.0, np.nan]
    for value in values:
        expected = np.asarray(jnp.asarray(value))
        value_copy = value.copy() if isinstance(value, np.ndarray) else type(value)(value)
        for argument in (value, value_copy):
            actual = np.asarray(unmask_tree(mask_all(argument)))
            assert actual.dtype == expected.dtype
            assert actual.shape == expected.shape
            assert actual.tobytes() == expected.tobytes()
    assert trace_count == len(values)


def test_masked_array_is_a_read_only_copy():
    array = np.zeros(2)
    masked = mask_all(array)
    array += 1
    assert not ft.tree_unmask(masked).any()
    with pytest.raises(ValueError, match="read-only"):
        ft.tree_unmask(masked)[0] = 1


def test_tracer_is_rejected():
    with pytest.raises(ft.InputError, match="outside jit"):
        jax.jit(mask_all)(1.0)


def test_unhashable_object_is_rejected():
    with pytest.raises(ft.InputError, match="A set cannot be masked"):
        mask_all({1, 2})


def test_nnx_state_can_be_partially_masked():
    graphdef, state = nnx.split(nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))

    def compute_loss(state):
        return nnx.merge(graphdef, ft.tree_unmask(state))(jnp.ones(1))[0] ** 2

    grads = jax.jit(jax.grad(compute_loss))(ft.tree_mask(state, cond=lambda leaf: leaf.ndim == 2))
    np.testing.assert_array_equal(jax.tree.leaves(grads), [[2]])


@pytest.mark.parametrize("save_args_type", [ocp.args.StandardSave, ocp.args.PyTreeSave])
def test_orbax_rejects_a_masked_tree(tmp_path, save_args_type):
    with pytest.raises(ValueError, match="tree_unmask"), ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=save_args_type({"a": np.ones(2), "b": mask_all(np.ones(2))}))


def test_flax_serialization_rejects_a_masked_tree():
    with pytest.raises(TypeError, match="Masked"):
        serialization.to_bytes({"b": mask_all(np.ones(2))})
