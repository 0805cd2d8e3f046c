"""The description of a run's model: its task, inputs, architecture and adapters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flaxtune.config.schema import LoraConfig
from flaxtune.errors import InputError
from flaxtune.inputs.base import Inputs
from flaxtune.inputs.registry import INPUTS
from flaxtune.models.families.base import Family
from flaxtune.models.families.registry import FAMILIES
from flaxtune.storage.schema import parse_fields, serialize_value
from flaxtune.tasks.base import Task
from flaxtune.tasks.metrics.metric import Metric
from flaxtune.tasks.registry import TASKS


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Everything needed to rebuild a model around its weights, to feed it and to interpret its outputs.

    Attributes:
        architecture: None for a custom module.
        lora: the adapters that the run added.
    """

    task: Task
    inputs: Inputs
    architecture: Family | None
    lora: LoraConfig | None = None


def serialize_model_spec(spec: ModelSpec) -> dict[str, Any]:
    """Return the value of `blueprint` in run.json."""
    metrics = [
        {"name": metric.name, "lower_is_better": metric.lower_is_better} for metric in spec.task.own_metrics
    ]
    architecture = spec.architecture
    return {
        "task": serialize_value(spec.task) | {"name": spec.task.name, "own_metrics": metrics},
        "inputs": serialize_value(spec.inputs) | {"name": spec.inputs.name},
        "architecture": architecture and {"family": architecture.name} | serialize_value(architecture),
        "lora": spec.lora and spec.lora.model_dump(),
    }


def parse_model_spec(
    stored: Mapping[str, Any], task: Task | None = None, inputs: Inputs | None = None
) -> ModelSpec:
    """Return the spec that `serialize_model_spec` stored.

    Args:
        stored: the serialized spec.
        task: an instance of the run's custom task class, which receives the stored fields.
        inputs: likewise, for custom inputs.
    """
    task_fields = dict(stored["task"])
    metrics = tuple(
        Metric(m["name"], lower_is_better=m["lower_is_better"]) for m in task_fields.pop("own_metrics")
    )
    task = _parse_named(task_fields, task, TASKS, Task)
    return ModelSpec(
        dataclasses.replace(task, own_metrics=task.own_metrics or metrics),
        _parse_named(stored["inputs"], inputs, INPUTS, Inputs),
        stored["architecture"] and _parse_architecture(stored["architecture"]),
        LoraConfig(**stored["lora"]) if stored.get("lora") else None,
    )


def _parse_named(stored: Mapping[str, Any], custom: Any, registry: Mapping[str, type], base: type) -> Any:
    """Return the task or inputs that `stored` names, from the user's `custom` instance or the `registry`."""
    fields = dict(stored)
    name = fields.pop("name")
    if custom is not None and custom.name == name:
        return dataclasses.replace(custom, **parse_fields(type(custom), fields))
    if name in registry:
        return registry[name](**parse_fields(registry[name], fields))
    # Without its class, a custom kind has only the base class's fields. `TrainedModel` refuses to use it.
    base_keys = serialize_value(base()).keys()
    return base(**parse_fields(base, {key: fields[key] for key in base_keys}))


def _parse_architecture(stored: Mapping[str, Any]) -> Family:
    fields = dict(stored)
    name = fields.pop("family")
    for family in FAMILIES:
        if family.name == name:
            return family(**parse_fields(family, fields))
    raise InputError(f"The run's model has the family {name!r}, which this version lacks. Upgrade flaxtune.")
