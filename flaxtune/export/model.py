"""Choosing an export format for a trained model, and dispatching to its writer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flaxtune.errors import InputError, format_close_matches
from flaxtune.export import sentence, timm
from flaxtune.export.files import check_files_absent
from flaxtune.export.onnx import ONNX_FILE, write_onnx
from flaxtune.export.preprocessing import PREPROCESS_FILE
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.models.hub import CONFIG_FILE, WEIGHTS_FILE
from flaxtune.models.text_config import TOKENIZER_FILE


class NativeFormat(NamedTuple):
    """The format of a library that has its own implementation of flaxtune's pretrained architectures.

    Attributes:
        supports_model: whether that implementation reproduces a trained model's architecture.
        export_model: writes a trained model to a directory, with additional keys for config.json.
    """

    supports_model: Callable[[TrainedModel], bool]
    export_model: Callable[[TrainedModel, Path, dict[str, Any]], None]


NATIVE_FORMATS = {  # by `Inputs.native_format`
    "timm": NativeFormat(timm.supports_model, timm.export_model),
    "sentence-transformers": NativeFormat(sentence.supports_model, sentence.export_model),
}
FORMATS = (*NATIVE_FORMATS, "onnx")


def export_model(trained_model: TrainedModel, directory: Path, format: str | None) -> str:
    """Write the model to `directory` in `format`, or in its default format, and return the format."""
    format = format or _choose_default_format(trained_model)
    _check_format(trained_model, format)
    check_files_absent(directory, (WEIGHTS_FILE, ONNX_FILE, CONFIG_FILE, TOKENIZER_FILE, PREPROCESS_FILE))
    extra_config: dict[str, Any] = {"task": trained_model.model_spec.task.name}
    if thresholds := trained_model.best_checkpoint.calibration.thresholds:
        extra_config["thresholds"] = thresholds
    if format == "onnx":
        write_onnx(trained_model, directory, extra_config)
    else:
        NATIVE_FORMATS[format].export_model(trained_model, directory, extra_config)
    return format


def _choose_default_format(trained_model: TrainedModel) -> str:
    """Return the inputs' native format if its library reproduces the run, and otherwise "onnx"."""
    inputs = trained_model.model_spec.inputs
    if trained_model.has_kernel_head or trained_model.model_spec.architecture is None:
        return "onnx"
    if not (inputs.native_format and inputs.matches_native_preprocessing):
        return "onnx"
    is_supported = NATIVE_FORMATS[inputs.native_format].supports_model(trained_model)
    return inputs.native_format if is_supported else "onnx"


def _check_format(trained_model: TrainedModel, format: str) -> None:
    """Raise if `format` is unknown, or cannot represent the model."""
    if format not in FORMATS:
        raise InputError(
            f"There is no format {format!r}. The formats are {format_close_matches(format, FORMATS)}."
        )
    if format == "onnx":
        return
    inputs = trained_model.model_spec.inputs
    if format != inputs.native_format:
        supported_formats = " or ".join(filter(None, [inputs.native_format, "onnx"]))
        raise InputError(f"A model of {inputs.name} can be exported as {supported_formats}, not as {format}.")
    if trained_model.has_kernel_head or trained_model.model_spec.architecture is None:
        component = "a kernel head" if trained_model.has_kernel_head else "a custom module"
        raise InputError(f"{format} has no architecture for {component}. Export it with --format onnx.")
