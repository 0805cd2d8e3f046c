"""The config files in experiments/."""

import pytest

import flaxtune as ft
from flaxtune.comparison.grid import list_grid_entries
from flaxtune.config.schema import parse_config
from tests.helpers.tiny_models import write_tiny_resnet
from tests.helpers.toy_runs import ROOT

GROUPS = ("stem", "layer1", "layer2", "layer3", "layer4", "head")


@pytest.mark.parametrize("path", sorted((ROOT / "experiments").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_config_is_valid(path):
    groups = "adapters", *GROUPS
    assert all(entry.config.build_schedule(groups).phases for entry in list_grid_entries(parse_config(path)))


@pytest.mark.slow
@pytest.mark.network
def test_the_quickstart_learns_from_pretrained_weights(tmp_path, xla_optimizations):
    overrides = {"data": "parts:7", "image_size": 64, "epochs": 3, "out": tmp_path, "quiet": True}
    run = ft.fine_tune(config=ROOT / "experiments/quickstart.yaml", **overrides)
    assert "synthetic" in run.summary["data"]
    assert run.summary["test"]["accuracy"] > 5 / 50


@pytest.mark.slow
def test_the_classic_schedules_apply_their_learning_rates(tmp_path):
    model = write_tiny_resnet(tmp_path / "model", width=2)
    overrides = {"image_size": 32, "batch_size": 52, "precision": "f32", "quiet": True}
    config = ROOT / "experiments/classic_schedules.yaml"
    result = ft.compare("parts:3", model, tmp_path / "grid", config=config, **overrides)
    runs = {row["schedule"]: ft.load(result.folder / row["run"]) for row in result.rows}
    assert all(len(run.classes) == 50 for run in runs.values())
    assert list(runs["discriminative"].history[0]["rates"].values()) == [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3]
    expected = [{"head": 1e-3}] * 5 + [dict.fromkeys(GROUPS[3:], 1e-5)] * 10
    assert [record["rates"] for record in runs["gradual"].history] == expected
    assert [len(record["rates"]) for record in runs["combined"].history[::5]] == [1, 3, 6]
    assert 19 <= len(runs["gradual_on_down"].history) < 25
