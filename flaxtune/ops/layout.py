"""The axis order of feature maps inside a stage, which the convolution and pooling kernels expect.

Between stages, feature maps are NHWC: (batch, height, width, channels). The CPU kernels use HWNC, in which a
window is a few long contiguous blocks of memory. All other kernels use NHWC.
"""

import jax.numpy as jnp
from jax import Array

from flaxtune.ops.backend import use_cpu_kernels


def to_kernel_layout(x: Array) -> Array:
    """Transpose NHWC feature maps to the kernel layout."""
    return jnp.moveaxis(x, 0, 2) if use_cpu_kernels() else x


def from_kernel_layout(x: Array) -> Array:
    """Transpose feature maps from the kernel layout to NHWC."""
    return jnp.moveaxis(x, 2, 0) if use_cpu_kernels() else x


def get_spatial_axes() -> tuple[int, int]:
    """Return the height and width axes of the kernel layout."""
    return (0, 1) if use_cpu_kernels() else (1, 2)


def get_layout_spec() -> str:
    """Return the kernel layout in the notation of `lax.conv_general_dilated`."""
    return "HWNC" if use_cpu_kernels() else "NHWC"
