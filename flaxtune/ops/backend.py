"""Backend-dependent choices: kernel implementations, precision, compiler options and batch sizes."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flaxtune.system import cpu

Precision = Literal["auto", "f32", "bf16"]
# This disables atomic additions and timing-based kernel selection. Do not add xla_gpu_autotune_level=0: with
# it, an H100 did not finish ten steps of ResNet-50 in two minutes.
DETERMINISTIC_GPU_OPTIONS: dict[str, str | int | bool] = {"xla_gpu_exclude_nondeterministic_ops": True}
_AMPERE_COMPUTE_CAPABILITY = 8  # the first with native bfloat16 and cuDNN's fused attention

# Both flags are part of JAX's tracing cache key. A `with` block sets them for the current thread.
use_native_kernels = jax.make_user_context(False)  # XLA's built-in operations on every backend, for export
use_deterministic_ops = jax.make_user_context(True)  # only bitwise reproducible operations


def is_cpu_backend() -> bool:
    """Return whether JAX's default backend is the CPU."""
    return jax.default_backend() == "cpu"


def use_cpu_kernels() -> bool:
    """Return whether to trace flaxtune's CPU implementations of convolution, pooling and attention."""
    return is_cpu_backend() and not use_native_kernels.value


def full_precision() -> Any:
    """Return a context in which float32 matmuls, also those of a custom module, use full precision."""
    return jax.default_matmul_precision(None if use_cpu_kernels() else "highest")


def get_matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Return the `precision` of a matmul in `dtype`. Accelerators default to TF32 or bfloat16 for float32."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 and not use_cpu_kernels() else None


def get_compute_dtype(precision: Precision) -> DTypeLike:
    """Return the dtype of activations. "auto" is bfloat16 only if the hardware multiplies it natively."""
    use_bfloat16 = _has_native_bfloat16() if precision == "auto" else precision == "bf16"
    return jnp.bfloat16 if use_bfloat16 else jnp.float32


def _has_native_bfloat16() -> bool:
    if is_cpu_backend():
        return "avx512_bf16" in cpu.get_cpu_features()
    is_older_nvidia_gpu = 0 < _get_compute_capability() < _AMPERE_COMPUTE_CAPABILITY
    return not is_older_nvidia_gpu


def _get_compute_capability() -> float:
    """Return the CUDA compute capability of the first local device, or 0 if it is not an NVIDIA GPU."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return float(capability) if capability[:1].isdigit() else 0.0


def has_fused_attention() -> bool:
    """Return whether cuDNN's fused attention, which never materializes the score matrix, can be used."""
    return _get_compute_capability() >= _AMPERE_COMPUTE_CAPABILITY and not use_native_kernels.value


def get_compiler_options() -> dict[str, str | int | bool]:
    """Return `compiler_options` for `jax.jit`. Unlike XLA_FLAGS, they do not affect the user's functions."""
    if not is_cpu_backend():
        is_deterministic_gpu = use_deterministic_ops.value and jax.default_backend() == "gpu"
        return DETERMINISTIC_GPU_OPTIONS if is_deterministic_gpu else {}
    return {
        "xla_cpu_prefer_vector_width": 512,
        # This schedule consumes each result while it is still in the CPU cache.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Otherwise XLA stores bfloat16 feature maps as float32, which doubles the memory traffic.
        "xla_allow_excess_precision": False,
    }


def precise_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return `jax.jit(function, **options)`, wrapped so that each call runs under `full_precision`."""
    compiled_function = jax.jit(function, **options)

    def call_at_full_precision(*args: Any) -> Any:
        with full_precision():
            return compiled_function(*args)

    return call_at_full_precision


def get_array_module() -> Any:
    """Return the array library for operations between compiled functions.

    On a CPU it is NumPy, which compiles nothing. Otherwise it is `jax.numpy`, so that arrays stay on device.
    """
    return np if is_cpu_backend() else jnp


def choose_batch_size(elements: int, parameters: int) -> float:
    """Return the fastest batch size for one call of a stage. It is unlimited on an accelerator.

    On a CPU it is small for large examples, but large enough to amortize reading the weights.

    Args:
        elements: the number of array elements for each example.
        parameters: the stage's number of parameters.
    """
    return max(2**19, 1500 * math.sqrt(parameters)) / elements if is_cpu_backend() else math.inf


def get_device_memory() -> int:
    """Return the bytes of memory on one accelerator, or 0 on a CPU or if the backend does not report it."""
    if is_cpu_backend():
        return 0
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return memory_stats.get("bytes_limit", 0)
