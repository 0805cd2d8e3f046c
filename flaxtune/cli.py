"""The command line. Each command imports what it needs, so that `--help` is fast."""

import contextlib
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from flaxtune.errors import InputError
from flaxtune.process import select_shard_gpu
from flaxtune.system.atomic_files import atomic_write, parse_local_path
from flaxtune.system.escaping import escape_control_characters, escape_message

app = typer.Typer(
    help="Fine-tune pretrained image and text models with Flax and Optax.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _create_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text)


ConfigFile = Annotated[str | None, typer.Argument(metavar="CONFIG", help="A YAML file of settings.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
Data = Annotated[str | None, _create_option("PATH", "Class directories, a table, tfds:NAME or parts.")]
Model = Annotated[str | None, _create_option("NAME", "A hub name, a model directory or a run directory.")]
Preset = Annotated[str | None, _create_option("NAME", "A schedule preset, such as auto or quick.")]
ImageSize = Annotated[str | None, _create_option("N", "A side, or HEIGHTxWIDTH; by default the model's.")]
TaskName = Annotated[str | None, _create_option("NAME", "classification, multilabel or regression.")]
Target = Annotated[str | None, _create_option("A,B", "The table columns to predict.")]
Seed = Annotated[int | None, _create_option("N", "Seeds the new head, the batch order and augmentation.")]
Epochs = Annotated[int | None, _create_option("N", "The preset's total number of epochs.")]
LearningRate = Annotated[
    float | None,
    _create_option(
        "RATE", "The preset's peak learning rate. For default and auto it is relative to the weights."
    ),
]
BatchSize = Annotated[int | None, _create_option("N", "The number of examples in a gradient step.")]
Minutes = Annotated[float | None, _create_option("M", "A time budget, which chooses the unset settings.")]
Abstain = Annotated[float | None, _create_option("ACCURACY", "Abstain where needed to reach this accuracy.")]
OutputDirectory = Annotated[
    str | None, _create_option("DIR", "The output directory; by default under runs/.")
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting; repeatable.")
]


def _register_command(name: str, summary: str) -> Any:
    """Return a decorator that adds a command. An explicit `short_help` is never truncated in `--help`."""
    return app.command(name, help=summary, short_help=summary)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("flaxtune", version("flaxtune"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _collect_settings(config: str | None, assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    """Return keyword arguments for the Python API: the options that were provided, then `--set`."""
    from flaxtune.config.schema import parse_assignments

    provided = {key: value for key, value in options.items() if value is not None}
    return provided | parse_assignments(assignments or []) | {"config": config}


def _register_training_command(name: str, function_name: str, summary: str) -> None:
    """Add a command that has the options of `train`, and calls the public function `function_name`."""

    @_register_command(name, summary)
    def run_command(
        config: ConfigFile = None,
        data: Data = None,
        model: Model = None,
        task: TaskName = None,
        target: Target = None,
        schedule: Preset = None,
        image_size: ImageSize = None,
        epochs: Epochs = None,
        lr: LearningRate = None,
        batch_size: BatchSize = None,
        minutes: Minutes = None,
        seed: Seed = None,
        out: OutputDirectory = None,
        assignments: Assignments = None,
    ) -> None:
        import flaxtune

        settings = _collect_settings(
            config,
            assignments,
            data=data,
            model=model,
            task=task,
            target=target,
            schedule=schedule,
            image_size=image_size,
            epochs=epochs,
            lr=lr,
            batch_size=batch_size,
            minutes=minutes,
            seed=seed,
            out=out,
        )
        result = getattr(flaxtune, function_name)(**settings)
        if function_name != "fine_tune":  # which prints its own results
            print(escape_message(str(result)))


_register_training_command("train", "fine_tune", "Fine-tune a model. The same command resumes.")
_register_training_command("plan", "plan", "Show the data, the phases and their cost, without training.")
_register_training_command(
    "lr-find", "lr_find", "Run a learning rate range test on one phase (--set phase=N), and suggest a value."
)


@_register_command("compare", "Compare freeze schedules over several seeds. The same command resumes.")
def compare_schedules(
    config: ConfigFile = None,
    data: Data = None,
    model: Model = None,
    task: TaskName = None,
    target: Target = None,
    schedules: Annotated[str | None, _create_option("A,B,C", "Presets; the first is the baseline.")] = None,
    seeds: Annotated[int | None, _create_option("N", "The number of runs of each schedule.")] = None,
    shard: Annotated[str | None, _create_option("I/N", "Run shard I of N, from 1/N to N/N.")] = None,
    image_size: ImageSize = None,
    epochs: Epochs = None,
    lr: LearningRate = None,
    batch_size: BatchSize = None,
    seed: Seed = None,
    out: OutputDirectory = None,
    assignments: Assignments = None,
) -> None:
    import flaxtune

    if shard:
        select_shard_gpu(shard)
    settings = _collect_settings(
        config,
        assignments,
        data=data,
        model=model,
        task=task,
        target=target,
        schedules=schedules,
        seeds=seeds,
        shard=shard,
        image_size=image_size,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        seed=seed,
        out=out,
    )
    comparison = flaxtune.compare(**settings)
    print(escape_message(str(comparison)))
    raise typer.Exit(int(comparison.failed))


@_register_command("audit", "Rank examples by how likely their label is wrong, as CSV and as a report.")
def audit_labels(
    config: ConfigFile = None,
    data: Data = None,
    model: Model = None,
    task: TaskName = None,
    target: Target = None,
    image_size: ImageSize = None,
    out: OutputDirectory = None,
    assignments: Assignments = None,
) -> None:
    import flaxtune

    settings = _collect_settings(
        config, assignments, data=data, model=model, task=task, target=target, image_size=image_size, out=out
    )
    rows = flaxtune.audit(**settings).rows
    _write_rows(rows[0]._fields, rows)


@_register_command("evaluate", "Print a run's metrics on labelled data, as JSON.")
def evaluate_run(
    run: RunPath,
    data: Annotated[str, typer.Argument(metavar="DATA", help="As for --data of train.")],
    against: Annotated[str | None, _create_option("RUN", "Another run, for a paired comparison.")] = None,
    abstain: Abstain = None,
    assignments: Assignments = None,
) -> None:
    import flaxtune
    from flaxtune.config.schema import parse_assignments

    options: dict[str, Any] = {"against": against, "abstain": abstain} | parse_assignments(assignments or [])
    scores = flaxtune.load(run).evaluate(data, **options)
    for note in scores["notes"]:
        _print_to_stderr(note)
    separator = ",\n " if sys.stdout.isatty() else ", "
    print("{" + separator.join(_format_json_member(key, value) for key, value in scores.items()) + "}")


@_register_command("predict", "Print each example's predicted class, labels or values, as CSV.")
def predict_examples(
    run: RunPath,
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH", help="Files, directories and tables; or the texts themselves."),
    ],
    top_k: Annotated[
        int, typer.Option(metavar="K", min=1, help="The number of classes for each example.")
    ] = 1,
    abstain: Abstain = None,
    output: Annotated[
        str | None, _create_option("FILE", "A new CSV file, in place of standard output.")
    ] = None,
) -> None:
    import flaxtune
    from flaxtune.data.sources.prediction_texts import parse_argument

    output_file = parse_local_path(output) if output else None
    if output_file and output_file.exists():
        raise InputError(f"{output} already exists. Give --output a new file, or delete that one.")
    loaded_run = flaxtune.load(run)
    model_spec = loaded_run.model_spec
    examples: Sequence[Any] = list(map(parse_argument, paths)) if model_spec.inputs.text_column else paths
    rows = loaded_run.stream(examples, top_k, abstain=abstain)
    _write_rows(model_spec.task.prediction_columns, rows, output_file)


@_register_command("explain", "Write an occlusion sensitivity map (a saliency heat map) for each image.")
def explain_images(
    run: RunPath,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH", help="Images, directories of them, and tables.")
    ],
    out: Annotated[str, _create_option("DIR", "The directory for the heat maps.")],
    label: Annotated[
        str | None, _create_option("NAME", "The output to explain; by default the predicted one.")
    ] = None,
) -> None:
    import flaxtune

    explanations = flaxtune.load(run).explain(paths, out, label=label)
    _write_rows(["path", "label", "file"], ((row.path, row.label, row.file) for row in explanations))


@_register_command("export", "Export a run's model for timm, for sentence-transformers or as ONNX.")
def export_run(
    run: RunPath,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="The output directory.")],
    format: Annotated[
        str | None,
        _create_option("NAME", "onnx, timm or sentence-transformers; by default one that fits the run."),
    ] = None,
) -> None:
    import flaxtune

    loading_calls = {
        "timm": f'timm.create_model("local-dir:{directory}", pretrained=True)',
        "sentence-transformers": f'SentenceTransformer("{directory}")',
        "onnx": f'onnxruntime.InferenceSession("{Path(directory, "model.onnx")}")',
    }
    written_format = flaxtune.load(run).export(directory, cast(Any, format))
    _print_to_stderr(f"Wrote {directory}. Load it with {loading_calls[written_format]}.")


def run_app() -> int:
    """Run the command in `sys.argv`, and return its exit status. A user's error prints no traceback."""
    try:
        return _invoke_app()
    except InputError as error:
        message = str(error)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = (
            "Out of memory. Existing checkpoints are intact. For host memory, lower budget.memory_gb and "
            "repeat the command. For device memory, repeat it with cache=false, or with shard_weights=true "
            "on several devices; or start a new run with a higher `accumulate`, or a lower `image_size` or "
            "`max_tokens`."
        )
    except OSError as error:
        location = f" ({error.filename})" if error.filename else ""
        message = f"{error.strerror or error}{location}. Fix that, then repeat the command."
    # The rows before a failure are kept, and only the first error is reported.
    with contextlib.suppress(InputError):
        sys.stdout.flush()
    _print_to_stderr(f"flaxtune: {message}")
    return 2


def _invoke_app() -> int:
    exit_status = 0
    try:
        app()
    except SystemExit as exit_request:
        exit_status = int(exit_request.code or 0)
    sys.stdout.flush()
    return exit_status


def _print_to_stderr(message: str) -> None:
    with contextlib.suppress(OSError):  # there is no other stream to report that failure on
        print(escape_message(message), file=sys.stderr, flush=True)


def _write_rows(header: Sequence[str], rows: Iterable[Sequence[Any]], file: Path | None = None) -> None:
    """Write CSV to `file`, which appears only once it is complete, or else to standard output."""
    from flaxtune.data.tables.reader import write_csv

    # Only a terminal gets escaped names, since a program that reads the rows needs the real ones.
    format_text = escape_control_characters if file is None and sys.stdout.isatty() else str
    formatted_rows = (
        [_round_number(cell) if isinstance(cell, float) else format_text(str(cell)) for cell in row]
        for row in rows
    )
    if file is None:
        write_csv(sys.stdout, header, formatted_rows)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file) as temporary_path:
        write_csv(temporary_path, header, formatted_rows)


def _round_number(number: float) -> float:
    """Round to six decimals, or to six significant digits if the number is small."""
    return round(number, 6) if abs(number) >= 0.1 else float(f"{number:.6g}")


def _format_json_member(key: str, value: Any) -> str:
    """Return `"key": value`. Non-ASCII text stays readable unless it has a terminal control character."""
    member = json.dumps({key: value}, ensure_ascii=False)
    if escape_control_characters(member) != member:
        member = json.dumps({key: value})
    return member[1:-1]
