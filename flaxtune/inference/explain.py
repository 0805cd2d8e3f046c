"""Occlusion sensitivity maps: how much an output drops when each patch of an image is masked."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from flaxtune.errors import InputError, format_close_matches
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.system.atomic_files import atomic_write

GRID_SIZE = 10  # cells along each side of the image
PATCH_SIZE = 3  # cells along each side of the occluding patch
_BATCH_SIZE = 16
_MIN_OVERLAY_HEIGHT = 256
_HIGHLIGHT_COLOR = np.array([255, 90, 0])


class Explanation(NamedTuple):
    """The occlusion sensitivity map of one image."""

    path: str  # the image's path, or its index if it was an array
    label: str  # the name of the output that is explained
    heat: np.ndarray  # [height, width] at the run's image size, from 0 to 1
    file: Path | None  # the overlay image, if one was written


def explain_images(
    trained_model: TrainedModel, images: Any, output_directory: Path | None, label: str | None
) -> Iterator[Explanation]:
    """Yield an explanation of each image. See `Run.explain` for the arguments."""
    task = trained_model.model_spec.task
    inputs = trained_model.model_spec.inputs
    if not inputs.supports_occlusion or not task.outputs:
        raise InputError("explain needs a run on images whose task has named outputs, such as classes.")
    if label is not None and label not in task.outputs:
        raise InputError(
            f"The model has no output {label!r}. The nearest are {format_close_matches(label, task.outputs)}."
        )
    for (name,), (image,) in inputs.iterate_batches(images, 1):
        baseline_outputs = _compute_calibrated_outputs(trained_model, image[None])[0]
        default_index = int(baseline_outputs.argmax()) if task.gives_probabilities else 0
        output_index = default_index if label is None else task.outputs.index(label)
        heat_map = _compute_heat_map(trained_model, image, baseline_outputs, output_index)
        file = output_directory and _write_overlay(overlay_heat_map(image, heat_map), output_directory, name)
        yield Explanation(name, task.outputs[output_index], heat_map, file)


def overlay_heat_map(image: np.ndarray, heat_map: np.ndarray) -> Image.Image:
    """Return `image` beside a grayscale copy that is tinted where `heat_map` nears 1, upscaled if small."""
    intensity = heat_map[..., None] ** 2
    background = (1 - 0.75 * intensity) * 0.7 * image.mean(2, keepdims=True)
    tinted = background + 0.75 * intensity * _HIGHLIGHT_COLOR
    overlay = Image.fromarray(np.concatenate([image, tinted.astype(np.uint8)], axis=1))
    zoom = math.ceil(_MIN_OVERLAY_HEIGHT / overlay.height)
    return overlay.resize((zoom * overlay.width, zoom * overlay.height))


def _compute_calibrated_outputs(trained_model: TrainedModel, images: np.ndarray) -> np.ndarray:
    return trained_model.best_checkpoint.calibration.apply(
        trained_model.run_batch(images, _BATCH_SIZE).values
    )


def _create_patch_masks() -> np.ndarray:
    """Return a boolean array [patches, GRID_SIZE, GRID_SIZE] of the cells that each patch occludes.

    Patches extend past the edges, so that every cell is occluded equally often.
    """
    cells = np.arange(GRID_SIZE)
    starts = np.arange(1 - PATCH_SIZE, GRID_SIZE)[:, None]
    spans = (starts <= cells) & (cells < starts + PATCH_SIZE)
    return np.array([np.outer(rows, columns) for rows, columns in itertools.product(spans, spans)])


def _compute_heat_map(
    trained_model: TrainedModel, image: np.ndarray, baseline_outputs: np.ndarray, output_index: int
) -> np.ndarray:
    """Return the sensitivity of one output to each pixel, as [height, width] scaled to a maximum of 1."""
    task = trained_model.model_spec.task
    height, width = image.shape[:2]
    cell_rows = np.arange(height) * GRID_SIZE // height
    cell_columns = np.arange(width) * GRID_SIZE // width
    fill_color = np.median(image, axis=(0, 1)).astype(np.uint8)
    patch_masks = _create_patch_masks()
    occluded_outputs = []
    for start in range(0, len(patch_masks), _BATCH_SIZE):
        pixel_masks = patch_masks[start : start + _BATCH_SIZE, cell_rows][:, :, cell_columns, None]
        occluded_images = np.where(pixel_masks, fill_color, image)
        occluded_outputs.append(_compute_calibrated_outputs(trained_model, occluded_images))
    drops = baseline_outputs - np.concatenate(occluded_outputs)
    if task.is_single_label:  # softmax depends only on the differences between logits
        drops -= drops.mean(1, keepdims=True)
    patch_scores = drops[:, output_index] if task.gives_probabilities else np.abs(drops[:, output_index])
    cell_scores = np.tensordot(patch_scores, patch_masks, 1).astype(np.float32)
    upsampled = Image.fromarray(cell_scores).resize((width, height), Image.Resampling.BICUBIC)
    heat_map = np.asarray(upsampled).clip(0)
    return heat_map / (heat_map.max() or 1)


def _write_overlay(overlay: Image.Image, directory: Path, image_name: str) -> Path:
    """Write `overlay` to the first unused one of NAME-heat.png, NAME-heat-2.png, and so on."""
    directory.mkdir(parents=True, exist_ok=True)
    stem = f"{Path(image_name).stem}-heat"
    file = directory / f"{stem}.png"
    suffixes = itertools.count(2)
    while file.exists():
        file = directory / f"{stem}-{next(suffixes)}.png"
    with atomic_write(file) as temporary_path:
        overlay.save(temporary_path, "PNG")
    return file
