"""Building what the trainer needs. Examples are decoded in the background while the model loads."""

import dataclasses
import threading
from concurrent.futures import wait
from typing import NamedTuple

from flaxtune.builder import validation
from flaxtune.builder.arguments import Request, RunOptions
from flaxtune.builder.defaults import resolve_config, select_dtype
from flaxtune.builder.distributed import check_same_examples, join_cluster
from flaxtune.builder.model import build_starting_model
from flaxtune.builder.resolve import ResolvedRun, resolve_run
from flaxtune.builder.warm_start import create_warm_start
from flaxtune.config.schema import ResolvedConfig
from flaxtune.core import presets
from flaxtune.core.schedule import Phase, Schedule
from flaxtune.data.batch_ops import take_rows
from flaxtune.data.example import format_names
from flaxtune.data.scan import Hosts, ProgressCallback
from flaxtune.data.splitting.history import read_split_history
from flaxtune.data.splitting.split import Dataset, split_examples
from flaxtune.errors import InputError
from flaxtune.execution import devices
from flaxtune.execution.host_sharding import HostSharding
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner, choose_max_batch_size
from flaxtune.execution.staged_model import StagedModel
from flaxtune.inputs.base import Inputs
from flaxtune.ops.backend import get_compute_dtype
from flaxtune.storage import migrations
from flaxtune.storage.migrations import LegacyRun
from flaxtune.storage.model_spec import ModelSpec
from flaxtune.system.concurrency import run_in_background
from flaxtune.system.console import Console
from flaxtune.tasks.metrics.metric import find_metric
from flaxtune.training.data import TrainingData, compute_example_lengths
from flaxtune.training.plan import TrainingPlan, limit_batch_size, plan_phases


class BuiltRun(NamedTuple):
    """A run that is ready to train, with the config and the model spec to record for it."""

    data: TrainingData
    runner: StageRunner
    plan: TrainingPlan
    config: ResolvedConfig
    model_spec: ModelSpec
    options: RunOptions


def build_run(
    request: Request,
    cache: ProcessCache,
    console: Console,
    legacy: LegacyRun | None = None,
    *,
    compile_ahead: bool = True,
) -> BuiltRun:
    """Resolve `request`, load its data and model, and plan its phases.

    Args:
        request: the settings and objects that the caller provided.
        cache: holds decoded data and compiled functions, which later calls reuse.
        console: shows the progress.
        legacy: the run of an earlier format that this resumes, if any.
        compile_ahead: compile the model's stages while the data is decoded.
    """
    run = resolve_run(request, cache, legacy)
    runner, dataset = _load_model_and_data(run, cache, console, compile_ahead)
    built = _plan_training(run, runner, dataset, console)
    if not legacy:
        validation.check_user_functions(built.data, runner, built.config.accumulate)
        validation.check_unused_settings(request, built.data, runner, built.plan.phases)
    return built


def _load_model_and_data(
    run: ResolvedRun, cache: ProcessCache, console: Console, compile_ahead: bool
) -> tuple[StageRunner, Dataset]:
    hosts = join_cluster(run.request.config.distributed)
    if hosts.process_index:  # only the first host prints
        console.mute()
    cancelled = threading.Event()
    progress_counts = [0, len(run.source.examples)]

    def report_progress(done_count: int, total_count: int) -> None:
        progress_counts[:] = done_count, total_count
        if cancelled.is_set():
            raise KeyboardInterrupt

    def wait_for_data() -> None:
        while not wait([data_future], timeout=0.1).done:
            console.show_progress("reading the data", *progress_counts)

    with run_in_background(lambda: _load_dataset(run, cache, report_progress, hosts)) as data_future:
        try:
            if hosts.process_count > 1:  # all hosts must make their collective calls in the same order
                wait_for_data()
            console.show_progress("loading the model")
            runner = _create_runner(run, cache)
            if compile_ahead and not runner.inputs.varies_in_length:
                runner.compile()
            wait_for_data()
        finally:
            cancelled.set()
    runner.inputs, dataset = data_future.result()
    return runner, dataset


def _load_dataset(
    run: ResolvedRun, cache: ProcessCache, progress: ProgressCallback, hosts: Hosts
) -> tuple[Inputs, Dataset]:
    """Decode and split the examples. Returns them with the inputs that are fitted to the training split."""
    inputs = run.model_spec.inputs
    examples = run.source.examples
    parent = run.model_source.parent
    splitting = run.request.config.split
    parent_splits_files = parent.directory.list_ancestor_splits_files() if parent else ()
    check_same_examples(run.source, hosts)
    scan_key = (id(run.source), inputs)
    scanned = cache.scans.get_or_create(
        scan_key, lambda: inputs.scan_examples(examples, cache.allowance, len(examples), progress, hosts)
    )

    def split_and_fit_inputs() -> tuple[Inputs, Dataset]:
        if run.legacy:
            dataset = migrations.restore_splits(
                run.source, scanned, read_split_history(parent_splits_files), run.legacy
            )
            if not migrations.should_fit_inputs(run.legacy):
                return inputs, dataset
        else:
            dataset = split_examples(run.source, scanned, splitting, parent_splits_files)
        parent_inputs = parent.model_spec.inputs if parent else None
        return inputs.fit_to_dataset(dataset, parent_inputs if type(parent_inputs) is type(inputs) else None)

    return cache.datasets.get_or_create(
        (scan_key, splitting, parent_splits_files, run.legacy and run.legacy.directory), split_and_fit_inputs
    )


