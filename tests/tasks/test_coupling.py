"""A per-example function that needs a whole batch is rejected, and no other is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flaxtune as ft
from flaxtune.tasks.coupling import check_per_example_functions
from flaxtune.tasks.losses import WeightedMean

RNG = np.random.default_rng(0)
TARGETS = {
    "vector": RNG.normal(size=(20, 4)).astype(np.float32),
    "scalar": RNG.normal(size=20).astype(np.float32),
    "label": np.arange(20, dtype=np.int32) % 4,
    "mask": (RNG.random((20, 4)) < 0.6) & (np.arange(20) != 4)[:, None],
}
OUTPUT_SPEC = jax.ShapeDtypeStruct((4,), np.float32)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def compute_squared_errors(outputs, targets):
    return (outputs - targets["vector"]) ** 2


def compute_info_nce(outputs, targets):
    return cross_entropy(outputs @ targets["vector"].T, jnp.arange(len(outputs))).mean()


def compute_supervised_contrastive(outputs, targets):
    is_other = ~jnp.eye(len(outputs), dtype=bool)
    log_probabilities = jax.nn.log_softmax(jnp.where(is_other, outputs @ outputs.T, -1e9))
    is_positive = is_other & (targets["label"][:, None] == targets["label"])
    return -(log_probabilities * is_positive).sum() / jnp.maximum(is_positive.sum(), 1)


def compute_rolled_triplet(outputs, targets):
    return jax.nn.relu(1 + (outputs * (jnp.roll(targets["vector"], 1, 0) - targets["vector"])).sum(-1)).mean()


def compute_f1(outputs, targets):
    predicted = outputs.argmax(-1) < 2
    actual = targets["label"] < 2
    return 2 * (predicted & actual).sum() / (predicted.sum() + actual.sum() + 1e-9)


def compute_dice(outputs, targets):
    probabilities = jax.nn.sigmoid(outputs)
    return 1 - (2 * (probabilities * targets["mask"]).sum() + 1) / (
        probabilities.sum() + targets["mask"].sum() + 1
    )


def add_mse(function):
    return lambda outputs, targets: (
        compute_squared_errors(outputs, targets).mean() + 0.1 * function(outputs, targets)
    )


COUPLED_FUNCTIONS = {
    "info_nce": compute_info_nce,
    "info_nce_term": add_mse(compute_info_nce),
    "supervised_contrastive": compute_supervised_contrastive,
    "supervised_contrastive_term": add_mse(compute_supervised_contrastive),
    "triplet": compute_rolled_triplet,
    "triplet_term": add_mse(compute_rolled_triplet),
    "variance_term": add_mse(
        lambda outputs, targets: jax.nn.relu(2 - jnp.sqrt(outputs.var(0) + 1e-4)).mean()
    ),
    "covariance_term": add_mse(
        lambda outputs, targets: ((outputs.T @ outputs / len(outputs) - jnp.eye(4)) ** 2).mean()
    ),
    "correlation": lambda outputs, targets: jnp.corrcoef(outputs[:, 0], targets["scalar"])[0, 1],
    "recall_at_1": lambda outputs, targets: (
        (outputs @ targets["vector"].T).argmax(1) == jnp.arange(len(outputs))
    ).mean(),
    "hard_negatives": lambda outputs, targets: jax.lax.top_k(outputs @ targets["vector"].T, 3)[0].mean(),
    "scalar_rmse": lambda outputs, targets: jnp.sqrt(((outputs[:, 0] - targets["scalar"]) ** 2).mean()),
    "f1": compute_f1,
}
PER_EXAMPLE_FUNCTIONS = {
    "mean": lambda outputs, targets: compute_squared_errors(outputs, targets).mean(),
    "sum": lambda outputs, targets: compute_squared_errors(outputs, targets).sum(),
    "vector": lambda outputs, targets: cross_entropy(outputs, targets["label"]),
    "sum_and_mean": lambda outputs, targets: (
        compute_squared_errors(outputs, targets).sum() + cross_entropy(outputs, targets["label"]).mean()
    ),
    "masked_mean": lambda outputs, targets: compute_squared_errors(outputs, targets).mean(
        where=targets["mask"]
    ),
    "masked_ratio": lambda outputs, targets: (
        (compute_squared_errors(outputs, targets) * targets["mask"]).sum()
        / jnp.maximum(targets["mask"].sum(), 1)
    ),
    "weighted_mean": lambda outputs, targets: WeightedMean(
        compute_squared_errors(outputs, targets), targets["mask"]
    ),
    "normalized_weights": lambda outputs, targets: (
        cross_entropy(outputs, targets["label"]) @ ((targets["label"] + 1) / (targets["label"] + 1).sum())
    ),
    "indexed": lambda outputs, targets: (
        -jax.nn.log_softmax(outputs)[jnp.arange(len(outputs)), targets["label"]].mean()
    ),
    "probabilities": lambda outputs, targets: -(targets["mask"] * jnp.log(outputs)).mean(),
    "accuracy": lambda outputs, targets: (outputs.argmax(-1) == targets["label"]).mean(),
    "constant": lambda outputs, targets: (outputs.max(-1) > 100).sum(),
    "large_offset": lambda outputs, targets: ((outputs[:, 0] - targets["scalar"] - 1e6) ** 2).mean(),
    "diagonal": lambda outputs, targets: jnp.diag(outputs @ targets["vector"].T).mean(),
    "broadcast_column": lambda outputs, targets: ((outputs[:, :1] - targets["scalar"]) ** 2).mean(),
    "first_row": lambda outputs, targets: compute_squared_errors(outputs, targets)[0].sum(),
    "squeezed": lambda outputs, targets: outputs.squeeze(0) @ targets["vector"].squeeze(0),
    "norm": lambda outputs, targets: jnp.linalg.norm(outputs - targets["vector"]),
    "dice": compute_dice,
}


@pytest.mark.parametrize("name", COUPLED_FUNCTIONS)
def test_a_coupled_function_is_rejected_with_advice_to_use_per_batch(name):
    with pytest.raises(ft.InputError, match=r"`loss` couples.*PerBatch"):
        check_per_example_functions(ft.Task(loss=COUPLED_FUNCTIONS[name]), OUTPUT_SPEC, TARGETS)


def test_a_coupled_metric_is_rejected_by_name():
    task = ft.Task(
        loss=PER_EXAMPLE_FUNCTIONS["mean"],
        own_metrics=(ft.Metric("recall", COUPLED_FUNCTIONS["recall_at_1"]),),
    )
    with pytest.raises(ft.InputError, match=r"metric 'recall' couples.*PerBatch"):
        check_per_example_functions(task, OUTPUT_SPEC, TARGETS)


@pytest.mark.parametrize("name", PER_EXAMPLE_FUNCTIONS)
def test_a_per_example_function_is_accepted(name):
    assert (
        check_per_example_functions(ft.Task(loss=PER_EXAMPLE_FUNCTIONS[name]), OUTPUT_SPEC, TARGETS) is None
    )
