import jax
import pytest

from flaxtune.builder.arguments import parse_arguments
from flaxtune.builder.build import build_run
from flaxtune.execution import device_cache
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.system.console import Console
from flaxtune.training.train_step import TrainStep


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Makes flaxtune take its GPU code paths on the CPU devices."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(device_cache, "get_free_cache_bytes", lambda: 1e9)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def build_full_run():
    """A function that builds a float32 run in which every group trains."""

    def build_with_defaults(data, model, **settings):
        request = parse_arguments(
            None, {"schedule": "full", "precision": "f32"} | settings, data=data, model=model
        )
        return build_run(request, ProcessCache(), Console(quiet=True), compile_ahead=False)

    return build_with_defaults


@pytest.fixture
def trace_step(build_full_run):
    """A function that returns the training step of such a run, as a `CompiledFunction`."""

    def build_and_trace(data, model, **settings):
        built = build_full_run(data, model, **settings)
        return TrainStep(built.data, built.runner, built.plan, 0).get_function(0)

    return build_and_trace
