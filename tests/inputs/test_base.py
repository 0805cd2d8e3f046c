"""Scanning examples that are arrays."""

import hashlib

import numpy as np
import pytest

import flaxtune as ft
from flaxtune.data.scan import SINGLE_HOST
from flaxtune.data.sources.python import open_arrays
from flaxtune.execution.process_cache import ProcessCache

ROWS = np.random.default_rng(0).standard_normal((300, 2))


def scan_rows(rows, cache_count):
    examples = open_arrays(rows, np.arange(len(rows)) % 2).examples
    return ft.Inputs().scan_examples(examples, ProcessCache().allowance, cache_count, None, SINGLE_HOST)


def compute_hash(content):
    return hashlib.sha256(content).hexdigest()[:32]


@pytest.mark.parametrize("rows", [ROWS, ROWS.tolist()], ids=["array", "list"])
@pytest.mark.parametrize("cache_count", [10, 270])
def test_scan_gives_float32_rows_and_the_hashes_that_run_directories_store(rows, cache_count):
    scan = scan_rows(rows, cache_count)
    expected_rows = ROWS.astype(np.float32)
    leaf_hashes = [compute_hash(b"<f4(2,)" + row.tobytes()) for row in expected_rows]
    assert scan.content_hashes == [compute_hash(leaf_hash.encode()) for leaf_hash in leaf_hashes]
    np.testing.assert_array_equal(scan.get_batch(np.arange(cache_count)), expected_rows[:cache_count])


def test_error_names_every_non_finite_row():
    rows = ROWS.copy()
    rows[[260, 299], 1] = [np.inf, np.nan]
    with pytest.raises(ft.InputError, match=r"2 examples cannot be read:\n  260: it holds NaN.*\n  299: "):
        scan_rows(rows, cache_count=300)
