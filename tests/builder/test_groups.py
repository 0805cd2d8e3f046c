"""The trainer's groups for a custom module follow its execution order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.builder.groups import make_default_labels, order_user_groups
from flaxtune.execution.staged_model import StagedModel
from tests.helpers.custom_modules import WIDTH, Chain, LanguageModel, make_backbone, make_linear

INPUTS = np.random.default_rng(0).normal(size=(60, WIDTH)).astype(np.float32)
DATA = INPUTS, INPUTS[:, :3].argmax(axis=1)


def train_and_list_updated_groups(directory, model, **settings):
    run = ft.fine_tune(DATA, model, directory, quiet=True, **settings)
    return [group["name"] for group in run.summary["groups"] if group["moved"]]


def get_default_groups(model, schedule=None, inputs=INPUTS):
    return make_default_labels(model, inputs, schedule).groups(nnx.state(model, nnx.Param))


def order_groups(labels):
    model = nnx.clone(make_backbone())
    return order_user_groups(StagedModel(model, labels), make_default_labels(model, INPUTS))


@pytest.mark.slow
def test_a_linear_probe_of_a_merged_wrapper_trains_its_classifier(tmp_path):
    model = nnx.clone(Chain(net=make_backbone()))
    assert train_and_list_updated_groups(tmp_path, model, schedule="linear_probe", epochs=1) == ["net/fc"]
    outputs = ft.load(tmp_path, model=model).outputs(INPUTS)
    np.testing.assert_allclose(outputs, ft.load(tmp_path, model=Chain(net=make_backbone())).outputs(INPUTS))


@pytest.mark.slow
def test_lora_trains_the_adapters_and_the_classifier_of_a_merged_module(tmp_path):
    updated = train_and_list_updated_groups(tmp_path, nnx.clone(make_backbone()), schedule="lora", epochs=1)
    assert updated == ["adapters", "fc"]


@pytest.mark.parametrize(
    "schedule",
    [
        ft.Schedule([ft.Phase({"fc": 0.1}, epochs=1), ft.Phase({"blocks": 0.1}, epochs=1)]),
        [{"rates": {"blocks": 0.1}, "epochs": 1}],
        {"preset": "surgical", "train": "blocks"},
        {"preset": "full", "head": ["blocks", "fc"]},
    ],
)
def test_a_child_that_the_schedule_names_stays_one_group(schedule):
    assert get_default_groups(make_backbone(), schedule) == ("stem", "blocks", "fc")


@pytest.mark.slow
def test_a_schedule_may_name_a_stack_a_position_table_and_an_unused_child():
    schedule = [{"rates": dict.fromkeys(["blocks", "position", "pooler"], 0.1)}]
    groups = get_default_groups(LanguageModel(), schedule, np.zeros((2, 5), np.int32))
    assert groups == ("pooler", "token", "position", "blocks", "norm")


def test_a_stack_with_batch_statistics_is_one_group():
    class Scanned(nnx.Module):
        def __init__(self):
            self.norms = nnx.vmap(lambda _: nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)))(jnp.arange(3))
            self.fc = make_linear()

        def __call__(self, x):
            return self.fc(nnx.scan(lambda x, norm: norm(x), out_axes=nnx.Carry)(x, self.norms))

    assert get_default_groups(Scanned()) == ("norms", "fc")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (ft.by_path({"fc": "fc", "rest": "**"}), ("rest", "fc")),
        (ft.by_depth(["stem", "blocks"], default="rest"), ("stem", "blocks", "rest")),
        (ft.by_path({"body": "stem"}, default="head"), ("body", "head")),
        (ft.by_depth(["*"]), ("stem", "blocks", "fc")),
        (lambda params: {name: name for name in params}, ("stem", "blocks", "fc")),
        (ft.by_depth(["fc", "blocks", "stem"]), ("fc", "blocks", "stem")),
    ],
)
def test_groups_without_a_declared_order_follow_execution_order(labels, expected):
    groups = order_groups(labels)
    assert groups == expected
    assert list(ft.presets.linear_probe(groups).phases[0].rates) == [expected[-1]]


@pytest.mark.parametrize(
    "labels",
    [
        ft.by_depth(["blocks/*"], default="rest"),
        ft.by_path({"stem": "stem", "rest": "**"}),
        ft.by_path({"model": ["stem", "blocks", "fc"]}),
        lambda params: jax.tree.map(lambda leaf: "matrices" if leaf.ndim > 1 else "vectors", params),
    ],
)
def test_labels_without_a_head_are_rejected_only_by_presets_that_need_one(labels):
    groups = order_groups(labels)
    with pytest.raises(ft.InputError, match="needs the head"):
        ft.presets.linear_probe(groups)
    assert tuple(ft.presets.full(groups).phases[0].rates) == groups
