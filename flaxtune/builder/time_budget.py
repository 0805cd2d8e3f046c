"""`minutes`: choosing the unset settings so that a run is as accurate as it can be in that time."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flaxtune.builder.arguments import Request
from flaxtune.builder.build import BuiltRun, build_run
from flaxtune.builder.distributed import is_multi_host
from flaxtune.builder.model_candidates import CANDIDATES, IMAGE_SIZES, Candidate, estimate_candidate_seconds
from flaxtune.builder.model_source import PretrainedSource, open_model_source
from flaxtune.builder.resolve import open_data, resolve_data_spec
from flaxtune.config.schema import Config
from flaxtune.data.settings import format_size, get_height_width
from flaxtune.errors import InputError
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.models.pretrained_config import download_model
from flaxtune.ops.backend import get_compute_dtype
from flaxtune.report.formats import format_duration
from flaxtune.system.console import Console
from flaxtune.training.cost import MachineThroughput, estimate_run_cost, measure_throughput
from flaxtune.training.plan import plan_phases

PLANNED_FRACTION = 0.9  # of the time budget; the rest allows for the estimate's error
# Pairs of an epoch count and the fraction of the groups that train, from the most expensive down.
TRAINING_BUDGETS = ((8, 0.6), (6, 0.6), (4, 0.6), (3, 0.6), (2, 0.6), (2, 0.4), (1, 0.4), (1, 0.3))


class TimeBudgetChoice(NamedTuple):
    """The chosen settings, and the seconds spent on downloads, which do not count towards the budget."""

    settings: dict[str, Any]
    download_seconds: float = 0.0


def choose_time_budget_settings(request: Request, cache: ProcessCache, console: Console) -> TimeBudgetChoice:
    """Measure this machine, and choose the settings that the request leaves unset to fit its `minutes`."""
    config = request.config
    if config.minutes is None:
        return TimeBudgetChoice({})
    if is_multi_host(config):
        raise InputError(
            "Several hosts would each measure a different throughput. Give them epochs, not `minutes`."
        )
    start_time = time.perf_counter()
    throughput = measure_throughput(np.dtype(get_compute_dtype(config.precision)))
    budget_seconds = 60 * config.minutes * PLANNED_FRACTION
    settings: dict[str, Any] = {"schedule": "auto"} if is_unset(config, "schedule") else {}
    download_seconds = 0.0
    model_source = open_model_source(request)
    if isinstance(model_source, PretrainedSource):
        if not is_unset(config, "model"):
            download_seconds += _time_download(config.model)
        if candidates := _list_candidates(config, model_source):
            example_count = len(
                open_data(request, resolve_data_spec(request, model_source), cache)[1].examples
            )
            settings |= _choose_model(config, candidates, example_count, throughput, budget_seconds)
            download_seconds += _time_download(settings.get("model", config.model))
    built = build_run(request.with_overrides(settings), cache, console, compile_ahead=False)
    elapsed_seconds = time.perf_counter() - start_time - download_seconds
    training_settings, seconds = _choose_training_budget(
        config, built, throughput, budget_seconds - elapsed_seconds
    )
    settings |= training_settings
    total_seconds = elapsed_seconds + seconds
    warning = " No choice fits, so this is the quickest." if total_seconds > 60 * config.minutes else ""
    console.print_message(
        f"{format_choice(config.minutes, settings)} That may take {format_duration(total_seconds)}.{warning}"
    )
    return TimeBudgetChoice(settings, download_seconds)


def is_unset(config: Config, key: str) -> bool:
    """Return whether the time budget may choose the setting `key`, which may be "schedule.OPTION"."""
    fixed_options = config.preset.options if config.preset else ("epochs", "top")
    return key not in config.model_fields_set and key.removeprefix("schedule.") not in fixed_options


def format_choice(minutes: float, settings: Mapping[str, Any]) -> str:
    """Return a sentence that lists the chosen `settings`."""
    assignments = [
        f"{key}={format_size(value) if key == 'image_size' else value}" for key, value in settings.items()
    ]
    return f"For {minutes:g} minutes: {', '.join(assignments) or 'no setting is left to choose'}."


def _time_download(model: str | Path) -> float:
    start_time = time.perf_counter()
    download_model(model)
    return time.perf_counter() - start_time


def _list_candidates(config: Config, model_source: PretrainedSource) -> list[Candidate]:
    """Return the models and image sizes to choose from, cheapest first. A text model has none."""
    if is_unset(config, "model"):
        return list(CANDIDATES)
    inputs, architecture = model_source.read_defaults(config)
    native_size = inputs.settings.get("image_size") if inputs else None
    if not (architecture and native_size):
        return []
    max_size = max(IMAGE_SIZES[0], math.sqrt(math.prod(get_height_width(native_size))))
    return [Candidate(config.model, architecture, size) for size in IMAGE_SIZES if size <= max_size]


def _choose_model(
    config: Config,
    candidates: list[Candidate],
    example_count: int,
    throughput: MachineThroughput,
    budget_seconds: float,
) -> dict[str, Any]:
    """Return the unset settings of the most expensive candidate that fits, or else of the cheapest."""
    best = candidates[0]
    for candidate in candidates[1:]:
        size = config.image_size or candidate.size
        if (
            estimate_candidate_seconds(candidate.architecture, size, example_count, throughput)
            > budget_seconds
        ):
            break
        best = candidate
    settings = {"model": best.model, "image_size": best.architecture.round_image_size(best.size)}
    return {key: value for key, value in settings.items() if is_unset(config, key)}


def _choose_training_budget(
    config: Config, built: BuiltRun, throughput: MachineThroughput, budget_seconds: float
) -> tuple[dict[str, Any], float]:
    """Return the settings of the largest training budget that fits, or else of the least, and its seconds."""
    data = built.data
    runner = built.runner
    preset_name = built.config.preset.name if built.config.preset else None
    keys = {None: [], "quick": [], "auto": ["epochs", "schedule.top"], "default": ["epochs", "schedule.top"]}
    options: list[dict[str, Any]] = [
        {
            key: value
            for key, value in zip(keys.get(preset_name, ["epochs"]), budget, strict=False)
            if is_unset(config, key)
        }
        for budget in TRAINING_BUDGETS
    ]
    if preset_name == "auto" and all(is_unset(config, key) for key in ("schedule", "epochs", "lr")):
        options.append({"schedule": "quick"})
    for settings in options:
        cleared = {"epochs": None, "lr": None} if "schedule" in settings else {}
        trial_config = built.config.with_overrides(settings | cleared)
        schedule = trial_config.build_schedule(runner.model.groups)
        phases = plan_phases(
            schedule,
            runner.model,
            trial_config,
            data.host_sharding.steps_per_epoch,
            runner.inputs.views,
        )
        seconds = throughput.estimate_seconds(estimate_run_cost(data, runner, phases))
        if seconds <= budget_seconds:
            break
    return settings, seconds
