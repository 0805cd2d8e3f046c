import gc
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxtune.data.row_cache import Allowance, RowCache
from flaxtune.data.settings import Budget

ROWS = np.random.default_rng(0).integers(0, 256, (20, 100), np.uint8)


def make_allowance(memory_rows, disk_rows):
    """Return an allowance for `memory_rows` and `disk_rows` rows of 100 bytes."""
    return Allowance(Budget((memory_rows + 0.5) * 1e-7, (disk_rows + 0.5) * 1e-7))


def make_cache(allowance):
    return RowCache(20, (100,), np.uint8, allowance)


@given(st.integers(0, 25), st.integers(0, 25), st.lists(st.lists(st.integers(0, 19), max_size=9), max_size=6))
def test_rows_are_cached_up_to_exactly_the_budget(memory_rows, disk_rows, index_batches):
    cache = make_cache(make_allowance(memory_rows, disk_rows))
    for indices in index_batches:
        cache.put(indices, ROWS[indices])
    cached_indices = np.flatnonzero(cache.has(range(20)))[::-1]
    inserted_indices = {index for indices in index_batches for index in indices}
    assert set(cached_indices) <= inserted_indices
    assert len(cached_indices) == min(len(inserted_indices), memory_rows + disk_rows)
    np.testing.assert_array_equal(cache.get(cached_indices), ROWS[cached_indices])


def test_bfloat16_rows_round_trip_from_concurrent_threads():
    rows = ROWS.reshape(20, 2, 50)[..., :25].astype(ml_dtypes.bfloat16)
    cache = RowCache(20, (2, 25), ml_dtypes.bfloat16, make_allowance(7, 13))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: cache.put([index], rows[[index]]), range(20)))
    assert cache.get([0]).dtype == rows.dtype
    assert cache.get(range(20)).tobytes() == rows.tobytes()


def test_getting_an_uncached_row_raises():
    cache = make_cache(make_allowance(5, 5))
    cache.put(range(8), ROWS[:8])
    with pytest.raises(KeyError):
        cache.get([8])


@pytest.mark.slow
def test_caches_share_an_allowance_and_release_it_when_collected():
    allowance = make_allowance(5, 5)
    initial_free_bytes = dict(allowance.free_bytes)
    first_cache = make_cache(allowance)
    second_cache = make_cache(allowance)
    first_cache.put(range(8), ROWS[:8])
    second_cache.put(range(8), ROWS[:8])
    assert second_cache.has(range(8)).sum() == 2

    del first_cache
    gc.collect()
    second_cache.put(range(8), ROWS[:8])
    np.testing.assert_array_equal(second_cache.get(range(8)), ROWS[:8])

    del second_cache
    gc.collect()
    assert allowance.free_bytes == initial_free_bytes


def test_partially_written_row_is_not_cached():
    cache = make_cache(make_allowance(0, 20))
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (250, original_limits[1]))
    try:
        cache.put(range(5), ROWS[:5])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
    assert cache.has(range(5)).tolist() == [True, True, False, False, False]
    cache.put(range(20), ROWS)
    np.testing.assert_array_equal(cache.get(range(20)), ROWS)


def test_unusable_or_nearly_full_disk_caches_nothing_and_leaves_no_files(tmp_path, monkeypatch):
    cache = make_cache(make_allowance(0, 20))
    monkeypatch.setenv("XDG_CACHE_HOME", __file__)  # not a directory
    cache.put([0], ROWS[:1])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.put([1], ROWS[:1])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    cache.put([2], ROWS[:1])
    assert cache.has(range(3)).tolist() == [False, True, False]
    assert list((tmp_path / "flaxtune").iterdir()) == []
