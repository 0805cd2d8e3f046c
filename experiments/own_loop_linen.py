"""A custom Linen training loop: layer-wise learning rate decay with `ft.scheduled`, and Orbax checkpoints.

The weights are random and the task is synthetic: predict the most frequent token of a sequence. The
optimizer state keeps one structure, so resuming needs no special handling. To stop and resume:

    python experiments/own_loop_linen.py runs/linen --stop 30
    python experiments/own_loop_linen.py runs/linen
"""

import argparse
import functools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState

import flaxtune as ft

VOCABULARY_SIZE = 4
SEQUENCE_LENGTH = 9
WIDTH = 16


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY_SIZE, WIDTH, name="embed")(tokens)
        for i in range(self.depth):
            x = Block(name=f"block{i}")(x)
        return nn.Dense(VOCABULARY_SIZE, name="head")(x.mean(axis=1))


def make_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.random.default_rng(step).integers(VOCABULARY_SIZE, size=(64, SEQUENCE_LENGTH))
    return tokens, np.eye(VOCABULARY_SIZE)[tokens].sum(axis=1).argmax(axis=1)


@jax.jit
def train_step(state: TrainState, tokens: np.ndarray, targets: np.ndarray) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: dict) -> jax.Array:
        logits = state.apply_fn({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def create_state(depth: int, steps_per_epoch: int) -> tuple[TrainState, int]:
    """Return the initial state and the total number of steps."""
    model = Transformer(depth)
    params = jax.jit(model.init)(jax.random.key(0), make_batch(0)[0])["params"]

    labels = ft.by_depth(["embed", "block*", "head"])
    learning_rates = ft.discriminative_rates(labels.groups(params), lr=1e-2, decay=0.75)
    schedule = ft.Schedule(
        [
            ft.Phase({"head": 1e-2}, epochs=1),
            ft.Phase(learning_rates, epochs=3, curve=ft.curves.WarmupCosine()),
        ]
    )
    adamw = functools.partial(optax.adamw, weight_decay=0.01, mask=ft.decay_mask)
    tx = ft.scheduled(adamw, labels, schedule, steps_per_epoch=steps_per_epoch, clip_norm=1.0)
    print(ft.describe(params, labels, schedule))
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx), schedule.length(steps_per_epoch)


def train_model(state: TrainState, directory: Path, stop: int, save_every: int = 20) -> TrainState:
    with ocp.CheckpointManager(
        directory.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=1)
    ) as manager:
        if manager.latest_step() is not None:
            state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))
        for step in range(int(state.step) + 1, stop + 1):
            state, loss = train_step(state, *make_batch(step))
            if step % save_every == 0 or step == stop:
                manager.save(step, args=ocp.args.StandardSave(state), force=True)
                learning_rate = ft.current_rates(state)["embed"]
                print(f"step {step}: loss {loss:.3f}, embedding learning rate {learning_rate:.1e}")
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--stop", type=int, help="stop after this step")
    args = parser.parse_args()
    initial_state, step_count = create_state(depth=3, steps_per_epoch=40)
    train_model(initial_state, args.directory, min(args.stop or step_count, step_count))
