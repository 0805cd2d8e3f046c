"""The flaxtune worker of step.py: the trainer's step, with the frozen stages computed for every batch."""

import functools
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from random_models import CLASS_COUNT
from stock_flax import make_stock_workload
from workers import serve_workloads

import flaxtune as ft
from flaxtune.builder.arguments import parse_arguments
from flaxtune.builder.build import build_run
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.models.pretrained_config import read_card
from flaxtune.ops.backend import get_compute_dtype, is_cpu_backend
from flaxtune.storage.progress import TrainingProgress
from flaxtune.system.concurrency import prefetch
from flaxtune.system.console import Console
from flaxtune.training.batching import iterate_training_batches
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.state import TrainState
from flaxtune.training.train_step import TrainStep

BATCHES_PER_EPOCH = 40


def generate_data(train_count, image_size):
    shape = train_count + 2 * CLASS_COUNT, image_size, image_size, 3
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    labels = np.arange(len(images)) % CLASS_COUNT
    return {
        "train": (images[:train_count], labels[:train_count]),
        "val": (images[train_count:], labels[train_count:]),
    }


def make_step_workload(built, phase_index):
    """Return a function that runs training steps of one phase and returns their example count."""
    data = built.data
    runner = built.runner
    phase = built.plan.phases[phase_index]
    batch_size = data.host_sharding.batch_size
    initial_weights = runner.model.initial_weights
    local_weights = runner.sharding_policy.put_local(initial_weights)
    state = TrainState(runner.sharding_policy.put_global(initial_weights), None, TrainingProgress())
    step = TrainStep(data, runner, built.plan, phase_index)
    step.init_state(state)
    features = FeatureCache(data, runner, built.plan.settings, initial_weights, phase.frozen_depth)
    batch_range = range(data.host_sharding.steps_per_epoch)
    if is_cpu_backend():  # Run only the batches that one call of the frozen stages computes.
        chunk_size = len(runner.split_into_chunks(data.get_indices("train"), batch_size)[0])
        batch_range = batch_range[: chunk_size // batch_size if phase.frozen_depth else 1]

    def run_steps():
        batches = iterate_training_batches(
            data, runner, features, local_weights, 0, batch_range, phase.train_cache_plans[0]
        )
        for batch, _, length in prefetch(batches, depth=1):
            totals = step(state, phase.learning_rates[0], 0, batch, length)
            if is_cpu_backend():
                totals.block_until_ready()
        totals.block_until_ready()
        return len(batch_range) * batch_size

    return run_steps


def make_matmul_workload(dtype):
    """Return a function that multiplies two large matrices and returns the FLOP count."""
    size = 2048 if is_cpu_backend() else 8192
    x = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    square = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    return lambda: 2 * size * square(x).block_until_ready().size


def main(model, precision, image_size, batch_size, deterministic=1):
    architecture = read_card(model).architecture
    settings = {"batch_size": batch_size, "precision": precision, "deterministic": bool(deterministic)}
    module = architecture.build(CLASS_COUNT)
    groups = ft.depth_labels(module).groups(nnx.state(module, nnx.Param))
    trainable_groups = {
        "head": groups[-1:],
        "top": ft.presets.default(groups).phases[-1].rates,
        "all": groups,
    }
    phases = [ft.Phase(dict.fromkeys(names, 1e-4), epochs=1) for names in trainable_groups.values()]
    data = generate_data(batch_size * BATCHES_PER_EPOCH, image_size)

    @functools.cache
    def get_built_run():
        step_settings = settings | {"schedule": ft.Schedule(phases), "cache": False}
        request = parse_arguments(None, step_settings, data=data, model=model)
        return build_run(request, ProcessCache(), Console(quiet=True))

    @functools.lru_cache(1)  # Only one workload holds device memory at a time.
    def get_workload(name):
        if name == "matmul":
            return make_matmul_workload(get_compute_dtype(precision))
        if name == "stock":
            return make_stock_workload(architecture.depth, *(array[:batch_size] for array in data["train"]))
        return make_step_workload(get_built_run(), list(trainable_groups).index(name))

    def run_schedule():
        """Run the default schedule, including its checkpoints and report."""
        with tempfile.TemporaryDirectory() as run_directory:
            ft.fine_tune(data, model, run_directory, quiet=True, epochs=2, **settings)
        return 1

    workloads = {
        name: lambda name=name: get_workload(name)() for name in [*trainable_groups, "matmul", "stock"]
    }
    description = f"{jax.devices()[0].device_kind} with JAX {jax.__version__}"
    serve_workloads(description, workloads | {"schedule": run_schedule})


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
