"""Converting a JAX function to ONNX by interpreting its jaxpr, so that no model is implemented twice."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from flaxtune.errors import InputError
from flaxtune.export.onnx_graph import GraphBuilder, Value, get_tensor_type
from flaxtune.export.onnx_rules import RULES
from flaxtune.ops.backend import use_native_kernels

# The primitives that only call a nested jaxpr, and the parameter that holds it.
_CALL_PRIMITIVES = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}


def convert_to_onnx(
    function: Callable[..., Any], input_specs: dict[str, jax.ShapeDtypeStruct], output_name: str
) -> bytes:
    """Return `function` as a serialized ONNX model.

    Args:
        function: it takes one array for each of `input_specs`, in order.
        input_specs: the graph's inputs by name. Their shapes may have symbols of `jax.export`.
        output_name: the name of the first output. Further ones get the suffixes `_1`, `_2`, and so on.
    """
    graph = GraphBuilder()
    jax_specs = []
    arguments = []
    for name, spec in input_specs.items():
        jax_dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
        jax_specs.append(jax.ShapeDtypeStruct(spec.shape, jax_dtype))
        graph_input = graph.add_input(name, spec.dtype, spec.shape)
        arguments.append(graph.add_node("Cast", graph_input, to=get_tensor_type(jax_dtype)))
    with use_native_kernels(True):
        try:
            closed_jaxpr = jax.make_jaxpr(function)(*jax_specs)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"The module cannot be traced with a symbolic batch size ({cause}). "
                "Use x.shape[0], not len(x)."
            ) from None
    outputs = zip(_lower_jaxpr(graph, closed_jaxpr, arguments), closed_jaxpr.out_avals, strict=True)
    return graph.serialize_model(
        {f"{output_name}_{index}" if index else output_name: output for index, output in enumerate(outputs)}
    )


def _lower_jaxpr(graph: GraphBuilder, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    """Add the equations of an open or closed `jaxpr` to `graph`, and return its outputs."""
    constants = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    environment: dict[Any, Any] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True)
    )

    def read_variable(variable: Any) -> Value:
        value = variable.val if isinstance(variable, Literal) else environment[variable]
        return value if isinstance(value, str) else np.asarray(value, variable.aval.dtype)

    for equation in jaxpr.eqns:
        result = _lower_equation(graph, equation, list(map(read_variable, equation.invars)))
        outputs = result if equation.primitive.multiple_results else [result]
        environment |= zip(equation.outvars, outputs, strict=True)
    return list(map(read_variable, jaxpr.outvars))


def _lower_equation(graph: GraphBuilder, equation: JaxprEqn, inputs: list[Value]) -> Any:
    """Add `equation` to `graph`, or fold it if it is constant, and return its output or outputs."""
    name = equation.primitive.name
    if name in _CALL_PRIMITIVES:
        return _lower_jaxpr(graph, equation.params[_CALL_PRIMITIVES[name]], inputs)
    if name not in RULES:
        raise _create_unsupported_error(f"the JAX primitive {name!r}")
    if _is_constant(equation, inputs):
        return equation.primitive.bind(*inputs, **equation.params)
    try:
        return RULES[name](graph, equation, *inputs)
    except NotImplementedError:
        raise _create_unsupported_error(f"a variant of the JAX primitive {name!r}") from None


def _is_constant(equation: Any, inputs: list[Value]) -> bool:
    """Return whether the equation depends on no graph input and on no symbolic dimension."""
    if equation.primitive.name == "dim_as_value" or any(isinstance(value, str) for value in inputs):
        return False
    dimensions = [dimension for variable in equation.outvars for dimension in variable.aval.shape]
    return not any(map(jax.export.is_symbolic_dim, dimensions))


def _create_unsupported_error(operation: str) -> InputError:
    return InputError(
        f"The module uses {operation}, which the ONNX export does not support. Write that step with other "
        "operations, or save `run.model` with Orbax."
    )
