"""The mapping between NNX variables and PyTorch tensor names and layouts, for loading and for export."""

import re
from typing import Any

import numpy as np
from flax import nnx

from flaxtune.models.families.base import Family, RenameRules, TensorNaming, Tensors
from flaxtune.models.layers import Head

_LEAF_NAME_RULES: RenameRules = {r"\.(kernel|scale)$": ".weight", r"\.(mean|var)$": r".running_\1"}
_QKV_NAMES = ("query", "key", "value")


def get_weight_variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Return the parameters and batch statistics of `model` by dotted path, without copying them."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param | nnx.BatchStat)
    }


def get_tensor_names(path: str, architecture: Family, naming: TensorNaming) -> list[str]:
    """Return the names of the tensors that, concatenated on their first axis, form the variable at `path`.

    A fused attention projection has three. Its rule contains "{0}" in place of "query", "key" and "value",
    or "{0[0]}" in place of their first letters. Any other variable has one.
    """
    name = path
    for pattern, replacement in (_LEAF_NAME_RULES | architecture.get_tensor_rules(naming)).items():
        name = re.sub(pattern, replacement, name)
    return [name.format(projection) for projection in _QKV_NAMES] if "{0" in name else [name]


def get_torch_view(path: str, array: np.ndarray) -> np.ndarray:
    """Return a view of the variable at `path` in PyTorch's axis order: (out, in, ...) for a kernel."""
    return np.moveaxis(array, (-1, -2), (0, 1)) if path.endswith(".kernel") else array


def get_calibrated_weights(model: Any) -> Tensors:
    """Return the float32 arrays of `model` by dotted path, with the calibration folded into the head."""
    arrays = {
        path: np.asarray(variable[...], np.float32) for path, variable in get_weight_variables(model).items()
    }
    if isinstance(model.head, Head):
        scale = np.array(model.head.scale, np.float32)
        shift = np.array(model.head.shift, np.float32)
        arrays["head.kernel"] = arrays["head.kernel"] * scale
        arrays["head.bias"] = arrays["head.bias"] * scale + shift
    return arrays


def convert_to_torch_tensors(arrays: Tensors, architecture: Family, naming: TensorNaming) -> Tensors:
    """Convert `arrays`, keyed by dotted path, to the tensor names and layouts of the library `naming`."""
    tensors: Tensors = {}
    for path, array in arrays.items():
        names = get_tensor_names(path, architecture, naming)
        tensors |= zip(names, np.split(get_torch_view(path, array), len(names)), strict=True)
    return tensors
