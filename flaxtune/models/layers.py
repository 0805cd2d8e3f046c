"""Layers that compute in the dtype of their input and store float32 weights.

Weights start as NumPy arrays. JAX's initializers would compile a function for each shape, only for pretrained
weights to replace the result. Convolutions take feature maps in the layout of `to_kernel_layout`.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from flaxtune.ops.backend import get_matmul_precision
from flaxtune.ops.conv import conv
from flaxtune.ops.depthwise import depthwise_conv
from flaxtune.ops.matmul import matmul


def create_zeros_param(*shape: int) -> nnx.Param:
    """Return a parameter that holds a float32 NumPy array of zeros."""
    return nnx.Param(np.zeros(shape, np.float32))


def create_ones_param(*shape: int) -> nnx.Param:
    """Return a parameter that holds a float32 NumPy array of ones."""
    return nnx.Param(np.ones(shape, np.float32))


class _NullRngs:
    """A substitute for `nnx.Rngs` that creates no keys, for initializers that are not random."""

    def params(self) -> None:
        return None


def _init_numpy_zeros(key: None, shape: tuple[int, ...], dtype: Any = None) -> Any:
    return np.zeros(shape, np.float32)


# With these arguments, the constructor of an NNX layer runs no JAX operation.
_NUMPY_INIT_ARGUMENTS: dict[str, Any] = {"bias_init": _init_numpy_zeros, "rngs": _NullRngs()}


class Conv(nnx.Module):
    """A 2D convolution with a square kernel. `padding` defaults to `kernel_size // 2` on each side."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        use_bias: bool = False,
        padding: int | None = None,
    ) -> None:
        self.kernel = create_zeros_param(kernel_size, kernel_size, in_channels, out_channels)
        self.bias = create_zeros_param(out_channels) if use_bias else None
        self.stride = stride
        self.padding = kernel_size // 2 if padding is None else padding

    def __call__(self, x: Array) -> Array:
        return _add_bias(conv(x, self.kernel[...], self.stride, self.padding), self.bias)


class DepthwiseConv(nnx.Module):
    """A 2D convolution with one filter for each channel, padded by `kernel_size // 2` on each side."""

    def __init__(self, channels: int, kernel_size: int, stride: int = 1, *, use_bias: bool = False) -> None:
        self.kernel = create_zeros_param(kernel_size, kernel_size, 1, channels)
        self.bias = create_zeros_param(channels) if use_bias else None
        self.stride = stride

    def __call__(self, x: Array) -> Array:
        return _add_bias(depthwise_conv(x, self.kernel[...], self.stride), self.bias)


def _add_bias(x: Array, bias: nnx.Param | None) -> Array:
    return x if bias is None else (x + bias[...]).astype(x.dtype)


class Dense(nnx.Module):
    """A linear layer with a bias, applied to the last axis."""

    def __init__(self, in_features: int, out_features: int) -> None:
        self.kernel = create_zeros_param(in_features, out_features)
        self.bias = create_zeros_param(out_features)

    def __call__(self, x: Array) -> Array:
        return (matmul(x, self.kernel[...]) + self.bias[...]).astype(x.dtype)


class LayerNorm(nnx.Module):
    """Layer normalization over the last axis, with statistics in float32."""

    def __init__(self, feature_count: int, eps: float) -> None:
        self.scale = create_ones_param(feature_count)
        self.bias = create_zeros_param(feature_count)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        centered = x - x.mean(-1, jnp.float32, keepdims=True)
        normalized = centered * jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + self.eps)
        return _scale_and_shift(normalized, self.scale[...], self.bias[...]).astype(x.dtype)


def gelu(x: Array) -> Array:
    """Return the exact (erf) GELU of `x`, computed in float32 and rounded once to the dtype of `x`."""
    x_float32 = x.astype(jnp.float32)
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)


class BatchNorm(nnx.BatchNorm):
    """Batch normalization with PyTorch's momentum and unbiased running variance."""

    scale: nnx.Param
    bias: nnx.Param

    def __init__(self, feature_count: int) -> None:
        # The base class creates its statistics with JAX. With one feature, all layers share that compilation.
        super().__init__(
            1, use_running_average=True, momentum=0.9, scale_init=_init_numpy_zeros, **_NUMPY_INIT_ARGUMENTS
        )
        self.num_features = feature_count
        self.scale = create_ones_param(feature_count)
        self.bias = create_zeros_param(feature_count)
        self.mean = nnx.BatchStat(cast(Array, np.zeros(feature_count, np.float32)))
        self.var = nnx.BatchStat(cast(Array, np.ones(feature_count, np.float32)))

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        if self.use_running_average:
            mean = self.mean[...]
            variance = self.var[...]
        else:
            mean, variance = _compute_moments(x)
            sample_count = x.size // x.shape[-1]
            self._update_running_average(self.mean, mean)
            self._update_running_average(self.var, variance * (sample_count / max(sample_count - 1, 1)))
        scale = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        return _scale_and_shift(x, scale, self.bias[...] - mean * scale)

    def _update_running_average(self, statistic: nnx.Variable, batch_value: Array) -> None:
        average = self.momentum * statistic[...] + (1 - self.momentum) * batch_value
        statistic.set_value(jax.lax.stop_gradient(average))


def _compute_moments(x: Array) -> tuple[Array, Array]:
    """Return the float32 mean and variance over all axes except the last."""
    axes = tuple(range(x.ndim - 1))
    x = x.astype(jnp.float32)
    mean = x.mean(axes)
    return mean, jnp.maximum((x * x).mean(axes) - mean * mean, 0)


def _scale_and_shift(x: Array, scale: Array, shift: Array) -> Array:
    return (x * scale + shift).astype(x.dtype)


class Head(nnx.Linear):
    """Dropout, then a linear layer in float32.

    Attributes:
        scale: multiplies the outputs. Calibration sets it, and it is not a parameter.
        shift: is added after `scale`, and is not a parameter either.
    """

    bias: nnx.Param

    def __init__(self, in_features: int, out_features: int, *, dropout: float = 0.0, seed: int = 0) -> None:
        super().__init__(in_features, out_features, kernel_init=_init_numpy_zeros, **_NUMPY_INIT_ARGUMENTS)
        kernel = np.random.default_rng(seed).uniform(-1, 1, (in_features, out_features)) / np.sqrt(
            in_features
        )
        self.kernel = nnx.Param(kernel.astype(np.float32))
        self.scale: tuple[float, ...] = (1.0,)
        self.shift: tuple[float, ...] = (0.0,)
        self.dropout = nnx.Dropout(dropout, deterministic=True, rngs=nnx.Rngs(seed) if dropout else None)

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        x = self.dropout(x.astype(jnp.float32))
        outputs = jnp.matmul(x, self.kernel[...], precision=get_matmul_precision(x.dtype)) + self.bias[...]
        return outputs * np.array(self.scale, np.float32) + np.array(self.shift, np.float32)
