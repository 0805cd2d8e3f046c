"""Loading pretrained weights, replacing a model's head, and labeling its parameters by stage.

A stage is one of the submodules that a model applies in sequence.
"""

from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load_file

from flaxtune.core.depth import create_ordered_groups, get_natural_sort_key
from flaxtune.core.labels import Labels, by_depth
from flaxtune.core.paths import PyTree
from flaxtune.core.presets import ADAPTER_GROUP
from flaxtune.data.settings import Size
from flaxtune.errors import InputError
from flaxtune.models.families.base import Family, Tensors
from flaxtune.models.hub import CONFIG_FILE, WEIGHTS_FILE, read_json
from flaxtune.models.layers import Head
from flaxtune.models.pretrained_config import Card, download_model, read_card
from flaxtune.models.provenance import get_child_names, has_definition_order, set_origin
from flaxtune.models.stages import get_linear_head, get_stage_names, has_stages
from flaxtune.models.text_config import TextCard
from flaxtune.models.weight_mapping import get_tensor_names, get_torch_view, get_weight_variables

_MAX_LISTED_TENSORS = 5  # for each kind of mismatch in an error message


def load_pretrained(name: str | Path, image_size: Size | str | None = None) -> tuple[Any, Any]:
    """Load a pretrained model. If its checkpoint has no head, the model's head has zero outputs.

    Args:
        name: a Hugging Face Hub name, or a local directory.
        image_size: the side of a square input, or its height and width; by default the pretrained size.

    Returns:
        An NNX module, whose weights are float32 NumPy arrays, and its card, which holds the preprocessing
        settings.

    >>> model, card = load_pretrained("timm/resnet18.tv_in1k", image_size=64)
    >>> card.size, card.mean
    (64, (0.485, 0.456, 0.406))
    """
    directory = download_model(name)
    checkpoint_card = read_card(directory)
    card = checkpoint_card.resized(image_size)
    tensors = card.architecture.select_tensors(_read_tensors(directory), card.naming)
    for prefix, subdirectory in card.module_directories.items():
        tensors |= {prefix + key: tensor for key, tensor in _read_tensors(directory / subdirectory).items()}
    (head_bias_name,) = get_tensor_names("head.bias", card.architecture, card.naming)
    output_count = tensors[head_bias_name].size if head_bias_name in tensors else 0
    model = card.architecture.build(output_count)
    if mismatches := _assign_tensors(model, tensors, card, checkpoint_card.checkpoint_architecture):
        lines = [
            f"The weights of {name} do not match its config:",
            *mismatches,
            "Use a config and weights from the same model.",
        ]
        raise InputError("\n".join(lines))
    set_origin(model, directory)
    return model, card


def convert_architecture(model: Any, source: Family, target: Family) -> Any:
    """Return a copy of `model` converted from `source` to `target`, which differ only in image size."""
    converted_model = target.build(model.head.out_features)
    source_variables = get_weight_variables(model)
    for path, variable in get_weight_variables(converted_model).items():
        variable.set_value(target.adapt_tensor(path, np.asarray(source_variables[path][...]), source))
    return converted_model


def replace_head(model: nnx.Module, classes: int, dropout: float = 0.0, seed: int = 0) -> None:
    """Replace `model.head` with a randomly initialized linear layer, in place.

    Args:
        model: a model from `load_pretrained`.
        classes: the number of outputs.
        dropout: the dropout probability on the head's input during training.
        seed: the seed of the head's initial weights and of its dropout.

    >>> model, card = load_pretrained("timm/resnet18.tv_in1k", image_size=64)
    >>> replace_head(model, classes=3)
    >>> model.head.kernel.shape
    (512, 3)
    """
    in_features = getattr(getattr(model, "head", None), "in_features", None)
    if in_features is None:
        raise InputError(
            f"{type(model).__name__} has no `head` to replace. Assign an nnx.Linear classifier to `head`."
        )
    model.head = Head(in_features, classes, dropout=dropout, seed=seed)  # type: ignore[attr-defined]


def copy_without_calibration(model: nnx.Module) -> nnx.Module:
    """Return a copy of `model` whose head applies no calibration.

    The head of `run.model` includes that run's calibration, and a new run fits its calibration separately.
    """
    model_copy = nnx.clone(model)
    if isinstance(head := get_linear_head(model_copy), Head):
        head.scale = (1.0,)
        head.shift = (0.0,)
    return model_copy


