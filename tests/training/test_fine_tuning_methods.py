"""Stacked layers, half precision, LoRA, L2-SP and weight averaging in the trainer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.execution.staged_model import split_module
from tests.helpers.tiny_models import write_tiny_vit
from tests.helpers.toy_runs import (
    StagedToyModel,
    assert_close,
    drop_timings,
    load_last_weights,
    make_image_arrays,
    make_toy_data,
    to_leaf_bytes,
    train_toy_model,
)

FLOAT32_SETTINGS = {"precision": "f32", "quiet": True}
L2_SP_SETTINGS = {
    "schedule": [{"rates": {"middle": 0.5, "head": 0.5}, "epochs": 4}],
    "optimizer": optax.sgd,
    "batch_size": 43,
    "batch_norm": "fixed",
    "label_smoothing": 0,
    "l2_sp": 0.3,
    "weight_average": 0.6,
}


class ScannedModel(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Linear(48, 8, rngs=rngs, param_dtype=dtype)
        create_blocks = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key), param_dtype=dtype))
        self.blocks = create_blocks(jax.random.split(jax.random.key(1), 3))
        self.head = nnx.Linear(8, 3, rngs=rngs, param_dtype=dtype)

    def __call__(self, x):
        apply_blocks = nnx.scan(
            lambda x, block: x + nnx.tanh(block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.head(apply_blocks(self.embed(x.reshape(len(x), -1)), self.blocks))


class UnrolledModel(nnx.Module):
    """`ScannedModel` with a separate submodule for each block."""

    def __init__(self):
        scanned = ScannedModel()
        graphdef, stacked_state = nnx.split(scanned.blocks)
        self.embed = scanned.embed
        self.head = scanned.head
        self.blocks = nnx.List(
            [nnx.merge(graphdef, jax.tree.map(lambda leaf, i=i: leaf[i], stacked_state)) for i in range(3)]
        )

    def __call__(self, x):
        x = self.embed(x.reshape(len(x), -1))
        for block in self.blocks:
            x = x + nnx.tanh(block(x))
        return self.head(x)


def train_with_interruptions(directory, interruption_count, **settings):
    def interrupt_run(_):
        raise KeyboardInterrupt

    for _ in range(interruption_count):
        with pytest.raises(KeyboardInterrupt):
            train_toy_model(directory, on_epoch=interrupt_run, **settings)
    return train_toy_model(directory, **settings)


@pytest.mark.slow
def test_a_resumed_scanned_model_trains_like_the_unrolled_model(tmp_path):
    phases = [
        {"rates": {"blocks/2": 0.02, "head": 0.01}, "epochs": 1, "relative": True},
        {"rates": {"blocks/1": 0.001, "blocks/2": 0.003}, "epochs": 1},
    ]
    stacked_labels = ft.by_depth(["embed", ft.stacked("blocks"), "head"])
    run = train_with_interruptions(
        tmp_path / "a", 1, model=ScannedModel(), labels=stacked_labels, schedule=phases
    )
    unrolled_labels = ft.by_depth(["embed", "blocks/*", "head"])
    unrolled_run = train_toy_model(tmp_path / "b", UnrolledModel(), labels=unrolled_labels, schedule=phases)
    stacked_kernel = load_last_weights(run.folder, ScannedModel()).params["blocks"]["kernel"]
    unrolled_blocks = load_last_weights(unrolled_run.folder, UnrolledModel()).params["blocks"]
    assert_close(list(stacked_kernel), [block["kernel"] for block in unrolled_blocks.values()])
    assert to_leaf_bytes(stacked_kernel[0]) == to_leaf_bytes(ScannedModel().blocks.kernel[0])
    assert run.history[0]["applied_rates"] == pytest.approx(
        unrolled_run.history[0]["applied_rates"], rel=1e-4
    )
    assert [group["parameters"] for group in run.summary["groups"]] == [392, 72, 72, 72, 27]


@pytest.mark.slow
def test_bfloat16_weights_train_like_float32_at_a_small_learning_rate(tmp_path):
    settings = {
        "schedule": [{"rates": {"embed": 1e-4, "blocks": 1e-4, "head": 1e-4}, "epochs": 5}],
        "accumulate": 2,
    }
    run = train_with_interruptions(tmp_path / "bfloat16", 1, model=ScannedModel(jnp.bfloat16), **settings)
    float32_model = ScannedModel(jnp.bfloat16)
    nnx.update(float32_model, optax.tree.cast(nnx.state(float32_model), jnp.float32))
    float32_run = train_toy_model(tmp_path / "float32", float32_model, **settings)
    expected_changes = [group["moved"] for group in float32_run.summary["groups"]]
    assert [group["moved"] for group in run.summary["groups"]] == pytest.approx(expected_changes, rel=0.25)
    assert run.history[-1]["train_loss"] == pytest.approx(float32_run.history[-1]["train_loss"], rel=0.01)
    assert run.model.head.kernel.dtype == jnp.bfloat16


@pytest.fixture(scope="module")
def vit_directory(tmp_path_factory):
    return write_tiny_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, photos, vit_directory):
    settings = {"schedule": "lora", "epochs": 2, "lr": 0.01, "select": "loss"}
    return ft.fine_tune(
        photos, vit_directory, tmp_path_factory.mktemp("lora"), **settings, **FLOAT32_SETTINGS
    )


@pytest.mark.slow
def test_lora_fits_the_head_and_then_trains_only_the_adapters_and_the_head(lora_run):
    assert lora_run.history[0]["solved"]
    assert {group["name"] for group in lora_run.summary["groups"] if group["moved"]} == {"adapters", "head"}


@pytest.mark.slow
def test_the_config_of_a_lora_run_identifies_that_run(lora_run):
    assert ft.fine_tune(config=lora_run.folder / "config.yaml", quiet=True).summary == lora_run.summary


@pytest.mark.slow
def test_a_lora_run_exports_merged_weights(tmp_path, lora_run, vit_directory):
    loaded_run = ft.load(lora_run.folder)
    loaded_run.export(tmp_path / "export", "timm")
    model, config = ft.load_pretrained(tmp_path / "export")
    images, _ = make_image_arrays(5, size=32)
    inputs = ((images / 255 - config.mean) / config.std).astype(np.float32)
    assert_close(jax.nn.softmax(model(inputs)), loaded_run.probabilities(images))
    pretrained_model, _ = ft.load_pretrained(vit_directory)
    change = model.blocks[0].qkv.kernel[...] - pretrained_model.blocks[0].qkv.kernel[...]
    assert np.linalg.matrix_rank(change, 1e-5) == 8


@pytest.mark.slow
def test_a_warm_start_from_a_lora_run_begins_at_its_best_loss(tmp_path, photos, lora_run):
    parent = ft.load(lora_run.folder)
    run = ft.fine_tune(photos, parent, tmp_path, schedule="linear_probe", epochs=1, **FLOAT32_SETTINGS)
    best_loss = min(record["val_loss"] for record in lora_run.history)
    assert run.history[0]["val_loss"] == pytest.approx(best_loss, rel=1e-3)


@pytest.mark.slow
def test_lora_on_a_custom_module_takes_a_learning_rate_for_each_factor(tmp_path):
    labels = ft.by_path({"a": "**/lora_a", "b": "**/lora_b", "head": "head"}, default="base")
    phases = [{"rates": {"a": 0.01, "b": 0.04}, "epochs": 1}]
    run = train_toy_model(tmp_path, labels=labels, lora={"rank": 2, "layers": ["middle"]}, schedule=phases)
    changed_groups = {group["name"]: group["parameters"] for group in run.summary["groups"] if group["moved"]}
    assert changed_groups == {"a": 24, "b": 16}
    images, _ = make_image_arrays(4)
    loaded_run = ft.load(tmp_path, StagedToyModel())
    expected = jax.nn.softmax(loaded_run.calibration.apply(loaded_run.model(images / 255)))
    assert_close(loaded_run.probabilities(images), expected)


def test_lora_is_rejected_for_a_resnet(tmp_path, photos, small_resnet):
    with pytest.raises(ft.InputError, match="none but its head"):
        ft.fine_tune(photos, small_resnet, tmp_path, schedule="lora", quiet=True)


@pytest.fixture(scope="module")
def l2_sp_run(tmp_path_factory):
    return train_toy_model(tmp_path_factory.mktemp("l2_sp"), **L2_SP_SETTINGS)


@pytest.mark.slow
def test_l2_sp_and_weight_averaging_resume_exactly(tmp_path, l2_sp_run):
    resumed_run = train_with_interruptions(tmp_path, 2, **L2_SP_SETTINGS)
    assert drop_timings(resumed_run.history) == drop_timings(l2_sp_run.history)
    assert to_leaf_bytes(load_last_weights(tmp_path)) == to_leaf_bytes(load_last_weights(l2_sp_run.folder))


@pytest.mark.slow
def test_l2_sp_and_weight_averaging_equal_a_reference_loop(l2_sp_run):
    images, labels = make_toy_data()["train"]
    model = StagedToyModel()
    model.eval()
    graphdef, (initial_params, stats), rng_state = split_module(model)

    @jax.jit
    @jax.grad
    def compute_gradients(params):
        logits = nnx.merge(graphdef, initial_params | params, stats, rng_state, copy=True)(images / 255)
        squared_distance = optax.tree.norm(
            optax.tree.sub(params["middle"], initial_params["middle"]), squared=True
        )
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() + 0.15 * squared_distance
        )

    params = {name: initial_params[name] for name in ("middle", "head")}
    ema = optax.ema(0.6)
    ema_state = ema.init(params)
    for _ in range(4):
        params = optax.tree.add_scale(params, -0.5, compute_gradients(params))
        averaged_params, ema_state = ema.update(params, ema_state)
    assert_close(load_last_weights(l2_sp_run.folder).params, initial_params | averaged_params)
