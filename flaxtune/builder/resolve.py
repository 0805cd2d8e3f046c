"""Resolving a request's examples, task, inputs and model. Nothing is decoded or compiled yet."""

import dataclasses
from typing import NamedTuple

from flaxtune.builder.arguments import Request
from flaxtune.builder.model_source import ModelSource, open_model_source
from flaxtune.builder.warm_start import check_no_classes_dropped, merge_output_names
from flaxtune.config.schema import Config, LoraConfig
from flaxtune.data.example import Source
from flaxtune.data.settings import Preprocess, Reading
from flaxtune.errors import InputError
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.inputs.base import Inputs
from flaxtune.inputs.image import Images
from flaxtune.models.families.base import Family
from flaxtune.storage import migrations
from flaxtune.storage.migrations import LegacyRun
from flaxtune.storage.model_spec import ModelSpec
from flaxtune.tasks.base import Task
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.sources import open_with_task


class DataSpec(NamedTuple):
    """The settings that determine how the data is read."""

    data: str
    reading: Reading
    task_name: str | None
    target: tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class ResolvedRun:
    """What a request means, before any example is decoded.

    Attributes:
        source: the examples, with their targets.
        missing_outputs: the starting model's outputs that the data has no targets for.
        legacy: the run of an earlier format that this resumes, if any.
    """

    request: Request
    model_source: ModelSource
    data_spec: DataSpec
    source: Source
    model_spec: ModelSpec
    missing_outputs: tuple[str, ...]
    legacy: LegacyRun | None


def resolve_run(request: Request, cache: ProcessCache, legacy: LegacyRun | None = None) -> ResolvedRun:
    """Open the request's data and its model's config, and determine the task and the inputs."""
    config = request.config
    model_source = open_model_source(request)
    data_spec = resolve_data_spec(request, model_source)
    task, source = open_data(request, _redirect_to_recorded_examples(data_spec, legacy), cache)
    task, missing_outputs = _resolve_task(task, source, request, model_source)
    if legacy and legacy.format == 1:
        task = dataclasses.replace(task, outputs=legacy.model_spec.task.outputs)
    source = cache.parsed_sources.get_or_create(
        (id(source), task.name, task.outputs), lambda: task.parse_targets(source)
    )
    if not legacy:
        task.check_trainable(source)
    inputs, architecture = _resolve_inputs(request, model_source, data_spec.reading, source, legacy)
    is_lora_preset = config.preset is not None and config.preset.name == "lora"
    model_spec = ModelSpec(
        task, inputs, architecture, config.lora or (LoraConfig() if is_lora_preset else None)
    )
    if legacy:
        model_spec = migrations.restore_model_spec(model_spec, config, legacy)
    return ResolvedRun(request, model_source, data_spec, source, model_spec, missing_outputs, legacy)


def resolve_data_spec(request: Request, model_source: ModelSource) -> DataSpec:
    """Return the request's data settings, with the defaults that follow from its starting model."""
    config = request.config
    if config.data is None:
        raise InputError("Give the data with --data, or with `data:` in the config.")
    reading = config.reading
    text_column = model_source.get_text_column()
    if text_column is None and reading.text_column:
        raise InputError(f"reading.text_column needs a text model, and {config.model} is none.")
    if not (reading.text_column or request.objects.inputs):
        reading = dataclasses.replace(reading, text_column=text_column)
    parent = model_source.parent
    if parent and (parent.has_trained_head or parent.has_kernel_head) and not (config.task or config.target):
        parent_config = parent.directory.read_config()
        if parent_config.task not in (None, Classification.name):
            return DataSpec(config.data, reading, parent_config.task, parent_config.target)
    return DataSpec(config.data, reading, config.task, config.target)


def open_data(request: Request, spec: DataSpec, cache: ProcessCache) -> tuple[Task, Source]:
    """Return the named or inferred task, and the examples with their unparsed targets."""
    objects = request.objects
    data = spec.data if objects.data is None else objects.data
    task = objects.task or spec.task_name
    return cache.opened_sources.get_or_create(
        spec,
        lambda: open_with_task(
            data, task, spec.reading, spec.target, has_custom_loss=objects.loss is not None
        ),
    )


def _redirect_to_recorded_examples(spec: DataSpec, legacy: LegacyRun | None) -> DataSpec:
    if not (legacy and legacy.reads_recorded_examples):
        return spec
    task = legacy.model_spec.task
    reading = Reading(text_column=spec.reading.text_column)
    if task.is_single_label:  # splits.csv holds each class in its `label` column
        return DataSpec(str(legacy.splits_file), reading, task.name, None)
    reading = dataclasses.replace(reading, label_column=spec.reading.label_column)
    return DataSpec(str(legacy.splits_file), reading, task.name, spec.target)


def _resolve_task(
    task: Task, source: Source, request: Request, model_source: ModelSource
) -> tuple[Task, tuple[str, ...]]:
    """Return the task with its settings and outputs, and the inherited outputs that the data lacks."""
    config = request.config
    parent = model_source.parent
    parent_task = parent.get_matching_task(task) if parent else None
    parent_outputs = parent_task.outputs if parent_task else ()
    task = dataclasses.replace(
        task,
        outputs=task.outputs or parent_outputs,
        loss=request.objects.loss or task.loss,
        own_metrics=request.objects.metrics or task.own_metrics,
        **{name: getattr(config, name) for name in task.setting_names},
    )
    data_outputs = task.get_output_names(source)
    if parent and parent.has_kernel_head and parent.task_name == task.name:
        check_no_classes_dropped(parent, data_outputs, config.drop_classes)
        outputs = data_outputs
    else:
        is_ordered = bool(source.class_order or source.columns[1:])
        outputs = merge_output_names(data_outputs, parent_outputs, config.drop_classes, is_ordered=is_ordered)
    missing_outputs = tuple(name for name in outputs if name not in data_outputs)
    return dataclasses.replace(task, outputs=outputs), missing_outputs


def _resolve_inputs(
    request: Request, model_source: ModelSource, reading: Reading, source: Source, legacy: LegacyRun | None
) -> tuple[Inputs, Family | None]:
    """Return the configured inputs, and the architecture for them unless the module is a custom one."""
    config = request.config
    if request.objects.inputs and not model_source.is_custom:
        raise InputError("A pretrained model has its own inputs. Give a custom module with custom inputs.")
    # Format 1 took no defaults from a module's origin, and did not round the image size.
    is_format1 = legacy is not None and legacy.format == 1
    default_inputs, architecture = (
        (None, None) if is_format1 and model_source.is_custom else model_source.read_defaults(config)
    )
    inputs = request.objects.inputs or default_inputs or _create_default_inputs(config)
    image_size = config.image_size or inputs.settings.get("image_size")
    if architecture and image_size:
        image_size = image_size if is_format1 else architecture.round_image_size(image_size)
        architecture = architecture.with_image_size(image_size)
    inputs = inputs.configure(
        config.model_copy(update={"image_size": image_size, "reading": reading}), source
    )
    return inputs, None if model_source.is_custom else architecture


def _create_default_inputs(config: Config) -> Inputs:
    return Images(Preprocess(config.image_size)) if config.image_size else Inputs()
