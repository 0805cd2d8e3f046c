"""Thread helpers that overlap independent work. Results never depend on thread scheduling."""

import contextlib
import importlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from typing import Any

THREAD_COUNT = min(8, os.cpu_count() or 1)
# Together these take over a second to import, so they are the only modules that are imported lazily.
SLOW_MODULES = "scipy.optimize", "orbax.checkpoint", "flaxtune.report.run"
_END_OF_ITERATION: Any = object()


@contextlib.contextmanager
def run_in_background(function: Callable[[], Any]) -> Iterator[Future[Any]]:
    """Run `function` in a thread, and wait for it when the block exits.

    Only the future's `result()` raises the function's exception.
    """
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(function)


def import_slow_modules() -> None:
    """Import `SLOW_MODULES`, so that a background thread can load them before their first use."""
    for name in SLOW_MODULES:
        importlib.import_module(name)


def parallel_map[T, U](
    function: Callable[[T], U], items: Iterable[T], thread_count: int, depth: int
) -> Generator[U]:
    """Yield `function(item)` in order, computed in threads at most `depth` items ahead of the consumer."""
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="flaxtune-data")
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch[T](iterable: Iterable[T], depth: int = 2) -> Generator[T]:
    """Iterate in a background thread, which stops with the consumer. Exceptions reach the consumer."""
    iterators = repeat(iter(iterable))
    for item in parallel_map(lambda iterator: next(iterator, _END_OF_ITERATION), iterators, 1, depth):
        if item is _END_OF_ITERATION:
            return
        yield item
