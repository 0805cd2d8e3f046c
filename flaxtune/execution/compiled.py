"""Ahead-of-time compilation, with the cost of each call."""

import collections
import functools
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from flaxtune.errors import InputError
from flaxtune.execution.operation_counts import OperationCounts, count_operations
from flaxtune.ops.backend import full_precision, get_compiler_options, is_cpu_backend, use_deterministic_ops

MAX_LIGHTWEIGHT_BYTES = 2**20


class CompiledFunction:
    """A jitted function that is traced on construction and compiled on first use.

    Args:
        function: the function to compile.
        args: example arguments, of which only the shapes and dtypes are used.
        deterministic: use only operations that give the same bits on every call.
        **jit_options: passed to `jax.jit`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        *,
        deterministic: bool = True,
        **jit_options: Any,
    ) -> None:
        arg_specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)
        with use_deterministic_ops(deterministic), full_precision():
            jitted = jax.jit(function, compiler_options=get_compiler_options(), **jit_options)
            self.traced = jitted.trace(*arg_specs)
        self.output_spec = self.traced.out_info
        self._executable: Any = None
        self._compile_lock = threading.Lock()
        self._call_count = 0
        self._call_durations: collections.deque[float] = collections.deque(maxlen=100)

    def compile(self) -> Any:
        """Return the executable, which the first call compiles."""
        with self._compile_lock:
            if self._executable is None:
                self._executable = _compile_traced(self.traced)
            return self._executable

    def __call__(self, *args: Any) -> Any:
        """Run the executable, and time some of the calls.

        Timing a call blocks asynchronous dispatch, so with it only calls 1, 2, 4, 8, ... are timed.
        """
        executable = self.compile()
        self._call_count += 1
        if self.can_dispatch_async and self._call_count.bit_count() > 1:
            return executable(*args)
        if self.can_dispatch_async:
            jax.block_until_ready(args)
        start_time = time.perf_counter()
        result = jax.block_until_ready(executable(*args))
        self._call_durations.append(time.perf_counter() - start_time)
        return result

    @property
    def can_dispatch_async(self) -> bool:
        """Whether calls may be queued. On a CPU, each queued call already holds its temporary memory."""
        return not is_cpu_backend() or self.is_lightweight

    @functools.cached_property
    def is_lightweight(self) -> bool:
        """Whether a call runs on one CPU device and takes about as long as waking a thread."""
        return is_cpu_backend() and jax.device_count() == 1 and self.memory_bytes <= MAX_LIGHTWEIGHT_BYTES

    @functools.cached_property
    def counts(self) -> OperationCounts:
        """The operation counts of one call."""
        return count_operations(self.traced.jaxpr.jaxpr)

    @functools.cached_property
    def memory_bytes(self) -> int:
        """The size of the arguments and temporaries on each device."""
        analysis = self.compile().memory_analysis()
        return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes if analysis else 0

    @property
    def seconds_per_call(self) -> float:
        """The median duration of the recent timed calls, or 0 before the first."""
        return statistics.median(self._call_durations or [0.0])


def compile_all(functions: list[CompiledFunction]) -> None:
    """Compile `functions`: sequentially on a CPU, and otherwise in background threads.

    An accelerator's host has idle cores, so there a call waits only for the function that it needs.
    """
    if is_cpu_backend():
        for function in functions:
            function.compile()
        return
    pool = ThreadPoolExecutor()
    for function in functions:
        pool.submit(function.compile)  # a compilation error is raised again when the function is called
    pool.shutdown(wait=False)


def _compile_traced(traced: Any) -> Any:
    try:
        return traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "determinis" not in str(error).lower():
            raise
        raise InputError(
            "This module needs an operation that has no deterministic implementation on this device "
            f"({str(error)[:200]}). Set deterministic=false; a resumed run is then no longer bit-identical."
        ) from None
