import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flaxtune.ops.pool import native_max_pool, separable_max_pool


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "height", "width", "size", "stride", "padding", "dtype"),
    [
        (separable_max_pool, 1, 1, 3, 2, 1, "float32"),
        (separable_max_pool, 2, 2, 3, 2, 1, "bfloat16"),
        (separable_max_pool, 9, 6, 3, 2, 1, "float32"),
        (separable_max_pool, 8, 11, 3, 2, 1, "bfloat16"),
        (separable_max_pool, 7, 5, 2, 2, 0, "float32"),
        (separable_max_pool, 4, 5, 3, 1, 1, "float32"),
        (native_max_pool, 9, 6, 3, 2, 1, "bfloat16"),
    ],
)
def test_max_pool_and_its_gradient_are_exact_with_ties(
    implementation, height, width, size, stride, padding, dtype
):
    def reference_max_pool(x):
        y = nnx.max_pool(jnp.moveaxis(x, 2, 0), (size, size), (stride, stride), [(padding, padding)] * 2)
        return jnp.moveaxis(y, 0, 2)

    # Three distinct values give ties in most windows. All are negative, which detects zero padding.
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 0, (height, width, 3, 4)).astype(np.float32)
    dy = rng.integers(1, 9, jax.eval_shape(reference_max_pool, x).shape)

    def compute_output_and_gradient(function, dtype):
        compiled = jax.jit(lambda x, dy: (function(x), *jax.vjp(function, x)[1](dy)))
        return compiled(x.astype(dtype), dy.astype(dtype))

    actual_arrays = compute_output_and_gradient(
        lambda x: implementation(x, size, stride, padding), jnp.dtype(dtype)
    )
    expected_arrays = compute_output_and_gradient(reference_max_pool, np.float32)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert actual.dtype == dtype
        np.testing.assert_array_equal(np.asarray(actual, np.float32), expected)
