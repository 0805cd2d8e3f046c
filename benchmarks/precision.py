"""Compare bfloat16 training at a small learning rate, with and without float32 master weights.

python benchmarks/precision.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flaxtune as ft

LEARNING_RATE = 1e-4
STEP_COUNT = 1000
DEPTH = 4
WIDTH = 64
RNG = np.random.default_rng(0)
INITIAL_BLOCKS = (RNG.normal(size=(DEPTH, WIDTH, WIDTH)) / WIDTH**0.5).astype(jnp.bfloat16)
TEACHER_BLOCKS = INITIAL_BLOCKS + RNG.normal(size=INITIAL_BLOCKS.shape).astype(np.float32) / 30


def apply_blocks(blocks, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x.astype(blocks.dtype), blocks)[0]


def compute_loss(params, x):
    return jnp.mean((apply_blocks(params["blocks"], x) - apply_blocks(TEACHER_BLOCKS, x)) ** 2)


def train_and_print_row(name, optimizer, dtype):
    def train_step(carry, key):
        params, state = carry
        loss, grads = jax.value_and_grad(compute_loss)(params, jax.random.normal(key, (64, WIDTH)))
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), loss

    params = {"blocks": jnp.asarray(INITIAL_BLOCKS, dtype)}
    keys = jax.random.split(jax.random.key(0), STEP_COUNT)
    _, losses = jax.lax.scan(train_step, (params, optimizer.init(params)), keys)
    cells = [f"{losses[step]:.5f}" for step in (0, STEP_COUNT // 2 - 1, STEP_COUNT - 1)]
    print(f"| {name} | {' | '.join(cells)} |")


def main():
    labels = ft.by_depth([ft.stacked("blocks")])
    learning_rates = dict.fromkeys(labels.groups({"blocks": INITIAL_BLOCKS}), LEARNING_RATE)
    optimizer = ft.optimizer(optax.adamw, labels, learning_rates)
    print(f"| Weights and optimizer | Loss at step 1 | {STEP_COUNT // 2} | {STEP_COUNT:,} |")
    print("|---|---|---|---|")
    train_and_print_row("float32, optax.adamw", optax.adamw(LEARNING_RATE), jnp.float32)
    train_and_print_row("bfloat16, optax.adamw", optax.adamw(LEARNING_RATE), jnp.bfloat16)
    train_and_print_row("bfloat16, ft.optimizer", optimizer, jnp.bfloat16)


if __name__ == "__main__":
    main()
