"""The ONNX export: model.onnx, config.json, and the files that its kind of input adds.

The packages of the `onnx` extra are imported only when an export is requested.
"""

import contextlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxtune.core.paths import PyTree
from flaxtune.errors import InputError
from flaxtune.export.files import check_files_absent, serialize_json, write_files
from flaxtune.export.preprocessing import PREPROCESS_FILE, generate_script
from flaxtune.inference.abstention import read_abstention_model
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.models.hub import CONFIG_FILE
from flaxtune.system.extras import require_extra

ONNX_FILE = "model.onnx"
TARGET_ACCURACIES = (0.8, 0.9, 0.95, 0.98, 0.99)  # config.json has a confidence threshold for each
TOLERANCE = 1e-3  # for verifying the graph, on synthetic inputs that are far from the training distribution


def write_onnx(trained_model: TrainedModel, directory: Path, extra_config: dict[str, Any]) -> None:
    """Convert the model, verify the graph with onnxruntime, and only then write the files."""
    for module_name in ("onnx", "onnxruntime"):
        require_extra(module_name, "onnx", "ONNX export")
    trained_model = trained_model.convert_head()
    task = trained_model.model_spec.task
    inputs = trained_model.model_spec.inputs
    batch = inputs.create_export_batch()
    onnx_inputs = inputs.get_onnx_inputs(batch)
    output_name = "probabilities" if task.gives_probabilities else "values"
    onnx_model = _convert_model(trained_model, batch, onnx_inputs, output_name)
    _verify_outputs(trained_model, batch, run_onnx(onnx_model, onnx_inputs))
    config = {"labels": task.outputs, **extra_config, "inputs": list(onnx_inputs), "output": output_name}
    config |= inputs.get_onnx_config()
    if thresholds := _find_confidence_thresholds(trained_model):
        config["abstain"] = thresholds
    files = {CONFIG_FILE: serialize_json(config), ONNX_FILE: onnx_model, **inputs.create_onnx_files()}
    if script := inputs.create_onnx_script():
        files[PREPROCESS_FILE] = generate_script(script)
    check_files_absent(directory, files)
    write_files(directory, files)


def run_onnx(onnx_model: bytes, onnx_inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Run a serialized model with onnxruntime on the CPU, and return all its outputs."""
    import onnxruntime

    return onnxruntime.InferenceSession(onnx_model, providers=["CPUExecutionProvider"]).run(None, onnx_inputs)


def _convert_model(
    trained_model: TrainedModel, batch: PyTree, onnx_inputs: dict[str, np.ndarray], output_name: str
) -> bytes:
    """Return the graph from decoded examples like `batch` to calibrated predictions, for any batch size."""
    from flaxtune.export.onnx_conversion import convert_to_onnx

    task = trained_model.model_spec.task
    inputs = trained_model.model_spec.inputs.disable_augmentation()
    module = trained_model.create_module(calibrated=False)
    scale = np.array(trained_model.best_checkpoint.calibration.scale, np.float32)
    shift = np.array(trained_model.best_checkpoint.calibration.shift, np.float32)

    def compute_predictions(*leaves: jax.Array) -> PyTree:
        traced_batch = jax.tree.unflatten(jax.tree.structure(batch), leaves)
        identity_draws = jnp.asarray(inputs.draws(0, np.arange(1), None))
        outputs = module(inputs.prepare(traced_batch, identity_draws, np.float32))
        return task.activation(outputs * scale + shift if task.outputs else outputs)

    dynamic_axes = jax.export.symbolic_shape("batch, tokens" if inputs.varies_in_length else "batch")
    input_specs = {
        name: jax.ShapeDtypeStruct((*dynamic_axes, *array.shape[len(dynamic_axes) :]), array.dtype)
        for name, array in onnx_inputs.items()
    }
    return convert_to_onnx(compute_predictions, input_specs, output_name)


def _verify_outputs(trained_model: TrainedModel, batch: PyTree, onnx_outputs: list[np.ndarray]) -> None:
    """Raise unless `onnx_outputs` are close to the run's predictions for `batch`."""
    predictions = trained_model.compute_predictions(trained_model.run_batch(batch).values)
    is_probability = trained_model.model_spec.task.gives_probabilities
    output_scale = (
        1 if is_probability else np.array(trained_model.best_checkpoint.calibration.scale, np.float32)
    )
    for expected, actual in zip(jax.tree.leaves(predictions), onnx_outputs, strict=True):
        if not np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE * output_scale):
            difference = np.abs(actual - expected).max()
            raise InputError(
                f"The ONNX graph differs from the run by {difference:.2g}, so nothing was written."
            )


def _find_confidence_thresholds(trained_model: TrainedModel) -> dict[str, float]:
    """Return the threshold for each of `TARGET_ACCURACIES` that the run's validation data can determine."""
    thresholds = {}
    for accuracy in TARGET_ACCURACIES:
        with contextlib.suppress(InputError):
            abstention_model = read_abstention_model(trained_model.directory.path)
            thresholds[str(accuracy)] = abstention_model.find_confidence_threshold(accuracy)
    return thresholds
