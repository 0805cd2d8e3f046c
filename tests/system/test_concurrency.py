import itertools
import threading

import pytest

from flaxtune.system.concurrency import prefetch


def test_prefetch_preserves_order_and_propagates_exceptions():
    assert list(prefetch([None, 0, 1])) == [None, 0, 1]
    items = prefetch(1 // n for n in (1, 0))
    assert next(items) == 1
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_prefetch_runs_ahead_by_its_depth_and_stops_with_its_consumer():
    producer_threads = []
    depth_reached = threading.Event()

    def generate_integers():
        for index in itertools.count():
            producer_threads.append(threading.current_thread())
            if index == 2:
                depth_reached.set()
            yield index

    for _ in prefetch(generate_integers(), depth=2):
        assert depth_reached.wait(30)
        break
    assert len(producer_threads) == 3
    assert not producer_threads[0].is_alive()
