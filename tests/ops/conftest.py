import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxtune.ops.backend import get_compiler_options

RELATIVE_TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}


@pytest.fixture
def assert_matches_reference(monkeypatch, xla_optimizations):
    """Return a function that compares `function` in `dtype` with `reference` in float32.

    It compares the output and the gradient of each argument, on random arguments of the given `shapes`.
    Matmuls collapse their leading axes only on a single device, so `device_count` selects that branch.
    """

    def assert_matches(function, reference, shapes, dtype, device_count):
        monkeypatch.setattr(jax, "device_count", lambda: device_count)
        rng = np.random.default_rng(0)
        x, *weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
        dy = rng.standard_normal(jax.eval_shape(reference, x, *weights).shape, np.float32)

        def run_compiled(function, dtype):
            def compute_output_and_gradients(dy, *arguments):
                y, vjp_fn = jax.vjp(function, *arguments)
                return y, *vjp_fn(dy)

            compiled = jax.jit(compute_output_and_gradients, compiler_options=get_compiler_options())
            return compiled(dy.astype(dtype), x.astype(dtype), *weights)

        actual_arrays = run_compiled(function, jnp.dtype(dtype))
        expected_arrays = run_compiled(reference, np.float32)
        assert [array.dtype for array in actual_arrays] == [dtype, dtype] + ["float32"] * len(weights)
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            assert actual.shape == expected.shape
            error = np.linalg.norm(np.asarray(actual, np.float32) - np.asarray(expected))
            assert error <= RELATIVE_TOLERANCE[dtype] * np.linalg.norm(expected)

    return assert_matches
