"""Lowering rules from JAX primitives to ONNX nodes.

A rule takes the graph builder, the jaxpr equation and the values of its inputs, and returns the output value.
It raises NotImplementedError for parameters of its primitive that it does not support.
"""

import string
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from flaxtune.export.onnx_graph import GraphBuilder, Value, get_tensor_type

type Rule = Callable[..., Any]

# The primitives that map to one ONNX operator with the same inputs.
_ELEMENTWISE_OPERATORS = {
    **{name: name.title() for name in ("abs", "add", "and", "cos", "div", "erf", "exp", "log", "min", "mul")},
    **{name: name.title() for name in ("neg", "not", "or", "pow", "sign", "sin", "sqrt", "sub", "tanh")},
    "add_any": "Add",
    "copy": "Identity",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "stop_gradient": "Identity",
}


def _get_input_aval(equation: JaxprEqn, index: int = 0) -> Any:
    return equation.invars[index].aval


def _get_output_aval(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def _create_scalar(equation: JaxprEqn, value: float) -> np.ndarray:
    """Return `value` as a constant of the equation's output dtype."""
    return np.array(value, _get_output_aval(equation).dtype)


def _add_dimension_value(graph: GraphBuilder, equation: JaxprEqn, dimension: Any) -> Value:
    """Return a possibly symbolic `dimension` as a scalar of the equation's output dtype."""
    scalar = graph.add_node("Squeeze", graph.add_shape([dimension]))
    return graph.add_node("Cast", scalar, to=get_tensor_type(_get_output_aval(equation).dtype))


def _convert_padding(padding: Any) -> list[int]:
    """Convert JAX's (low, high) pairs to ONNX's layout: all low values, then all high values."""
    return [int(pair[side]) for side in range(2) for pair in padding]


def _lower_elementwise(graph: GraphBuilder, equation: JaxprEqn, *inputs: Value) -> Value:
    return graph.add_node(_ELEMENTWISE_OPERATORS[equation.primitive.name], *inputs)


def _lower_max(graph: GraphBuilder, equation: JaxprEqn, x: Value, y: Value) -> Value:
    is_relu = isinstance(y, np.ndarray) and y.shape == () and y.dtype == np.float32 and y == 0
    return graph.add_node("Relu", x) if is_relu else graph.add_node("Max", x, y)


def _lower_select(graph: GraphBuilder, equation: JaxprEqn, condition: Value, *cases: Value) -> Value:
    if _get_input_aval(equation).dtype != bool:
        raise NotImplementedError
    return graph.add_node("Where", condition, cases[1], cases[0])


def _lower_reduction(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    axes = equation.params["axes"]
    if not axes:
        return x
    operator = equation.primitive.name.title().replace("_", "")
    return graph.add_node(operator, x, np.array(axes, np.int64), keepdims=0)


def _lower_reshape(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    if permutation := equation.params["dimensions"]:
        x = graph.add_transpose(x, permutation)
    return graph.add_reshape(x, _get_output_aval(equation).shape)


def _lower_squeeze(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    return graph.add_node("Squeeze", x, np.array(equation.params["dimensions"], np.int64))


def _lower_broadcast(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    shape = equation.params["shape"]
    input_axes = equation.params["broadcast_dimensions"]
    input_sizes = dict(zip(input_axes, _get_input_aval(equation).shape, strict=True))
    if new_axes := [axis for axis in range(len(shape)) if axis not in input_axes]:
        x = graph.add_node("Unsqueeze", x, np.array(new_axes, np.int64))
    repeats = [1 if input_sizes.get(axis, 1) == size else size for axis, size in enumerate(shape)]
    if all(count == 1 for count in repeats):
        return x
    return graph.add_node("Expand", x, graph.add_shape(repeats))


def _lower_slice(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    starts = equation.params["start_indices"]
    ends = equation.params["limit_indices"]
    axes = range(len(starts))
    steps = equation.params["strides"] or [1] * len(starts)
    return graph.add_node("Slice", x, *map(graph.add_shape, (starts, ends, axes, steps)))


def _lower_split(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> list[Value]:
    axis = equation.params["axis"]
    ends = np.cumsum(equation.params["sizes"])
    starts = ends - equation.params["sizes"]
    return [
        graph.add_node("Slice", x, *map(graph.add_shape, ([start], [end], [axis])))
        for start, end in zip(starts, ends, strict=True)
    ]


def _lower_iota(graph: GraphBuilder, equation: JaxprEqn) -> Value:
    shape = equation.params["shape"]
    if len(shape) != 1:
        raise NotImplementedError
    limit = _add_dimension_value(graph, equation, shape[0])
    return graph.add_node("Range", _create_scalar(equation, 0), limit, _create_scalar(equation, 1))


def _lower_stack(graph: GraphBuilder, equation: JaxprEqn, *inputs: Value) -> Value:
    axis = equation.params["axis"]
    expanded_inputs = [graph.add_node("Unsqueeze", x, np.array([axis], np.int64)) for x in inputs]
    return graph.add_node("Concat", *expanded_inputs, axis=axis)


def _lower_gather(graph: GraphBuilder, equation: JaxprEqn, x: Value, indices: Value) -> Value:
    """Lower the gathers of basic indexing (one constant slice) and of `jnp.take` along one axis."""
    dimension_numbers = equation.params["dimension_numbers"]
    indexed_axes = dimension_numbers.start_index_map
    if isinstance(indices, np.ndarray) and indices.ndim == 1:
        start_by_axis = dict(zip(indexed_axes, indices.tolist(), strict=True))
        return _lower_constant_gather(graph, equation, x, start_by_axis)
    if len(indexed_axes) != 1 or dimension_numbers.collapsed_slice_dims != indexed_axes:
        raise NotImplementedError
    (axis,) = indexed_axes
    shape = _get_input_aval(equation).shape
    index_rank = _get_input_aval(equation, 1).ndim - 1
    take_slice_sizes = (*shape[:axis], 1, *shape[axis + 1 :])
    take_offset_dims = (*range(axis), *range(axis + index_rank, len(shape) - 1 + index_rank))
    if (
        equation.params["slice_sizes"] != take_slice_sizes
        or dimension_numbers.offset_dims != take_offset_dims
    ):
        raise NotImplementedError
    squeezed_indices = graph.add_node("Squeeze", indices, np.array([-1], np.int64))
    return graph.add_node("Gather", x, squeezed_indices, axis=axis)


def _lower_constant_gather(
    graph: GraphBuilder, equation: JaxprEqn, x: Value, start_by_axis: dict[int, int]
) -> Value:
    sizes = equation.params["slice_sizes"]
    starts = [start_by_axis.get(axis, 0) for axis in range(len(sizes))]
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    sliced = graph.add_node("Slice", x, *map(graph.add_shape, (starts, ends)))
    return graph.add_reshape(sliced, _get_output_aval(equation).shape)


def _lower_dot(graph: GraphBuilder, equation: JaxprEqn, x: Value, y: Value) -> Value:
    """Lower to MatMul where its shape rules allow, and otherwise to Einsum."""
    (x_contracted, y_contracted), (x_batch, y_batch) = equation.params["dimension_numbers"]
    x_rank = _get_input_aval(equation, 0).ndim
    y_rank = _get_input_aval(equation, 1).ndim
    x_free = [axis for axis in range(x_rank) if axis not in (*x_contracted, *x_batch)]
    y_free = [axis for axis in range(y_rank) if axis not in (*y_contracted, *y_batch)]
    if len(x_contracted) == len(y_free) == 1 and (len(x_free) == 1 or not x_batch):
        left = graph.add_transpose(x, [*x_batch, *x_free, *x_contracted])
        right = graph.add_transpose(y, [*y_batch, *y_contracted, *y_free])
        return graph.add_node("MatMul", left, right)
    x_labels = string.ascii_lowercase[:x_rank]
    y_labels = list(string.ascii_lowercase[x_rank : x_rank + y_rank])
    for x_axis, y_axis in zip((*x_contracted, *x_batch), (*y_contracted, *y_batch), strict=True):
        y_labels[y_axis] = x_labels[x_axis]
    output_labels = [x_labels[axis] for axis in (*x_batch, *x_free)] + [y_labels[axis] for axis in y_free]
    return graph.add_node(
        "Einsum", x, y, equation=f"{x_labels},{''.join(y_labels)}->{''.join(output_labels)}"
    )


def _lower_convolution(graph: GraphBuilder, equation: JaxprEqn, x: Value, kernel: Value) -> Value:
    params = equation.params
    if set(params["lhs_dilation"]) - {1} or params["batch_group_count"] > 1:
        raise NotImplementedError
    input_layout, kernel_layout, output_layout = params["dimension_numbers"]
    y = graph.add_node(
        "Conv",
        graph.add_transpose(x, input_layout),
        graph.add_transpose(kernel, kernel_layout),
        strides=params["window_strides"],
        pads=_convert_padding(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.add_transpose(y, np.argsort(output_layout).tolist())


def _lower_pooling(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    """Lower a max or sum window over the spatial axes of a channels-last array."""
    params = equation.params
    window = params["window_dimensions"]
    if {window[0], window[-1], *params["base_dilation"], *params["window_dilation"]} != {1}:
        raise NotImplementedError
    channels_first = [0, len(window) - 1, *range(1, len(window) - 1)]
    x = graph.add_transpose(x, channels_first)
    attributes = {
        "kernel_shape": window[1:-1],
        "strides": params["window_strides"][1:-1],
        "pads": _convert_padding(params["padding"][1:-1]),
    }
    if equation.primitive.name == "reduce_window_max":
        y = graph.add_node("MaxPool", x, **attributes)
    else:
        means = graph.add_node("AveragePool", x, count_include_pad=1, **attributes)
        y = graph.add_node("Mul", means, _create_scalar(equation, np.prod(window)))
    return graph.add_transpose(y, np.argsort(channels_first).tolist())


def _lower_concatenate(graph: GraphBuilder, equation: JaxprEqn, *inputs: Value) -> Value:
    return graph.add_node("Concat", *inputs, axis=equation.params["dimension"])


def _lower_cast(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    return graph.add_node("Cast", x, to=get_tensor_type(equation.params["new_dtype"]))


def _lower_erfc(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    return graph.add_node("Sub", _create_scalar(equation, 1), graph.add_node("Erf", x))


def _lower_log1p(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    return graph.add_node("Log", graph.add_node("Add", _create_scalar(equation, 1), x))


def _lower_integer_power(graph: GraphBuilder, equation: JaxprEqn, x: Value) -> Value:
    return graph.add_node("Pow", x, _create_scalar(equation, equation.params["y"]))


RULES: dict[str, Rule] = dict.fromkeys(_ELEMENTWISE_OPERATORS, _lower_elementwise) | {
    "broadcast_in_dim": _lower_broadcast,
    "concatenate": _lower_concatenate,
    "conv_general_dilated": _lower_convolution,
    "convert_element_type": _lower_cast,
    "dim_as_value": lambda graph, equation: _add_dimension_value(graph, equation, equation.params["dim"]),
    "dot_general": _lower_dot,
    "erfc": _lower_erfc,
    "gather": _lower_gather,
    "integer_pow": _lower_integer_power,
    "iota": _lower_iota,
    "log1p": _lower_log1p,
    "max": _lower_max,
    "ne": lambda graph, equation, x, y: graph.add_node("Not", graph.add_node("Equal", x, y)),
    "reduce_max": _lower_reduction,
    "reduce_min": _lower_reduction,
    "reduce_sum": _lower_reduction,
    "reduce_window_max": _lower_pooling,
    "reduce_window_sum": _lower_pooling,
    "reshape": _lower_reshape,
    "rsqrt": lambda graph, equation, x: graph.add_node("Reciprocal", graph.add_node("Sqrt", x)),
    "select_n": _lower_select,
    "slice": _lower_slice,
    "split": _lower_split,
    "square": lambda graph, equation, x: graph.add_node("Mul", x, x),
    "squeeze": _lower_squeeze,
    "stack": _lower_stack,
    "transpose": lambda graph, equation, x: graph.add_transpose(x, equation.params["permutation"]),
}
