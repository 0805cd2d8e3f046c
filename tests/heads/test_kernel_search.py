"""The hyperparameter search of the kernel head, and the decisions that depend on it."""

import numpy as np
import pytest

from flaxtune.heads.kernel_ridge import FeatureNormalizer
from flaxtune.heads.kernel_search import KernelSearchResult, SearchData, search_hyperparameters
from flaxtune.tasks.metrics.classification import ACCURACY
from flaxtune.training.phase_policy import should_fine_tune, should_refit_head


def sample_examples(informative_stage, count, seed, repeat_count=1):
    """Return features of two stages, only one of which predicts the target."""
    rng = np.random.default_rng(seed)
    stage_features = rng.standard_normal((2, count, 8), np.float32)
    targets = stage_features[informative_stage, :, :1] + 0.7 * rng.standard_normal((count, 1), np.float32)
    return SearchData(
        np.concatenate(stage_features, 1).repeat(repeat_count, 0), targets.repeat(repeat_count, 0)
    )


def run_search(informative_stage, repeat_count=1, group_repeats=False) -> KernelSearchResult:
    training = sample_examples(informative_stage, 150, 0, repeat_count)
    val = sample_examples(informative_stage, 300, 1)
    groups = np.arange(150 * repeat_count) // (repeat_count if group_repeats else 1)
    normalizer = FeatureNormalizer.fit(tuple(np.split(training.features, 2, axis=1)), 0.5)
    return search_hyperparameters(normalizer, training, val, np.ones(len(groups), np.float32), groups)


@pytest.mark.parametrize(("informative_stage", "expected"), [(0, False), (1, True)])
def test_fine_tuning_follows_only_if_the_late_stages_are_informative(informative_stage, expected):
    assert should_fine_tune(run_search(informative_stage)).should_continue == expected


def test_ungrouped_duplicates_make_the_search_use_only_validation_error():
    result = run_search(1, repeat_count=3)
    assert result.is_leave_out_unreliable
    assert result.best_trial.penalty >= 0.5


def test_grouped_duplicates_keep_the_leave_out_error_reliable():
    assert not run_search(1, repeat_count=3, group_repeats=True).is_leave_out_unreliable


def test_result_is_recorded_under_its_stored_keys():
    assert list(run_search(1).to_dict()) == [
        "early_share",
        "penalty",
        "error",
        "gain_from_later_stages",
        "misled",
    ]


@pytest.mark.parametrize(("final_accuracy", "expected"), [(0.9, False), (0.7, True)])
def test_kernel_head_is_refitted_if_fine_tuning_did_not_beat_it(final_accuracy, expected):
    history = [{"wide": {}, "val_accuracy": 0.8}, {"val_accuracy": 0.5}, {"val_accuracy": final_accuracy}]
    assert should_refit_head(history, ACCURACY).should_continue == expected
