"""Compare the update of stacked layers with hand-written Optax: step time, compilation time and memory.

python benchmarks/stacked.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from core import CompiledStep, measure_median_milliseconds

import flaxtune as ft

WIDTH = 128
LABELS = ft.by_depth([ft.stacked("blocks"), "head"])
BASELINE_NAME = "optax.adamw, one learning rate"
SCHEDULED_NAME = "ft.scheduled, a phase per layer"


def make_random_tree(depth, dtype):
    rng = np.random.default_rng(0)

    def sample_array(*shape):
        return jax.device_put(rng.standard_normal(shape, np.float32).astype(dtype))

    width_multiples = {"qkv": (1, 3), "proj": (1, 1), "up": (1, 4), "down": (4, 1)}
    blocks = {
        name: {
            "kernel": sample_array(depth, rows * WIDTH, columns * WIDTH),
            "bias": sample_array(depth, columns * WIDTH),
        }
        for name, (rows, columns) in width_multiples.items()
    }
    return {"blocks": blocks, "head": sample_array(WIDTH, 1000)}


def make_handwritten_optimizer(learning_rates):
    """Return AdamW with a learning rate per layer, written without flaxtune."""
    *layer_learning_rates, head_learning_rate = learning_rates.values()

    def scale_layers(leaf):
        return leaf * jnp.array(layer_learning_rates).reshape(-1, *[1] * (leaf.ndim - 1))

    def scale_updates(updates, _):
        blocks = jax.tree.map(scale_layers, updates["blocks"])
        return {"blocks": blocks, "head": head_learning_rate * updates["head"]}

    return optax.chain(optax.adamw(1.0), optax.stateless(scale_updates))


def compile_steps(depth):
    params = make_random_tree(depth, jnp.float32)
    bfloat16_params = make_random_tree(depth, jnp.bfloat16)
    groups = LABELS.groups(params)
    learning_rates = ft.discriminative_rates(groups, lr=1e-4, decay=0.95)
    top_learning_rates = dict(list(learning_rates.items())[-(depth // 4 + 1) :])
    schedule = ft.presets.gradual_unfreeze(groups, epochs=len(groups), lr=1e-4)
    make_optimizer = functools.partial(ft.optimizer, optax.adamw, LABELS)
    cases = {
        BASELINE_NAME: (optax.adamw(1e-4), params),
        "Hand-written Optax, a learning rate per layer": (make_handwritten_optimizer(learning_rates), params),
        "ft.optimizer, a learning rate per layer": (make_optimizer(learning_rates), params),
        SCHEDULED_NAME: (ft.scheduled(optax.adamw, LABELS, schedule, 1), params),
        "ft.optimizer, the top quarter": (make_optimizer(top_learning_rates), params),
        "ft.optimizer, bfloat16 weights": (make_optimizer(learning_rates), bfloat16_params),
    }
    return {name: CompiledStep(optimizer, tree, tree) for name, (optimizer, tree) in cases.items()}


def main():
    compile_steps(2)  # The first compilations include the compiler's startup.
    print("| Layers | Optimizer | Step, ms | Relative | Trace and compile, s | State MB | Temporary MB |")
    print("|---|---|---|---|---|---|---|")
    for depth in (12, 48):
        steps = compile_steps(depth)
        for _ in range(depth):  # Advance to the last phase, where every layer is trainable.
            steps[SCHEDULED_NAME]()
        times = measure_median_milliseconds(steps, round_count=60)
        for name, step in steps.items():
            cells = [
                f"{times[name]:.1f}",
                f"{times[name] / times[BASELINE_NAME]:.2f}",
                f"{step.trace_seconds + step.compile_seconds:.2f}",
                f"{step.state_megabytes:.1f}",
                f"{step.temporary_megabytes:.1f}",
            ]
            print(f"| {depth} | {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
