"""A builder of ONNX graphs whose shapes may have symbolic dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from flaxtune.errors import InputError

OPSET_VERSION = 18
IR_VERSION = 8
MAX_CONSTANT_BYTES = 2**31 - 2**24  # a protobuf message is limited to 2 GiB

type Value = str | np.ndarray  # the name of a tensor in the graph, or a constant


def get_tensor_type(dtype: Any) -> int:
    """Return ONNX's code for the NumPy `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """Collects inputs, nodes and constants. A dimension is an integer or a symbol of `jax.export`."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._symbol_sources: dict[str, tuple[str, int]] = {}  # symbol -> (input name, axis)

    def add_input(self, name: str, dtype: Any, shape: Sequence[Any]) -> str:
        """Declare a graph input, and return its name."""
        self._inputs.append(_create_value_info(name, dtype, shape))
        self._symbol_sources |= {
            str(dimension): (name, axis) for axis, dimension in enumerate(shape) if not _is_static(dimension)
        }
        return name

    def add_node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Append a node with one output, and return that output's name."""
        output_name = f"{operator}_{len(self._nodes)}"
        input_names = [self._register_value(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_shape(self, dimensions: Sequence[Any]) -> Value:
        """Return an int64 vector of `dimensions`, each of which may be a product of integers and symbols."""
        if all(map(_is_static, dimensions)):
            return np.array(dimensions, np.int64)
        return self.add_node("Concat", *map(self._add_dimension, dimensions), axis=0)

    def add_reshape(self, x: Value, shape: Sequence[Any]) -> str:
        """Return `x` reshaped to `shape`."""
        symbolic_count = sum(not _is_static(dimension) for dimension in shape)
        if symbolic_count == 1:  # a constant shape lets a runtime fuse more nodes
            shape = [dimension if _is_static(dimension) else -1 for dimension in shape]
        return self.add_node("Reshape", x, self.add_shape(shape))

    def add_transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        """Return `x` with its axes permuted. A constant or an identity permutation adds no node."""
        if list(permutation) == sorted(permutation):
            return x
        if isinstance(x, str):
            return self.add_node("Transpose", x, perm=list(permutation))
        return x.transpose(permutation)

    def serialize_model(self, outputs: dict[str, tuple[Value, Any]]) -> bytes:
        """Return the ONNX model without dead nodes. `outputs` maps each name to its value and its aval."""
        if sum(len(constant.raw_data) for constant in self._constants) > MAX_CONSTANT_BYTES:
            raise InputError("This model has over 2 GB of weights, which is the limit of one ONNX file.")
        output_nodes = [
            helper.make_node("Identity", [self._register_value(value)], [name])
            for name, (value, _) in outputs.items()
        ]
        output_infos = [
            _create_value_info(name, aval.dtype, aval.shape) for name, (_, aval) in outputs.items()
        ]
        all_nodes = [*self._nodes, *output_nodes]
        live_names = _find_live_names(all_nodes, set(outputs))
        nodes = [node for node in all_nodes if node.output[0] in live_names]
        constants = [constant for constant in self._constants if constant.name in live_names]
        graph = helper.make_graph(nodes, "flaxtune", self._inputs, output_infos, constants)
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()

    def _register_value(self, value: Value) -> str:
        """Return the name of `value`. A constant is added as an initializer."""
        if isinstance(value, str):
            return value
        name = f"constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _add_dimension(self, dimension: Any) -> Value:
        """Return `dimension` as an int64 vector of length 1."""
        factors = str(dimension).split("*")
        symbols = [factor for factor in factors if not factor.lstrip("-").isdigit()]
        coefficient = math.prod(int(factor) for factor in factors if factor not in symbols)
        product: Value = np.array([coefficient], np.int64)
        for symbol in symbols:
            if symbol not in self._symbol_sources:
                raise InputError(
                    f"The module creates an array with the dimension {dimension}, which the ONNX export does "
                    "not support: a dimension must be a product of integers and input dimensions."
                )
            input_name, axis = self._symbol_sources[symbol]
            symbol_value = self.add_node("Shape", input_name, start=axis, end=axis + 1)
            product = self.add_node("Mul", product, symbol_value)
        return product


def _find_live_names(nodes: Sequence[onnx.NodeProto], output_names: set[str]) -> set[str]:
    """Return the names of the tensors that the outputs depend on. onnxruntime would also run dead nodes."""
    live_names = set(output_names)
    for node in reversed(nodes):
        if node.output[0] in live_names:
            live_names.update(node.input)
    return live_names


def _is_static(dimension: Any) -> bool:
    return isinstance(dimension, int | np.integer)


def _create_value_info(name: str, dtype: Any, shape: Sequence[Any]) -> onnx.ValueInfoProto:
    dimensions = [int(dimension) if _is_static(dimension) else str(dimension) for dimension in shape]
    return helper.make_tensor_value_info(name, get_tensor_type(dtype), dimensions)
