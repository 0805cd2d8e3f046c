import os

import pytest
from hypothesis import settings

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Tiny functions take far longer to optimize than to run.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolated_caches(tmp_path_factory):
    """Move the compilation and disk caches to temporary directories. The Hugging Face cache stays."""
    import jax

    cache_home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache_home, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compilation_cache")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@pytest.fixture(scope="session")
def small_resnet(tmp_path_factory):
    from tests.helpers.tiny_models import write_tiny_resnet

    return write_tiny_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    from tests.helpers.toy_runs import write_photos

    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def xla_optimizations(monkeypatch):
    """Enable XLA's optimizations, for tests of real models or of the machine code that users run."""
    import jax

    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
