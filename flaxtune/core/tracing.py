"""Dataflow analysis of a jaxpr, to find where a function first applies each parameter to its inputs."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from flaxtune.core.paths import PyTree

_INSERTION_PRIMITIVES = frozenset({"concatenate", "stack", "dynamic_update_slice", "scatter", "select_n"})
_ADDITION_PRIMITIVES = frozenset({"add", "add_any", "sub", "scatter-add"})
_LOOKUP_PRIMITIVES = frozenset({"gather", "dynamic_slice"})


class FirstUse(NamedTuple):
    """The first operation that combines a parameter with a value that depends on the inputs."""

    op_index: int  # increases in execution order
    primitive: str
    upstream_mask: int  # bit i is set if that input-dependent value also depends on parameter i

    @property
    def is_insertion(self) -> bool:
        """Whether the parameter is inserted into the activations, as a class token is."""
        return self.primitive in _INSERTION_PRIMITIVES

    @property
    def is_additive(self) -> bool:
        """Whether the parameter is inserted into the activations or added to them."""
        return self.is_insertion or self.primitive in _ADDITION_PRIMITIVES


class ScanAxis(NamedTuple):
    """The axis of a parameter that a `jax.lax.scan` iterates over."""

    op_index: int  # identifies the scan
    axis: int
    length: int
    reverse: bool


@dataclasses.dataclass
class ParameterTrace:
    """The result of `trace_parameters`. Parameters are identified by index in `jax.tree.leaves(params)`.

    Attributes:
        first_uses: the first use of each parameter that affects the outputs.
        scans: the scanned axis of each parameter that stacks layers.
        summed_embedding_masks: a bitmask of parameters for each sum of embedding lookups.
        last_matmul_op_index: the last matrix product with a parameter, which may be a tied embedding.
    """

    first_uses: dict[int, FirstUse] = dataclasses.field(default_factory=dict)
    scans: dict[int, ScanAxis] = dataclasses.field(default_factory=dict)
    summed_embedding_masks: list[int] = dataclasses.field(default_factory=list)
    last_matmul_op_index: int = -1


class _Dependencies(NamedTuple):
    """What one variable of a jaxpr depends on."""

    depends_on_inputs: bool = False
    upstream_mask: int = 0  # bit i is set if the variable depends on parameter i
    # For a variable that is independent of the inputs: the axis permutation of each source parameter.
    parameter_axes: Mapping[int, tuple[int, ...]] = {}


def is_array(leaf: Any) -> bool:
    """Return whether `leaf` is an array or a `jax.ShapeDtypeStruct`."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def trace_parameters(
    apply_fn: Callable[..., Any], params: PyTree, inputs: PyTree, constants: PyTree = None
) -> ParameterTrace:
    """Trace `apply_fn(params, inputs, constants)` abstractly. Leaves that are not arrays are static."""
    leaves, treedef = jax.tree.flatten((params, inputs, constants))
    array_indices = [index for index, leaf in enumerate(leaves) if is_array(leaf)]

    def apply_flat(*arrays: jax.Array) -> list[jax.Array]:
        tracers = dict(zip(array_indices, arrays, strict=True))
        all_leaves = [tracers.get(index, leaf) for index, leaf in enumerate(leaves)]
        outputs = apply_fn(*jax.tree.unflatten(treedef, all_leaves))
        return [leaf for leaf in jax.tree.leaves(outputs) if is_array(leaf)]

    parameter_count = len(jax.tree.leaves(params))
    input_end_index = parameter_count + len(jax.tree.leaves(inputs))

    def make_argument(index: int) -> _Dependencies:
        leaf = leaves[index]
        if index < parameter_count:
            return _Dependencies(False, 1 << index, {index: tuple(range(len(leaf.shape)))})
        is_input = index < input_end_index and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return _Dependencies(is_input)

    jaxpr = jax.make_jaxpr(apply_flat)(*(leaves[index] for index in array_indices))
    interpreter = _DependencyInterpreter()
    outputs = interpreter.run_jaxpr(jaxpr, [make_argument(index) for index in array_indices])
    # An output that is independent of the inputs, such as a learned variance, counts as a final addition.
    output_mask = interpreter.run_primitive("add", [*outputs, _Dependencies(True)]).upstream_mask
    trace = interpreter.trace
    trace.first_uses = {index: use for index, use in trace.first_uses.items() if output_mask >> index & 1}
    return trace


