"""What a run records of itself: the settings that reproduce it, and what a resumed run must match."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from flaxtune.builder.build import BuiltRun
from flaxtune.config.schedule_spec import FUNCTION_PLACEHOLDER, serialize_schedule
from flaxtune.config.schema import RESUME_EXEMPT_KEYS
from flaxtune.execution.staged_model import hash_arrays
from flaxtune.storage.code_fingerprint import UserCode, fingerprint_user_code
from flaxtune.storage.identity import DATA_KEY

# The data and weights that these lead to are compared by content instead.
_KEYS_COMPARED_BY_CONTENT = {"data", "model", "out", "reading", "split", "drop_classes", "target"}


def serialize_settings(built: BuiltRun, output_directory: Path) -> dict[str, Any]:
    """Return every setting for config.yaml, with nothing left to a default or to the working directory."""
    settings = built.config.model_dump(
        mode="json", exclude={"schedule", "epochs", "lr", "rate_factor", "compare", "distributed"}
    )
    path_settings = [
        (settings, "data"),
        (settings, "model"),
        (settings["split"], "file"),
        (settings["reading"], "image_root"),
    ]
    for section, key in path_settings:
        if section[key] and os.path.exists(section[key]):
            section[key] = os.path.abspath(section[key])
    leading_settings = {
        "data": settings["data"],
        "model": settings["model"],
        "out": str(output_directory),
        "schedule": serialize_schedule(built.plan.schedule),
        "precision": settings["precision"],
        **built.model_spec.inputs.settings,
    }
    return _normalize_json(leading_settings | settings | leading_settings)


def compute_identity(built: BuiltRun, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the serialized `settings` that affect the result, with digests of the data, weights and code."""
    data = built.data
    plan = built.plan
    model = built.runner.model
    excluded_keys = _KEYS_COMPARED_BY_CONTENT | RESUME_EXEMPT_KEYS
    identity = {key: value for key, value in settings.items() if key not in excluded_keys} | {
        DATA_KEY: data.dataset.fingerprint,
        "starting weights": hash_arrays(model.initial_weights),
        "groups": hash_arrays(np.array(model.label_texts)),
        "outputs": data.task.outputs,
        "stages": model.stages,
    }
    if FUNCTION_PLACEHOLDER in str(settings["schedule"]):  # such a function is identified by its values
        rate_tables = [phase.learning_rates for phase in plan.phases[: len(plan.schedule.phases)]]
        identity["rates"] = [f"{table.sum(dtype=float):.4g}" for table in rate_tables]
        identity["rates by step"] = [list(map(_format_moments, table.T)) for table in rate_tables]
    user_code = UserCode(data.task, built.model_spec.architecture is None, plan.optimizer_factory)
    fingerprints = fingerprint_user_code(
        user_code,
        built.runner,
        data.targets,
        built.runner.get_output_spec(data.lengths[0]),
        batch_size=data.host_sharding.batch_size,
        eval_batch_size=plan.settings.batch_size,
    )
    return _normalize_json(identity | fingerprints)


def _format_moments(learning_rates: np.ndarray) -> str:
    """Return the first four moments of the learning rates over the fraction of the phase completed."""
    progress = np.linspace(0, 1, len(learning_rates))
    return " ".join(f"{learning_rates @ progress**power:.4g}" for power in range(4))


def _normalize_json(content: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(content))
