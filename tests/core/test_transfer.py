"""`transfer_learn`, with a NumPy implementation as the reference."""

import jax.numpy as jnp
import numpy as np
import pytest

import flaxtune as ft

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=shape) for shape in [(3, 5), (5, 4), (4, 2)]]
X = RNG.normal(size=(20, 3))
Y = RNG.normal(size=(20, 2))


def train_reference(weights, x, y, n_frozen, epochs, lr):
    weights = list(weights)
    losses = []
    for epoch in range(epochs + 1):
        layer_inputs = [x]
        for weight in weights[:-1]:
            layer_inputs.append(np.tanh(layer_inputs[-1] @ weight))
        error = layer_inputs[-1] @ weights[-1] - y.reshape(len(y), -1)
        losses.append(np.mean(error**2))
        if epoch == epochs:
            break
        output_grad = 2 * error / error.size
        for index in reversed(range(n_frozen, len(weights))):
            input_grad = output_grad @ weights[index].T * (1 - layer_inputs[index] ** 2)
            weights[index] = weights[index] - lr * layer_inputs[index].T @ output_grad
            output_grad = input_grad
    return weights, losses


def test_scalar_weights_reproduce_the_known_result():
    values = [1, 2, 3, 4, 5, 6, 7, 8]
    result = ft.transfer_learn(values, values, values)
    np.testing.assert_allclose(result.loss_curve[[0, 1, -1]], [17.499907, 15.172432, 5.25], atol=1e-4)
    np.testing.assert_allclose(np.ravel(result.weights[-2:]), [6.999926, 4.500007], atol=1e-4)
    assert (result.trainable_params, result.total_params, result.n, len(result.loss_curve)) == (7, 8, 8, 200)
    assert result.frozen == [True] + [False] * 7
    assert "gradient descent" in result.method


@pytest.mark.parametrize(
    ("weights", "y", "n_frozen"),
    [(WEIGHTS, Y, 0), (WEIGHTS, Y, 2), ([*WEIGHTS[:2], WEIGHTS[2][:, :1]], Y[:, 0], 1)],
)
def test_matrix_weights_match_the_reference(weights, y, n_frozen):
    result = ft.transfer_learn(weights, X, y, n_frozen=n_frozen, epochs=30, lr=0.1)
    expected_weights, expected_losses = train_reference(weights, X, y, n_frozen, 30, 0.1)
    np.testing.assert_allclose([*result.loss_curve, result.final_loss], expected_losses, rtol=1e-10)
    assert (result.initial_loss, result.estimate) == (result.loss_curve[0], result.final_loss)
    for index, (actual, expected) in enumerate(zip(result.weights, expected_weights, strict=True)):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if index < n_frozen else 1e-10)
    assert result.trainable_params == sum(weight.size for weight in weights[n_frozen:])
    assert jnp.ones(1).dtype == np.float32  # x64 mode must not stay enabled


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"weights": WEIGHTS[::2]}, r"weights\[0\] has 5 columns, but weights\[1\] has 4 rows"),
        ({"X": X[:, :2]}, "X has 2 columns"),
        ({"y": Y[:, 0]}, "but y has 1"),
        ({"y": Y[1:]}, "20 rows, but y has 19"),
        ({"X": X * np.nan}, "X must be finite"),
        ({"weights": [*WEIGHTS[:2], WEIGHTS[2] * np.inf]}, r"weights\[2\] must be finite"),
        ({"X": [[1, 2], [3]]}, "rectangular"),
        ({"X": X[:0], "y": Y[:0]}, "non-empty"),
        ({"weights": 3.0}, "list of matrices"),
        ({"n_frozen": 3}, "leaves none"),
        ({"n_frozen": -1}, "n_frozen"),
        ({"epochs": 0}, "epochs"),
        ({"lr": np.nan}, "lr"),
        ({"lr": 1e6}, "Lower lr"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        ft.transfer_learn(**{"weights": WEIGHTS, "X": X, "y": Y} | overrides)