class _DependencyInterpreter:
    """Propagates `_Dependencies` through a jaxpr, and records each parameter's first use."""

    def __init__(self) -> None:
        self.trace = ParameterTrace()
        self._op_indices = itertools.count()
        self._embedding_mask = 0  # the parameters whose first use is a lookup

    def run_jaxpr(self, jaxpr: core.Jaxpr, arguments: Sequence[_Dependencies]) -> list[_Dependencies]:
        """Return the dependencies of the outputs of `jaxpr`, given those of its arguments."""
        environment = dict(zip(jaxpr.invars, arguments, strict=True))

        def read_atom(atom: Any) -> _Dependencies:
            return environment.get(atom, _Dependencies()) if isinstance(atom, core.Var) else _Dependencies()

        for equation in jaxpr.eqns:
            results = self._run_equation(equation, [read_atom(atom) for atom in equation.invars])
            environment.update(zip(equation.outvars, results, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def run_primitive(self, primitive: str, operands: Sequence[_Dependencies]) -> _Dependencies:
        """Return the dependencies of a primitive's result, and record the parameters that it uses first."""
        merged = _merge_dependencies(operands)
        if not merged.depends_on_inputs:
            return merged
        op_index = next(self._op_indices)
        first_uses = self.trace.first_uses
        upstream_mask = _merge_masks(
            operand.upstream_mask for operand in operands if operand.depends_on_inputs
        )
        for index in merged.parameter_axes.keys() - first_uses.keys():
            first_uses[index] = FirstUse(op_index, primitive, upstream_mask)
            if primitive in _LOOKUP_PRIMITIVES:
                self._embedding_mask |= 1 << index
        if merged.parameter_axes and primitive == "dot_general":
            self.trace.last_matmul_op_index = op_index
        if primitive == "add" and all(operand.upstream_mask & self._embedding_mask for operand in operands):
            other_mask = upstream_mask & ~self._embedding_mask
            if not any(other_mask >> index & 1 and not use.is_additive for index, use in first_uses.items()):
                self.trace.summed_embedding_masks.append(upstream_mask & self._embedding_mask)
        return _Dependencies(True, merged.upstream_mask)

    def _run_equation(self, equation: core.JaxprEqn, operands: list[_Dependencies]) -> list[_Dependencies]:
        primitive = equation.primitive.name
        output_count = len(equation.outvars)
        if primitive == "scan":
            self._record_scan(equation, operands)
            return [self._run_loop(equation.params["jaxpr"], operands)] * output_count
        if primitive == "while":
            body_operands = operands[equation.params["cond_nconsts"] :]
            return [self._run_loop(equation.params["body_jaxpr"], body_operands)] * output_count
        if primitive == "cond":
            branch_outputs = [self.run_jaxpr(branch, operands[1:]) for branch in equation.params["branches"]]
            return [
                self.run_primitive(primitive, [operands[0], *alternatives])
                for alternatives in zip(*branch_outputs, strict=True)
            ]
        for body in core.jaxprs_in_params(equation.params):  # such as jit, remat, custom_jvp and shard_map
            if (len(body.invars), len(body.outvars)) == (len(operands), output_count):
                return self.run_jaxpr(body, operands)
        result = self.run_primitive(primitive, operands)
        if primitive == "transpose":
            result = _permute_axes(result, equation.params["permutation"])
        return [result] * output_count

    def _run_loop(self, body: core.Jaxpr, operands: list[_Dependencies]) -> _Dependencies:
        """Run `body` once and merge all results, since later iterations can mix the carried values."""
        if any(operand.depends_on_inputs for operand in operands):
            # A carry that starts as a constant, such as a recurrent state, later depends on the inputs.
            operands = [
                operand if operand.parameter_axes else operand._replace(depends_on_inputs=True)
                for operand in operands
            ]
        return self.run_primitive("add", self.run_jaxpr(body, operands))

    def _record_scan(self, equation: core.JaxprEqn, operands: list[_Dependencies]) -> None:
        body = equation.params["jaxpr"]
        if all(_flag_scanned_variables(equation.outvars, body.outvars)):
            return  # without a carry, the iterations are independent and not sequential layers
        op_index = next(self._op_indices)
        for operand in itertools.compress(operands, _flag_scanned_variables(equation.invars, body.invars)):
            for index, axes in operand.parameter_axes.items():
                if axes:
                    scan = ScanAxis(op_index, axes[0], equation.params["length"], equation.params["reverse"])
                    self.trace.scans.setdefault(index, scan)


def _flag_scanned_variables(scan_variables: Sequence[Any], body_variables: Sequence[Any]) -> list[bool]:
    """Return whether each variable of a scan has a leading axis that its counterpart in the body lacks."""
    pairs = zip(scan_variables, body_variables, strict=True)
    return [outer.aval.shape != inner.aval.shape for outer, inner in pairs]


def _merge_masks(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _merge_dependencies(operands: Sequence[_Dependencies]) -> _Dependencies:
    return _Dependencies(
        any(operand.depends_on_inputs for operand in operands),
        _merge_masks(operand.upstream_mask for operand in operands),
        {index: axes for operand in operands for index, axes in operand.parameter_axes.items()},
    )


def _permute_axes(operand: _Dependencies, permutation: Sequence[int]) -> _Dependencies:
    parameter_axes = {
        index: tuple(axes[axis] for axis in permutation) if len(axes) == len(permutation) else ()
        for index, axes in operand.parameter_axes.items()
    }
    return operand._replace(parameter_axes=parameter_axes)
