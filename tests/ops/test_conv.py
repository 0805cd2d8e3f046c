"""Each convolution implementation against `lax.conv_general_dilated`."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flaxtune.ops.backend import use_native_kernels
from flaxtune.ops.conv import conv, few_channel_conv, im2col_conv, native_conv
from flaxtune.ops.depthwise import depthwise_conv
from flaxtune.ops.layout import from_kernel_layout, to_kernel_layout
from flaxtune.ops.winograd import winograd_conv


def reference_conv(x, kernel, stride=1, padding=1):
    """Convolve (H, W, N, C) `x` in lax's default layout, NCHW."""
    y = lax.conv_general_dilated(
        x.transpose(2, 3, 0, 1), kernel.transpose(3, 2, 0, 1), (stride, stride), [(padding, padding)] * 2
    )
    return y.transpose(2, 3, 0, 1)


def add_dtypes_and_device_counts(cases):
    """Return each case in both dtypes and with both device counts, whose pairing alternates between cases."""
    pairings = ([("float32", 1), ("bfloat16", 4)], [("float32", 4), ("bfloat16", 1)])
    return [(*case, *pair) for index, case in enumerate(cases) for pair in pairings[index % 2]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("height", "width", "dtype", "device_count"),
    add_dtypes_and_device_counts(
        [(1, 1), (2, 2), (1, 2), (2, 5), (7, 7), (8, 4), (9, 11), (12, 8), (2, 35), (67, 1)]
    ),
)
def test_winograd_conv_matches_reference(assert_matches_reference, height, width, dtype, device_count):
    shapes = [(height, width, 3, 8), (3, 3, 8, 5)]
    assert_matches_reference(winograd_conv, reference_conv, shapes, dtype, device_count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "height", "width", "kernel_size", "stride", "padding", "dtype", "device_count"),
    add_dtypes_and_device_counts(
        [
            (im2col_conv, 1, 1, 3, 2, 1),
            (im2col_conv, 2, 2, 1, 2, 0),
            (im2col_conv, 7, 4, 3, 2, 1),
            (im2col_conv, 9, 12, 3, 2, 1),
            (im2col_conv, 3, 2, 3, 1, 1),
            (im2col_conv, 10, 9, 3, 1, 1),
            (im2col_conv, 5, 3, 1, 1, 0),
            (im2col_conv, 11, 8, 1, 2, 0),
            (im2col_conv, 14, 9, 2, 3, 0),
            (few_channel_conv, 13, 10, 7, 2, 3),
            (few_channel_conv, 2, 1, 7, 2, 3),
            (few_channel_conv, 6, 5, 3, 1, 1),
            (native_conv, 7, 4, 3, 2, 1),
        ]
    ),
)
def test_general_conv_matches_reference(
    assert_matches_reference, implementation, height, width, kernel_size, stride, padding, dtype, device_count
):
    channels = 3 if implementation is few_channel_conv else 8
    assert_matches_reference(
        lambda x, kernel: implementation(x, kernel, stride, padding),
        functools.partial(reference_conv, stride=stride, padding=padding),
        [(height, width, 2, channels), (kernel_size, kernel_size, channels, 5)],
        dtype,
        device_count,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "kernel_size", "stride"), [(3, 7, 2), (8, 3, 1), (8, 3, 2)])
def test_conv_gradients_match_reference_on_a_sharded_batch(channels, kernel_size, stride):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((9, 10, 2 * jax.device_count(), channels), np.float32)
    kernel = rng.standard_normal((kernel_size, kernel_size, channels, 4), np.float32)
    sharding = NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(None, None, "batch"))

    def compute_gradients(convolve, x):
        def compute_loss(x, kernel):
            return (convolve(x, kernel, stride, kernel_size // 2) ** 2).sum()

        return jax.jit(jax.grad(compute_loss, argnums=(0, 1)))(x, kernel)

    actual_gradients = compute_gradients(conv, jax.device_put(x, sharding))
    expected_gradients = compute_gradients(reference_conv, x)
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_native_kernels_use_xla_convolution_without_transposes():
    def trace_conv():
        def convolve_nhwc(x, kernel):
            return from_kernel_layout(conv(to_kernel_layout(x), kernel, 1, 1))

        x = np.zeros((1, 4, 4, 8), np.float32)
        kernel = np.zeros((3, 3, 8, 8), np.float32)
        return str(jax.make_jaxpr(convolve_nhwc)(x, kernel))

    assert "conv_general_dilated" not in trace_conv()
    with use_native_kernels(True):
        jaxpr = trace_conv()
    assert "conv_general_dilated" in jaxpr
    assert "HIGHEST" in jaxpr
    assert "transpose" not in jaxpr


SHIFTED_SUM_CASES = [(2, 9, 7, 1), (3, 17, 3, 1), (7, 4, 3, 2), (6, 9, 5, 2), (1, 18, 5, 2)]
DENSE_MATRIX_CASES = [(1, 1, 3, 1), (2, 5, 7, 1), (4, 3, 3, 1), (1, 2, 5, 2), (3, 5, 3, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("height", "width", "kernel_size", "stride", "dtype", "device_count"),
    add_dtypes_and_device_counts([*SHIFTED_SUM_CASES, *DENSE_MATRIX_CASES]),
)
def test_depthwise_conv_matches_reference(
    assert_matches_reference, height, width, kernel_size, stride, dtype, device_count
):
    def convolve_with_diagonal_kernel(x, kernel):
        return reference_conv(x, kernel * np.eye(5, dtype=np.float32), stride, kernel_size // 2)

    assert_matches_reference(
        lambda x, kernel: depthwise_conv(x, kernel, stride),
        convolve_with_diagonal_kernel,
        [(height, width, 2, 5), (kernel_size, kernel_size, 1, 5)],
        dtype,
        device_count,
    )


def assert_independent_of_batch_index(function, x):
    """Assert that permuting the batch axis of (H, W, N, C) `x` permutes the output bit for bit."""
    permutation = np.roll(np.arange(x.shape[2]), 1)
    expected = np.asarray(function(x))[:, :, permutation]
    np.testing.assert_array_equal(np.asarray(function(x[:, :, permutation])), expected)


@pytest.mark.parametrize(
    ("kernel_size", "out_channels", "image_size", "batch_size"),
    [(7, 8, 32, 32), (7, 4, 64, 64), (3, 16, 150, 3)],
)
def test_conv_of_an_image_is_independent_of_its_batch_index(
    kernel_size, out_channels, image_size, batch_size
):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((image_size, image_size, batch_size, 3), np.float32)
    kernel = rng.standard_normal((kernel_size, kernel_size, 3, out_channels), np.float32)
    assert_independent_of_batch_index(lambda x: conv(x, kernel, 2, kernel_size // 2), x)


@pytest.mark.parametrize(("kernel_size", "map_size", "batch_size"), [(7, 7, 12), (7, 2, 3), (5, 4, 37)])
def test_depthwise_conv_of_a_small_map_is_independent_of_its_batch_index(kernel_size, map_size, batch_size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((map_size, map_size, batch_size, 24), np.float32)
    kernel = rng.standard_normal((kernel_size, kernel_size, 1, 24), np.float32)
    assert_independent_of_batch_index(lambda x: depthwise_conv(x, kernel), x)
