"""Time the core: labeling, the optimizer against hand-written Optax, and the savings from freezing.

python benchmarks/core.py labels | optimizers | freezing
"""

import argparse
import functools
import random
import statistics
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flaxtune as ft

GROUPS = [f"block{index}" for index in range(50)]


def make_random_tree(groups, leaf_count, width):
    rng = np.random.default_rng(0)

    def make_matrix():
        return jax.device_put((rng.normal(size=(width, width)) / width**0.5).astype(np.float32))

    return {group: {f"w{index}": make_matrix() for index in range(leaf_count)} for group in groups}


def time_call(function):
    return timeit.timeit(function, number=1)


class CompiledStep:
    """A compiled optimizer step, with the parameters and state that are donated to it.

    Without `compute_grads`, `data` itself is the gradient, so only the update is timed.
    """

    def __init__(self, optimizer, params, data, compute_grads=lambda _, data: data):
        def step(params, state, data):
            updates, state = optimizer.update(compute_grads(params, data), state, params)
            return optax.apply_updates(params, updates), state

        self.carry = jax.tree.map(jnp.copy, params), optimizer.init(params)
        self.data = data
        start = time.perf_counter()
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*self.carry, data)
        self.trace_seconds = time.perf_counter() - start
        start = time.perf_counter()
        self.compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self):
        self.carry = jax.block_until_ready(self.compiled(*self.carry, self.data))

    @property
    def state_megabytes(self):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.carry[1])) / 1e6

    @property
    def temporary_megabytes(self):
        return self.compiled.memory_analysis().temp_size_in_bytes / 1e6


def measure_median_milliseconds(steps, round_count):
    """Time each step once per round, in shuffled order, so that machine load affects them equally."""
    orders = [random.Random(seed).sample(list(steps), len(steps)) for seed in range(round_count)]
    rounds = [{name: time_call(steps[name]) for name in order} for order in orders]
    return {name: 1e3 * statistics.median(times[name] for times in rounds) for name in steps}


def benchmark_labels():
    params = make_random_tree(GROUPS, leaf_count=20, width=32)
    predicates = {group: lambda keys, _, group=group: keys[0] == group for group in GROUPS}
    label_functions = {
        "by_depth, one glob": ft.by_depth(["block*"]),
        "by_path, 50 globs": ft.by_path({group: group for group in GROUPS}),
        "by_path, 50 predicates": ft.by_path(predicates),
    }
    print("| Labels | First call, ms | Later calls, ms |\n|---|---|---|")
    for name, label_function in label_functions.items():
        first, *later = (1e3 * time_call(functools.partial(label_function, params)) for _ in range(21))
        print(f"| {name} | {first:.1f} | {statistics.median(later):.1f} |")


def benchmark_optimizers():
    params = make_random_tree(GROUPS, leaf_count=20, width=32)
    labels = ft.by_depth(["block*"])
    learning_rates = ft.discriminative_rates(GROUPS, lr=1e-3, decay=0.95)
    # The timed steps fall in the second phase, where all three optimizers do the same work.
    schedule = ft.Schedule([ft.Phase({GROUPS[-1]: 1e-3}, steps=1), ft.Phase(learning_rates, steps=1000)])
    transforms = {group: optax.adamw(learning_rate) for group, learning_rate in learning_rates.items()}
    optimizers = {
        "optax.multi_transform": optax.multi_transform(transforms, labels(params)),
        "ft.optimizer": ft.optimizer(optax.adamw, labels, learning_rates),
        "ft.scheduled": ft.scheduled(optax.adamw, labels, schedule),
    }
    steps = {name: CompiledStep(optimizer, params, params) for name, optimizer in optimizers.items()}
    times = measure_median_milliseconds(steps, round_count=60)
    print("| Optimizer | Step, ms | Relative | Trace, s | Compile, s |\n|---|---|---|---|---|")
    for name, step in steps.items():
        ratio = times[name] / times["optax.multi_transform"]
        startup = f"{step.trace_seconds:.1f} | {step.compile_seconds:.1f}"
        print(f"| {name} | {times[name]:.2f} | {ratio:.3f} | {startup} |")


def benchmark_freezing():
    groups = GROUPS[:12]
    params = make_random_tree(groups, leaf_count=1, width=512)
    labels = ft.by_depth(["block*"])

    def compute_loss(params, x):
        for group in groups:
            x = jnp.tanh(x @ params[group]["w0"])
        return jnp.mean(x**2)

    def compile_step(frozen_count):
        learning_rates = dict.fromkeys(groups[frozen_count:], 1e-4)
        loss_and_grad = ft.value_and_grad(compute_loss, labels, learning_rates)
        optimizer = ft.optimizer(optax.adamw, labels, learning_rates)
        return CompiledStep(optimizer, params, jnp.ones((256, 512)), lambda *args: loss_and_grad(*args)[1])

    steps = {f"{frozen_count} of 12": compile_step(frozen_count) for frozen_count in (0, 3, 6, 9, 11)}
    times = measure_median_milliseconds(steps, round_count=30)
    print("| Frozen | Step, ms | GFLOP | Temporary MB | State MB |\n|---|---|---|---|---|")
    for name, step in steps.items():
        gigaflops = step.compiled.cost_analysis()["flops"] / 1e9
        memory = f"{step.temporary_megabytes:.1f} | {step.state_megabytes:.1f}"
        print(f"| {name} | {times[name]:.1f} | {gigaflops:.2f} | {memory} |")


if __name__ == "__main__":
    benchmarks = {
        "labels": benchmark_labels,
        "optimizers": benchmark_optimizers,
        "freezing": benchmark_freezing,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    benchmarks[parser.parse_args().benchmark]()
