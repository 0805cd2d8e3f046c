"""Train a custom module on arrays: `python custom_module.py flaxtune|optax EXAMPLE_COUNT OUTPUT_DIRECTORY`.

Both variants train a small network for four epochs, validate after each, and then predict every example.
The Optax variant is a bare loop, without checkpoints, duplicate detection, confidence intervals or a report.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

FEATURE_COUNT = 40
OUTPUT_COUNT = 3
BATCH_SIZE = 64
EPOCH_COUNT = 4
LEARNING_RATE = 1e-3


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Linear(FEATURE_COUNT, 256, rngs=rngs)
        self.head = nnx.Linear(256, OUTPUT_COUNT, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.body(x)))


def train_with_flaxtune(x, y, output_directory):
    import flaxtune as ft  # The import counts towards this variant only.

    schedule = ft.Schedule([ft.Phase({"body": LEARNING_RATE, "head": LEARNING_RATE}, epochs=EPOCH_COUNT)])
    settings = {"task": "regression", "schedule": schedule, "batch_size": BATCH_SIZE, "quiet": True}
    return ft.fine_tune((x, y), Mlp(nnx.Rngs(0)), output_directory, **settings).outputs(x)


def train_with_optax(x, y, _):
    graphdef, params = nnx.split(Mlp(nnx.Rngs(0)))
    optimizer = optax.adamw(LEARNING_RATE)
    state = optimizer.init(params)
    apply = jax.jit(lambda params, x: nnx.merge(graphdef, params)(x))

    @jax.jit
    def train_step(params, state, x, y):
        grads = jax.grad(lambda params: optax.squared_error(apply(params, x), y).mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    train_count = len(x) * 8 // 10
    val_slice = slice(-len(x) // 10, None)
    for epoch in range(EPOCH_COUNT):
        order = np.random.default_rng(epoch).permutation(train_count)
        for indices in order[: train_count // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE):
            params, state = train_step(params, state, x[indices], y[indices])
        print(np.square(np.asarray(apply(params, x[val_slice])) - y[val_slice]).mean())
    return np.asarray(apply(params, x))


def main(variant, example_count, output_directory):
    inputs = np.random.default_rng(0).standard_normal((int(example_count), FEATURE_COUNT), np.float32)
    train = {"flaxtune": train_with_flaxtune, "optax": train_with_optax}[variant]
    train(inputs, np.tanh(inputs[:, :OUTPUT_COUNT]), output_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
