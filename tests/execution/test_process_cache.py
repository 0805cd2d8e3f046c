import threading
from concurrent.futures import ThreadPoolExecutor

from flaxtune.execution.process_cache import KeyedCache, ProcessCache


def test_concurrent_requests_for_a_key_get_one_value():
    cache = KeyedCache()
    barrier = threading.Barrier(4)

    def request_value(_):
        barrier.wait()
        return cache.get_or_create("key", object)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(request_value, range(4))) == {cache["key"]}


def test_clearing_data_and_functions_empties_every_keyed_cache_and_keeps_the_features():
    cache = ProcessCache()
    keyed_caches = [value for value in vars(cache).values() if isinstance(value, KeyedCache)]
    for keyed_cache in keyed_caches:
        keyed_cache.get_or_create("key", lambda: "old")
    cache.features["key"] = "features"
    cache.clear_data_and_functions()
    assert {keyed_cache.get_or_create("key", lambda: "new") for keyed_cache in keyed_caches} == {"new"}
    assert cache.features == {"key": "features"}
