"""The `minutes` setting: choosing a model and an epoch count for a time budget."""

import itertools

import pytest

import flaxtune as ft
from flaxtune.builder import time_budget
from flaxtune.builder.model_candidates import CANDIDATES
from flaxtune.config.schema import Config
from flaxtune.execution.compiled import CompiledFunction
from flaxtune.training import cost
from flaxtune.training.phase_policy import has_time_for_epoch
from tests.helpers.toy_runs import SIZE, StagedToyModel, drop_timings, make_toy_data, train_toy_model

THROUGHPUT = cost.MachineThroughput(seconds_per_flop=3e-12, host_slowdown=1.0)


def choose_model(seconds, **settings):
    return time_budget._choose_model(Config(**settings), list(CANDIDATES), 4000, THROUGHPUT, seconds)


def test_a_larger_budget_selects_a_larger_candidate():
    candidates = [{"model": candidate.model, "image_size": candidate.size} for candidate in CANDIDATES]
    indices = [candidates.index(choose_model(seconds)) for seconds in (1, 30, 60, 120, 300, 10_000)]
    assert indices == sorted(indices)
    assert (indices[0], indices[-1]) == (0, len(CANDIDATES) - 1)


def test_a_provided_image_size_is_not_overridden():
    assert list(choose_model(60, image_size=32)) == ["model"]


def test_plan_shows_the_chosen_settings(monkeypatch):
    monkeypatch.setattr(time_budget, "measure_throughput", lambda dtype: THROUGHPUT)
    text = ft.plan(make_toy_data(), StagedToyModel(), image_size=SIZE, minutes=9)
    assert "For 9 minutes: schedule=auto, epochs=8" in text


@pytest.mark.slow
def test_a_run_keeps_its_chosen_settings_on_a_slower_machine(tmp_path, monkeypatch):
    def train_and_get_history(name):
        return drop_timings(train_toy_model(tmp_path / name, minutes=9, schedule="full").history)

    monkeypatch.setattr(time_budget, "measure_throughput", lambda dtype: THROUGHPUT)
    expected = train_and_get_history("run")
    assert len(expected) == 8
    monkeypatch.setattr(
        time_budget, "measure_throughput", lambda dtype: THROUGHPUT._replace(host_slowdown=1e3)
    )
    assert train_and_get_history("run") == expected
    assert len(train_and_get_history("new_run")) == 1


@pytest.mark.slow
def test_a_run_that_is_slower_than_estimated_stops_early(tmp_path):
    run = train_toy_model(tmp_path, minutes=1e-4, schedule="full", epochs=5)
    assert len(run.history) == 1
    assert "would not fit" in run.summary["decisions"][0]


def test_an_epoch_starts_only_if_it_would_end_within_the_budget():
    history = [{"seconds": seconds} for seconds in itertools.accumulate([20, 15, 15])]
    assert [has_time_for_epoch(history[:count], 1).should_continue for count in (2, 3)] == [True, False]


def test_plan_compiles_no_part_of_the_model(monkeypatch):
    cost.measure_throughput.cache_clear()
    functions = set()
    original = CompiledFunction.compile
    monkeypatch.setattr(CompiledFunction, "compile", lambda self: functions.add(self) or original(self))
    assert "Expected time" in train_toy_model(None, run=ft.plan)
    assert len(functions) == 1  # The matrix product that measures the machine's throughput.


def test_compare_rejects_minutes(tmp_path):
    with pytest.raises(ft.InputError, match="takes no `minutes`"):
        ft.compare("parts", out=tmp_path, minutes=1)
