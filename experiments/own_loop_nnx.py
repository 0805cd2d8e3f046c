"""A custom NNX training loop: a network with BatchNorm, one `ft.optimizer` per phase, and Orbax checkpoints.

The weights are random and the task is synthetic. The optimizer's state differs between phases, so a resume
first finds the phase that wrote the checkpoint. To stop and resume:

    python experiments/own_loop_nnx.py runs/nnx --stop 30
    python experiments/own_loop_nnx.py runs/nnx
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import flaxtune as ft

State = dict[str, Any]

LABELS = ft.by_depth(["stem", "body", "head"])
SCHEDULE = ft.Schedule(
    [
        ft.Phase({"head": 1e-2}, epochs=1),
        ft.Phase({"body": 5e-3, "head": 1e-2}, epochs=3, curve=ft.curves.WarmupLinear()),
    ]
)


class Layer(nnx.Module):
    def __init__(self, in_features: int, out_features: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(in_features, out_features, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(out_features, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.linear(x)))


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = Layer(4, 32, rngs)
        self.body = Layer(32, 32, rngs)
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.body(self.stem(x)))


def make_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(step).normal(size=(64, 4)).astype(np.float32)
    return x, (x[:, 0] * x[:, 1] > 0).astype(np.int32)


def make_train_step(model: Network, phase: ft.Phase, tx: optax.GradientTransformation) -> Callable[..., Any]:
    ft.freeze_stats(model, LABELS, phase.rates)
    graph = nnx.graphdef(model)

    def loss_fn(params: nnx.State, stats: nnx.State, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Any]:
        network = nnx.merge(graph, params, stats, copy=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(network(x), y).mean()
        return loss, nnx.state(network, nnx.BatchStat)

    grad_fn = ft.value_and_grad(loss_fn, LABELS, phase.rates, has_aux=True)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: State, x: jax.Array, y: jax.Array) -> tuple[State, jax.Array]:
        (loss, stats), grads = grad_fn(state["params"], state["stats"], x, y)
        updates, optimizer_state = tx.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "stats": stats, "optimizer": optimizer_state}, loss

    return train_step


def train_model(directory: Path, stop: int | None = None, steps_per_epoch: int = 40) -> State:
    model = Network(nnx.Rngs(0))
    _, params, stats = nnx.split(model, nnx.Param, nnx.BatchStat)
    # nnx.split shares the model's arrays, which donation would delete.
    state = jax.tree.map(lambda array: array.copy(), {"params": params, "stats": stats, "optimizer": None})
    optimizers = [
        ft.optimizer(optax.adamw, LABELS, phase.rate_schedules(steps_per_epoch)) for phase in SCHEDULE.phases
    ]
    step_count = SCHEDULE.length(steps_per_epoch)
    stop = min(stop or step_count, step_count)

    with ocp.CheckpointManager(
        directory.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=1)
    ) as manager:
        step = manager.latest_step() or 0
        if step:
            state["optimizer"] = optimizers[SCHEDULE.phase_at(step - 1, steps_per_epoch)].init(
                state["params"]
            )
            state = manager.restore(step, args=ocp.args.StandardRestore(state))

        for phase, tx, start in zip(
            SCHEDULE.phases, optimizers, SCHEDULE.starts(steps_per_epoch), strict=True
        ):
            if step == start < stop:
                state["optimizer"] = ft.carry_state(state["optimizer"], tx.init(state["params"]))
            train_step = make_train_step(model, phase, tx)
            while step < min(start + phase.length(steps_per_epoch), stop):
                state, loss = train_step(state, *make_batch(step))
                step += 1
                if step % steps_per_epoch == 0 or step == stop:
                    manager.save(step, args=ocp.args.StandardSave(state), force=True)
                    print(f"step {step}: loss {loss:.3f}, training {', '.join(phase.rates)}")
    return state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--stop", type=int, help="stop after this step")
    args = parser.parse_args()
    train_model(args.directory, args.stop)
