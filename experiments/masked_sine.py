"""Train a subset of a network without changing its loss's signature.

A 1-10-1 ReLU network fits sin(3.14 x) in three variants: with all parameters trainable, with its first
kernel masked, and with all parameters trainable until the loss is low and only its head after that.

    python experiments/masked_sine.py --plot sine.png
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import flaxtune as ft

Params = dict[str, dict[str, Any]]

X = np.linspace(-1, 1, 100, dtype=np.float32)[:, None]
Y = np.sin(3.14 * X)
LEARNING_RATE = 0.05


def init_params() -> Params:
    rng = np.random.default_rng(0)
    return {
        "hidden": {"w": jnp.array(rng.normal(size=(1, 10))), "b": jnp.array(rng.uniform(-1, 1, 10))},
        "head": {"w": jnp.array(rng.normal(size=(10, 1)) / 10**0.5), "b": jnp.zeros(1)},
    }


def predict(params: Params, x: np.ndarray) -> jax.Array:
    params = ft.tree_unmask(params)
    hidden = jax.nn.relu(x @ params["hidden"]["w"] + params["hidden"]["b"])
    return hidden @ params["head"]["w"] + params["head"]["b"]


def compute_loss(params: Params, x: np.ndarray, y: np.ndarray) -> jax.Array:
    return jnp.mean((predict(params, x) - y) ** 2)


@jax.jit
def train_step(params: Params) -> tuple[Params, jax.Array]:
    loss, grads = jax.value_and_grad(compute_loss)(params, X, Y)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads), loss


def train_params(
    params: Params, steps: int, until: Callable[[float], bool] = lambda _: False
) -> tuple[Params, list[float]]:
    losses: list[float] = []
    while len(losses) < steps and not (losses and until(losses[-1])):
        params, loss = train_step(params)
        losses.append(float(loss))
    return ft.tree_unmask(params), losses


def train_variants(steps: int) -> dict[str, tuple[Params, list[float]]]:
    masked = init_params()
    masked["hidden"]["w"] = ft.tree_mask(masked["hidden"]["w"], cond=lambda _: True)

    pretrained, pretraining_losses = train_params(init_params(), steps, until=lambda loss: loss < 0.1)
    pretrained["hidden"] = ft.tree_mask(pretrained["hidden"], cond=lambda _: True)
    fine_tuned, fine_tuning_losses = train_params(pretrained, steps - len(pretraining_losses))
    return {
        "all trainable": train_params(init_params(), steps),
        "first kernel masked": train_params(masked, steps),
        "head only below 0.1": (fine_tuned, pretraining_losses + fine_tuning_losses),
    }


def plot_results(results: dict[str, tuple[Params, list[float]]], path: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    fit_axes, loss_axes = figure.subplots(1, 2)
    fit_axes.plot(X, Y, "k:", label="sin(3.14 x)")
    for name, (params, losses) in results.items():
        fit_axes.plot(X, predict(params, X), label=name)
        loss_axes.semilogy(losses)
    fit_axes.set(xlabel="x", ylabel="y")
    loss_axes.set(xlabel="step", ylabel="mean squared error")
    fit_axes.legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--plot", default="sine.png")
    args = parser.parse_args(argv)

    tree = {"a": 1, "b": ft.tree_mask(1.0, cond=lambda _: True)}
    print("leaves:", jax.tree.leaves(tree))
    print("plus 100:", jax.tree.map(lambda x: x + 100, tree))
    print("unmasked leaves:", jax.tree.leaves(ft.tree_unmask(tree)))

    results = train_variants(args.steps)
    for name, (_, losses) in results.items():
        print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}")
    plot_results(results, args.plot)


if __name__ == "__main__":
    main()
