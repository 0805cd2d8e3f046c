import subprocess
import sys

import pytest

from tests.helpers.toy_runs import get_subprocess_environment

pytestmark = pytest.mark.slow

# Compiles functions that share one name, as a run's steps do, and prints the number of cache hits.
SCRIPT = """
import sys
from flaxtune.system.compilation_cache import enable_compilation_cache
enable_compilation_cache()
import jax, numpy as np
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for size in range(1, int(sys.argv[1]) + 1):
    jax.jit(lambda x: x * 2)(np.ones(size))
print(events.count("/jax/compilation_cache/cache_hits"))
"""


def count_cache_hits(cache_home, function_count, **variables):
    variables |= {"XDG_CACHE_HOME": str(cache_home), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", SCRIPT, str(function_count)]
    result = subprocess.run(
        command, env=get_subprocess_environment() | variables, capture_output=True, text=True
    )
    assert not result.stderr
    return int(result.stdout)


def test_caching_continues_when_an_entry_has_no_access_time_file(tmp_path):
    assert count_cache_hits(tmp_path, 1) == 0
    (access_time_file,) = tmp_path.rglob("*-atime")
    access_time_file.unlink()
    (access_time_file.parent / "jit_unused-00-cache").write_bytes(b"truncated")
    assert count_cache_hits(tmp_path, 3) == 1
    assert count_cache_hits(tmp_path, 3) == 3


def test_a_full_cache_evicts_its_oldest_entry(tmp_path):
    assert count_cache_hits(tmp_path, 1) == 0
    (directory,) = (tmp_path / "flaxtune").iterdir()
    with (directory / "jit_old-00-cache").open("wb") as stream:
        stream.truncate(2**30)
    assert count_cache_hits(tmp_path, 2) == 1
    assert not (directory / "jit_old-00-cache").exists()


def test_no_entry_is_evicted_from_a_cache_directory_that_the_user_set(tmp_path):
    entry = tmp_path / "jit_other_project-00-cache"
    with entry.open("wb") as stream:
        stream.truncate(2**31)
    assert count_cache_hits(tmp_path, 2, JAX_COMPILATION_CACHE_DIR=str(tmp_path)) == 0
    assert count_cache_hits(tmp_path, 2, JAX_COMPILATION_CACHE_DIR=str(tmp_path)) == 2
    assert entry.stat().st_size == 2**31
