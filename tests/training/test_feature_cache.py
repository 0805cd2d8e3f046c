"""The feature cache saves computation and never changes a result."""

import pytest

from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.training.feature_cache import FeatureCache
from tests.helpers.toy_runs import (
    PHASES,
    StagedToyModel,
    assert_close,
    drop_timings,
    load_last_weights,
    make_image_arrays,
    make_toy_data,
    to_leaf_bytes,
    train_toy_model,
)

TOP_GROUPS_PHASE = {"rates": {"middle": 0.01, "head": 0.01}, "epochs": 3}
# The first stage is frozen, trained and frozen again, so the entries of the first phase become stale.
SETTINGS = {"schedule": [TOP_GROUPS_PHASE, PHASES[2], TOP_GROUPS_PHASE], "augment": {"flip": True}}


@pytest.fixture(scope="module")
def cached_run(tmp_path_factory):
    return train_toy_model(tmp_path_factory.mktemp("cached"), **SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cache_settings",
    [{"cache": False}, {"budget": {"memory_gb": 0}}, {"budget": {"memory_gb": 4e-6, "disk_gb": 1e-6}}],
    ids=["disabled", "on disk", "partly recomputed"],
)
def test_cache_settings_change_no_result(tmp_path, cached_run, cache_settings):
    run = train_toy_model(tmp_path, **SETTINGS, **cache_settings)
    assert drop_timings(run.history) == drop_timings(cached_run.history)
    assert to_leaf_bytes(load_last_weights(tmp_path)) == to_leaf_bytes(load_last_weights(cached_run.folder))


@pytest.mark.slow
def test_frozen_stages_run_once_for_each_image_and_view(tmp_path, monkeypatch):
    row_counts = []
    run_stage = StageRunner.run_stage

    def count_first_stage_rows(self, depth, weights, previous, length):
        if depth == 1:
            row_counts.append(len(previous.values))
        return run_stage(self, depth, weights, previous, length)

    monkeypatch.setattr(StageRunner, "run_stage", count_first_stage_rows)
    train_toy_model(tmp_path, schedule=[PHASES[0], TOP_GROUPS_PHASE | {"epochs": 6}], augment={"flip": True})
    assert 2 * 43 + 13 + 11 <= sum(row_counts) <= 43 + 48 + 13 + 11


def test_runs_share_features_only_if_their_weights_are_equal(build_toy_run):
    cache = ProcessCache(keep_features_across_runs=True)
    row_caches = []
    for seed in (0, 0, 1):
        built = build_toy_run(StagedToyModel(seed=seed), cache=cache)
        weights = built.runner.model.initial_weights
        val_indices = built.data.get_indices("val")
        features = FeatureCache(built.data, built.runner, built.plan.settings, weights, frozen_depth=2)
        actual = features.get_features(2, weights, val_indices, "val", None, {2}).values
        row_caches.extend(cache.features.values())
        model = StagedToyModel(seed=seed)
        model.eval()
        assert_close(actual, model.middle(model.first(built.data.dataset.get_batch(val_indices) / 255)))
    assert row_caches[0] is row_caches[1] is not row_caches[2]


@pytest.mark.slow
@pytest.mark.parametrize(("train_count", "expected_batch_size"), [(43, 32), (300, 64), (1000, 256)])
@pytest.mark.parametrize("test_count", [11, 900])
def test_stage_batch_sizes_depend_only_on_the_training_split(
    build_toy_run, train_count, test_count, expected_batch_size
):
    data = make_toy_data() | {
        "train": make_image_arrays(train_count),
        "test": make_image_arrays(test_count, seed=2),
    }
    stages = build_toy_run(data=data).runner.list_stages()
    assert {stage.batch_size for stage in stages} == {expected_batch_size}
