"""Plain SGD (new = old - learning rate x gradient) with a learning rate per layer.

A two-layer network trains through flaxtune and optax.sgd, and again in NumPy, at learning rates that
are too small, suitable and too large.

    python experiments/plain_update.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import flaxtune as ft

Weights = dict[str, np.ndarray]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(64, 3))
Y = np.tanh(X @ RNG.normal(size=(3, 1)))
INITIAL_WEIGHTS = {"hidden": RNG.normal(size=(3, 8)) / 2, "output": RNG.normal(size=(8, 1)) / 2}
LEARNING_RATES = {
    "too small": {"hidden": 0.0001, "output": 0.0002},
    "suitable": {"hidden": 0.1, "output": 0.2},
    "too large": {"hidden": 0.4, "output": 0.8},
}


def train_with_numpy(learning_rates: dict[str, float], steps: int) -> list[Weights]:
    history = [INITIAL_WEIGHTS]
    for _ in range(steps):
        old = history[-1]
        hidden = np.tanh(X @ old["hidden"])
        d_output = 2 * (hidden @ old["output"] - Y) / Y.size
        d_hidden = d_output @ old["output"].T * (1 - hidden**2)
        grads = {"hidden": X.T @ d_hidden, "output": hidden.T @ d_output}
        history.append({layer: old[layer] - learning_rates[layer] * grads[layer] for layer in old})
    return history


def compute_loss(weights: Weights) -> jax.Array:
    return jnp.mean((jnp.tanh(X @ weights["hidden"]) @ weights["output"] - Y) ** 2)


@jax.enable_x64(True)  # NumPy computes in float64.
def train_with_flaxtune(learning_rates: dict[str, float], steps: int) -> list[Weights]:
    tx = ft.optimizer(optax.sgd, ft.by_depth(["hidden", "output"]), learning_rates)

    @jax.jit
    def train_step(weights: Weights, state: optax.OptState) -> tuple[Weights, optax.OptState]:
        updates, state = tx.update(jax.grad(compute_loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    history = [INITIAL_WEIGHTS]
    state = tx.init(INITIAL_WEIGHTS)
    for _ in range(steps):
        weights, state = train_step(history[-1], state)
        history.append(weights)
    return jax.device_get(history)


def main(steps: int = 10) -> None:
    print(f"{'':<10}{'first loss':>12}{'last loss':>12}{'relative error vs. NumPy':>24}")
    for name, learning_rates in LEARNING_RATES.items():
        actual = train_with_flaxtune(learning_rates, steps)
        expected = train_with_numpy(learning_rates, steps)
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
        print(f"{name:<10}{compute_loss(actual[0]):>12.4g}{compute_loss(actual[-1]):>12.4g}{error:>24.1e}")


if __name__ == "__main__":
    main()