def depth_labels(model: nnx.Module) -> Labels:
    """Return a label function that groups a model's parameters by stage.

    Args:
        model: an NNX module. If it has no `stages`, its children are the stages, in definition order.
            `nnx.merge` and `nnx.clone` lose that order, and a preset then raises: use `infer_labels`.

    Returns:
        A label function, with a group for each stage that has parameters.

    >>> model, card = load_pretrained("timm/resnet18.tv_in1k", image_size=64)
    >>> depth_labels(model).groups(nnx.state(model, nnx.Param))
    ('stem', 'layer1', 'layer2', 'layer3', 'layer4', 'head')
    """
    names = list_parameterized_stages(model)
    if has_stages(model) or has_definition_order(model):
        return by_depth(names)
    sorted_names = sorted(names, key=lambda name: (name == "head", get_natural_sort_key(name)))
    return _UnorderedLabels(by_depth(sorted_names).rules)


class _UnorderedLabels(Labels):
    """Labels of children whose depth order is unknown, except that adapters are first and "head" is last."""

    def groups(self, params: PyTree) -> tuple[str, ...]:
        groups = super().groups(params)
        known_depths = {ADAPTER_GROUP: 0, "head": 2}
        return create_ordered_groups(groups, {group: known_depths.get(group, 1) for group in groups})


def list_parameterized_stages(model: nnx.Module) -> list[str]:
    """Return the names of the stages that have parameters. Without `stages`, use the children of `model`."""
    paths = ["/".join(map(str, path)) + "/" for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))]
    names = get_stage_names(model) if has_stages(model) else get_child_names(model)
    return [name for name in names if any(path.startswith(f"{name}/") for path in paths)]


def _read_tensors(directory: Path) -> Tensors:
    weights_path = directory / WEIGHTS_FILE
    if not weights_path.is_file():
        pickles = sorted(path.name for path in directory.iterdir() if path.suffix in (".bin", ".pt", ".pth"))
        hint = f" It has {pickles[0]}, but a pickle can run code, so it is never read." if pickles else ""
        raise InputError(
            f"{directory} has no {WEIGHTS_FILE}.{hint} Save the weights there as one safetensors file."
        )
    # In a model with a head, transformers prefixes the backbone's tensor names with the model type.
    # XLM-RoBERTa uses RoBERTa's prefix.
    prefix = read_json(directory / CONFIG_FILE).get("model_type", "").removeprefix("xlm-") + "."
    try:
        return {name.removeprefix(prefix): tensor for name, tensor in load_file(weights_path).items()}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read the weights in {weights_path.resolve()} ({error}). "
            "If the file is truncated or corrupt, delete it, and download or save it again."
        ) from None


def _assign_tensors(model: nnx.Module, tensors: Tensors, card: Card | TextCard, source: Family) -> list[str]:
    """Copy `tensors` into the arrays of `model`, and return one message line for each kind of mismatch.

    Each tensor is removed from `tensors` when it is copied, which frees its memory. `source` is the
    architecture that the tensors were saved from.
    """
    missing = []
    incompatible = []
    for path, variable in get_weight_variables(model).items():
        names = get_tensor_names(path, card.architecture, card.naming)
        destinations = np.split(get_torch_view(path, variable.get_value()), len(names))
        for name, destination in zip(names, destinations, strict=True):
            tensor = tensors.pop(name, None)
            if tensor is None:
                if destination.size:  # a head with zero outputs needs no tensor
                    missing.append(name)
                continue
            tensor = card.architecture.adapt_tensor(path, tensor, source)
            if tensor.shape != destination.shape:
                incompatible.append(f"{name} is {tensor.shape}, not {destination.shape}")
            elif tensor.dtype.kind in "iub":
                incompatible.append(f"{name} is {tensor.dtype}, not floating point")
            else:
                destination[...] = tensor
    unexpected = [name for name in tensors if not name.endswith(".num_batches_tracked")]
    mismatches = {"missing": missing, "unexpected": unexpected, "incompatible": incompatible}
    return [_format_mismatches(kind, entries) for kind, entries in mismatches.items() if entries]


def _format_mismatches(kind: str, entries: list[str]) -> str:
    ellipsis = "; ..." if len(entries) > _MAX_LISTED_TENSORS else ""
    return f"  {len(entries)} {kind}: {'; '.join(entries[:_MAX_LISTED_TENSORS])}{ellipsis}"
