"""Time each core function on trees of 12 and 10,000 leaves, against plain JAX and Optax.

    python benchmarks/trees.py

The optimizer and the gradient are timed while they are traced, because their Python code runs only then.
"""

import timeit

import jax
import numpy as np
import optax
from flax import nnx

import flaxtune as ft


def trace_lazily(function, *args):
    """Return a function that traces `function`. The inner lambda defeats JAX's tracing cache."""
    return lambda: jax.make_jaxpr(lambda *arguments: function(*arguments))(*args)


def sum_leaves(params):
    return sum(map(jax.numpy.sum, jax.tree.leaves(params)))


def make_calls(block_count, leaves_per_block):
    """Return (call, baseline name, baseline call) for each function, by name."""
    groups = [f"block{index}" for index in range(block_count)]
    leaf_names = [f"w{index}" for index in range(leaves_per_block)]
    params = {group: {name: np.ones((3, 3), np.float32) for name in leaf_names} for group in groups}
    labels = ft.by_depth(["block*"])
    path_labels = ft.by_path({group: group for group in groups})
    learning_rates = dict.fromkeys(groups[-block_count // 4 :], 1e-3)
    schedule = ft.Schedule([ft.Phase(learning_rates, steps=9)] * 2)

    def label_with_jax():
        return jax.tree.map_with_path(lambda path, _: path[0].key, params)

    def trace_update(optimizer):
        return trace_lazily(optimizer.update, params, jax.eval_shape(optimizer.init, params), params)

    transforms = {
        group: optax.adamw(1e-3) if group in learning_rates else optax.set_to_zero() for group in groups
    }
    baseline = optax.multi_transform(transforms, label_with_jax())
    optimizer = ft.optimizer(optax.adamw, labels, learning_rates)
    scheduled = ft.scheduled(optax.adamw, labels, schedule)
    state = jax.tree.map(
        lambda spec: np.zeros(spec.shape, spec.dtype), jax.eval_shape(optimizer.init, params)
    )
    masked = ft.tree_mask(params, lambda _: True)
    norms = {
        group: nnx.List([nnx.BatchNorm(2, rngs=nnx.Rngs(0)) for _ in range(leaves_per_block // 4)])
        for group in groups
    }
    model = nnx.Dict(norms)
    path_baseline = "jax.tree.map_with_path", label_with_jax
    state_baseline = "jax.tree.map", lambda: jax.tree.map(id, state)
    init_baseline = "optax.multi_transform", trace_lazily(baseline.init, params)
    update_baseline = "optax.multi_transform", trace_update(baseline)
    gradient_baseline = "jax.value_and_grad", trace_lazily(jax.value_and_grad(sum_leaves), params)
    loss_and_grad = ft.value_and_grad(sum_leaves, labels, learning_rates)
    return {
        "by_depth": (lambda: labels(params), *path_baseline),
        "by_path, a glob per group": (lambda: path_labels(params), *path_baseline),
        "describe": (lambda: ft.describe(params, labels, schedule), *path_baseline),
        "decay_mask": (lambda: ft.decay_mask(params), *path_baseline),
        "tree_mask": (lambda: ft.tree_mask(params, lambda _: True), *path_baseline),
        "tree_unmask": (lambda: ft.tree_unmask(masked), *path_baseline),
        "optimizer: init": (trace_lazily(optimizer.init, params), *init_baseline),
        "optimizer: update": (trace_update(optimizer), *update_baseline),
        "scheduled: update": (trace_update(scheduled), *update_baseline),
        "carry_state": (lambda: ft.carry_state(state, state), *state_baseline),
        "current_rates": (lambda: ft.current_rates(state), *state_baseline),
        "value_and_grad": (trace_lazily(loss_and_grad, params), *gradient_baseline),
        "freeze_stats": (lambda: ft.freeze_stats(model, labels, learning_rates), "model.train", model.train),
    }


def measure_milliseconds(call):
    first = timeit.timeit(call, number=1)
    return 1e3 * min([first, *timeit.repeat(call, number=1, repeat=5 if first < 0.5 else 1)])


def main():
    small_calls = make_calls(3, 4)
    large_calls = make_calls(100, 100)
    print("| Function | Baseline | 12 leaves, ms | 10,000 leaves, ms |\n|---|---|---|---|")
    for name, (_, baseline_name, _) in small_calls.items():
        cells = [
            f"{measure_milliseconds(call):.4g} / {measure_milliseconds(baseline_call):.4g}"
            for call, _, baseline_call in (small_calls[name], large_calls[name])
        ]
        print(f"| `{name}` | `{baseline_name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
