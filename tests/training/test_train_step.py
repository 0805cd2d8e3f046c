"""The gradient step: what it freezes, its dropout, and how often it compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flaxtune.execution.compiled import CompiledFunction
from flaxtune.execution.staged_model import split_module
from tests.helpers.toy_runs import (
    PHASES,
    StagedToyModel,
    ToyModel,
    assert_close,
    load_last_weights,
    make_toy_data,
    record_step_weights,
    to_leaf_bytes,
    train_toy_model,
)

pytestmark = pytest.mark.slow

TOP_GROUPS_PHASE = {"rates": {"middle": 0.01, "head": 0.01}, "epochs": 3}


class DropoutModel(nnx.Module):
    """A model with dropout inside its backbone, and as a separate submodule before its head."""

    def __init__(self, inner_rate, outer_rate):
        rngs = nnx.Rngs(0)
        self.body = nnx.Sequential(
            lambda x: x.mean((1, 2)), nnx.Linear(3, 8, rngs=rngs), nnx.Dropout(inner_rate, rngs=nnx.Rngs(1))
        )
        self.dropout = nnx.Dropout(outer_rate, rngs=nnx.Rngs(2))
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.body(x)))


class StagedDropoutModel(DropoutModel):
    stages = ("body", "dropout", "head")


def find_changed_stages(before, after):
    return {name for name in after if to_leaf_bytes(after[name]) != to_leaf_bytes(before[name])}


@pytest.mark.parametrize("model_type", [StagedToyModel, ToyModel])
@pytest.mark.parametrize(
    ("batch_norm", "stages_with_new_stats"),
    [("auto", {"middle"}), ("fixed", set()), ("adapt", {"first", "middle"})],
)
def test_frozen_values_stay_bit_identical(tmp_path, model_type, batch_norm, stages_with_new_stats):
    model = model_type()
    kernel = model.first.linear.kernel
    kernel[...] = kernel[...].at[0, :2].set(jnp.array([-0.0, 1e-42]))  # adding zero would change both
    before = jax.tree.map(np.array, split_module(model)[1])
    with record_step_weights() as step_weights:
        train_toy_model(tmp_path, model, schedule=[TOP_GROUPS_PHASE], batch_norm=batch_norm, weight_decay=0.5)
    after = step_weights[-1]
    assert to_leaf_bytes(load_last_weights(tmp_path)) == to_leaf_bytes(after)
    assert find_changed_stages(before.params, after.params) == {"middle", "head"}
    assert find_changed_stages(before.stats, after.stats) == stages_with_new_stats
    assert to_leaf_bytes(split_module(model)[1]) == to_leaf_bytes(before)


def test_a_frozen_stage_between_trainable_stages_keeps_its_statistics(tmp_path):
    with record_step_weights() as step_weights:
        train_toy_model(tmp_path, schedule="surgical", **{"schedule.train": ["first", "head"]})
    _, before, _ = split_module(StagedToyModel())
    after = step_weights[-1]
    assert "middle" not in find_changed_stages(before.params, after.params)
    assert find_changed_stages(before.stats, after.stats) == {"first"}


def test_a_frozen_submodule_runs_in_evaluation_mode_with_or_without_stages(tmp_path):
    def compute_train_loss(model_type, inner_rate, outer_rate):
        output_directory = tmp_path / f"{model_type.__name__}-{inner_rate}-{outer_rate}"
        schedule = [{"rates": {"head": 0.01}, "epochs": 1}]
        run = train_toy_model(output_directory, model_type(inner_rate, outer_rate), schedule=schedule)
        return run.history[0]["train_loss"]

    loss_without_dropout = pytest.approx(compute_train_loss(DropoutModel, 0.0, 0.0), rel=1e-5)
    assert compute_train_loss(DropoutModel, 0.5, 0.0) == loss_without_dropout
    assert compute_train_loss(StagedDropoutModel, 0.5, 0.0) == loss_without_dropout
    loss_with_outer_dropout = compute_train_loss(DropoutModel, 0.5, 0.5)
    assert compute_train_loss(StagedDropoutModel, 0.5, 0.5) == pytest.approx(
        loss_with_outer_dropout, rel=1e-5
    )
    assert loss_with_outer_dropout != loss_without_dropout


def test_dropout_is_on_in_training_and_off_in_evaluation(tmp_path):
    baseline_run = train_toy_model(
        tmp_path / "baseline", StagedToyModel(dropout=0.0), schedule=[TOP_GROUPS_PHASE]
    )
    run = train_toy_model(tmp_path / "dropout", StagedToyModel(dropout=0.5), schedule=[TOP_GROUPS_PHASE])
    assert run.history[0]["train_loss"] != baseline_run.history[0]["train_loss"]
    assert run.evaluate(make_toy_data())["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-5)


def test_the_seed_determines_the_dropout_masks(tmp_path):
    # With one batch and a learning rate of 0, only the masks can change the loss.
    images, labels = make_toy_data()["train"]
    data = {"train": (images[:2], labels[:2]), "val": (images[3:5], labels[3:5])}
    settings = {"schedule": [{"rates": {"middle": 0, "head": 0}, "epochs": 1}], "batch_size": 2}

    def compute_train_loss(seed, dropout):
        run = train_toy_model(
            tmp_path / f"{seed}-{dropout}", StagedToyModel(2, dropout), data, seed=seed, **settings
        )
        return run.history[0]["train_loss"]

    assert compute_train_loss(0, 0.0) == pytest.approx(compute_train_loss(1, 0.0))
    # The two possible orders of the examples would give at most two values.
    assert len({round(compute_train_loss(seed, 0.5), 5) for seed in range(3)}) == 3


def test_the_step_compiles_once_for_each_set_of_trainable_groups(tmp_path, monkeypatch):
    function_names = []
    original_init = CompiledFunction.__init__

    def record_function_name(self, function, *args, **options):
        function_names.append(getattr(function, "__name__", ""))
        original_init(self, function, *args, **options)

    monkeypatch.setattr(CompiledFunction, "__init__", record_function_name)
    lower_rate_phase = {"rates": {"middle": 0.001, "head": 0.002}, "steps": 8}
    run = train_toy_model(tmp_path, schedule=[TOP_GROUPS_PHASE, PHASES[2], lower_rate_phase])
    assert function_names.count("_take_step") == 2
    assert [record["step"] for record in run.history] == [6, 12, 18, 24, 30, 36, 38]


def test_gradient_accumulation_equals_one_large_batch(tmp_path):
    settings = {"batch_size": 16, "batch_norm": "fixed", "optimizer": "sgd"}
    train_toy_model(tmp_path / "1", accumulate=1, **settings)
    train_toy_model(tmp_path / "4", accumulate=4, **settings)
    assert_close(load_last_weights(tmp_path / "1"), load_last_weights(tmp_path / "4"))


def test_a_relative_learning_rate_scales_with_each_tensor(tmp_path):
    phase = {"rates": {"middle": 0.01}, "steps": 1, "relative": True}
    run = train_toy_model(tmp_path, schedule=[phase], weight_decay=0)
    before = StagedToyModel().middle.linear.kernel[...]
    after = load_last_weights(tmp_path).params["middle"]["linear"]["kernel"]
    assert np.median(np.abs(after - before)) == pytest.approx(0.01 * np.sqrt(np.mean(before**2)), rel=1e-3)
    changes = {group["name"]: group["moved"] for group in run.summary["groups"]}
    assert changes["first"] == changes["head"] == 0 < changes["middle"]