def _create_runner(run: ResolvedRun, cache: ProcessCache) -> StageRunner:
    config = run.request.config
    options = run.request.options
    inputs = run.model_spec.inputs
    examples = run.source.examples
    example_spec = inputs.get_example_spec(examples[0])
    model = build_starting_model(run, example_spec)
    # An error in the schedule or the metrics is reported without waiting for the data.
    schedule = config.build_schedule(model.groups)
    validation.check_metric_names(config, schedule, run.model_spec.task)
    if not run.legacy:
        validation.check_metric_directions(config, schedule, run.model_spec.task)
    sharding_policy = devices.ShardingPolicy(config.shard_weights)
    if run.model_source.is_custom:
        validation.check_custom_module(
            model, sharding_policy, run.model_spec.task, inputs.create_sample_batch(example_spec)
        )
    # The batch size of a call can change its rounding, so it must not depend on the validation or test split.
    max_train_count = sum(example.split in (None, "train") for example in examples)
    runner = StageRunner(
        model,
        inputs,
        example_spec,
        get_compute_dtype("f32" if config.precision == "auto" else config.precision),
        cache,
        choose_max_batch_size(model, example_spec, max_train_count),
        sharding_policy=sharding_policy,
        deterministic=config.deterministic,
    )
    # A custom module that was not written for mixed precision would gain nothing from bfloat16 inputs.
    if config.precision != "auto" or run.model_source.is_custom:
        return runner
    dtype = select_dtype(runner, schedule, len(examples), ignore_compile_time=options.ignore_compile_time)
    return runner if dtype == runner.dtype else dataclasses.replace(runner, dtype=dtype)


def _plan_training(run: ResolvedRun, runner: StageRunner, dataset: Dataset, console: Console) -> BuiltRun:
    parent = run.model_source.parent
    task = run.model_spec.task
    train_indices = dataset.splits["train"]
    parent_task = parent.get_matching_task(task) if parent and run.request.config.keep_head else None
    targets = task.stack_targets(dataset)
    task = task.fit_to_targets(take_rows(targets, train_indices), parent_task)
    if run.legacy:
        task = migrations.restore_target_scales(task, run.legacy)
    warm_start = create_warm_start(parent, task, dataset) if parent and parent_task else None
    if run.missing_outputs:
        note = (
            f"The data has no training example of {format_names(run.missing_outputs)}. The model keeps "
            "them, and these scores do not cover them: check them with `evaluate --against` on the parent "
            "run's data. To drop them, set drop_classes=absent."
        )
        dataset = dataclasses.replace(dataset, notes=[*dataset.notes, note])
    config = resolve_config(run, task, runner, dataset, warm_start)
    schedule = _build_final_schedule(run, config, runner.model, console)
    lengths = compute_example_lengths(dataset, runner.inputs)
    host_sharding = HostSharding(dataset, lengths, limit_batch_size(len(train_indices), config), config.seed)
    padded_lengths = runner.choose_lengths(lengths, len(train_indices))
    data = TrainingData(dataset, task, targets, padded_lengths, host_sharding, warm_start)
    plan = TrainingPlan(
        config,
        schedule,
        plan_phases(schedule, runner.model, config, host_sharding.steps_per_epoch, runner.inputs.views),
        find_metric(config.select, task.metrics),
        run.request.objects.optimizer,
        has_adapters=config.lora is not None,
    )
    model_spec = dataclasses.replace(run.model_spec, task=task, inputs=runner.inputs)
    return BuiltRun(data, runner, plan, config, model_spec, run.request.options)


def _build_final_schedule(
    run: ResolvedRun, config: ResolvedConfig, model: StagedModel, console: Console
) -> Schedule:
    """Return the schedule, in which every phase that fits a head can do so."""
    schedule = config.build_schedule(model.groups)
    head_group = model.head_group if run.model_spec.task.outputs else None
    rule = (
        "`solve` fits only a group that is the whole last stage, an nnx.Linear with a bias, "
        "and only for classification, multi-label classification or regression"
    )
    phases = list(schedule.phases)
    for index, phase in enumerate(phases):
        if phase.wide and run.missing_outputs:
            raise InputError(
                f"A kernel head would forget {format_names(run.missing_outputs)}, of which this data has "
                "no example. Use the default schedule, or set drop_classes=absent."
            )
        is_head_phase = list(phase.rates) == [head_group]
        if phase.wide and not (is_head_phase and len(model.stages) > 1):
            raise InputError(f"{rule}. A kernel head replaces such a stage, after one or more others.")
        if phase.solve and not is_head_phase:
            group_names = ", ".join(phase.rates)
            if not config.preset:
                raise InputError(f"{rule}; phase {index} names {group_names}. Give it epochs instead.")
            console.print_message(f"{rule}. So {group_names} trains alone for an epoch instead.")
            phases[index] = Phase(dict.fromkeys(phase.rates, presets.DEFAULT_LR), epochs=1)
    schedule = Schedule(phases, schedule.curve)
    return migrations.restore_schedule(schedule, run.legacy) if run.legacy else schedule
