import jax.numpy as jnp
import pytest

from flaxtune.ops.matmul import matmul


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "out_features", "device_count"),
    [
        ((1, 1), 1, 1),
        ((3, 7, 16), 5, 1),
        ((3, 7, 16), 5, 4),
        ((5, 3, 2, 9), 4, 4),
        # With many rows, the weight gradient is summed in chunks, with the narrower operand on the left.
        # A prime row count gives a single chunk.
        ((30, 30, 10, 4), 6, 1),
        ((9000, 6), 4, 4),
        ((8209, 4), 4, 1),
    ],
    ids=str,
)
def test_matmul_matches_reference(assert_matches_reference, shape, out_features, device_count, dtype):
    assert_matches_reference(matmul, jnp.matmul, [shape, (shape[-1], out_features)], dtype, device_count)
