"""Counting the work of a traced function, without compiling it."""

import dataclasses
import math
from typing import Any

from jax.extend.core import jaxprs_in_params


@dataclasses.dataclass(frozen=True)
class OperationCounts:
    """The work of a function.

    Attributes:
        flops: the floating-point operations of its matrix products and convolutions.
        output_elements: the total size of the outputs of those products.
        operations: the number of equations to compile, in which a loop's body counts once.
        max_output_bytes: the size of the largest output of one product.
    """

    flops: float = 0.0
    output_elements: float = 0.0
    operations: int = 0
    max_output_bytes: int = 0

    def __add__(self, other: "OperationCounts") -> "OperationCounts":
        return OperationCounts(
            self.flops + other.flops,
            self.output_elements + other.output_elements,
            self.operations + other.operations,
            max(self.max_output_bytes, other.max_output_bytes),
        )

    def __mul__(self, call_count: float) -> "OperationCounts":
        """Return the counts of `call_count` calls of one compiled function."""
        return OperationCounts(
            call_count * self.flops, call_count * self.output_elements, self.operations, self.max_output_bytes
        )


def count_operations(jaxpr: Any) -> OperationCounts:
    """Return the counts of `jaxpr`, including the jaxprs nested in it.

    >>> import jax, numpy as np
    >>> multiply_twice = lambda x: jax.lax.scan(lambda y, _: (y @ x, None), x, length=2)
    >>> count_operations(jax.make_jaxpr(multiply_twice)(np.ones((10, 10))).jaxpr).flops
    4000.0
    """
    return sum(map(_count_equation, jaxpr.eqns), OperationCounts())


def _count_equation(equation: Any) -> OperationCounts:
    name = equation.primitive.name
    params = equation.params
    if name == "dot_general":
        (contracting_axes, _), _ = params["dimension_numbers"]
        terms_per_output = math.prod(equation.invars[0].aval.shape[axis] for axis in contracting_axes)
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms_per_output = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        terms_per_output /= math.prod(params["lhs_dilation"])  # the gradient of a stride skips the zeros
    elif name.startswith("dot_product_attention"):  # cuDNN: two products forward, and four backward
        token_count = equation.invars[1].aval.shape[1]
        terms_per_output = token_count * (4 if "bwd" in name else 2)
    else:
        nested_counts = sum(map(count_operations, jaxprs_in_params(params)), OperationCounts(operations=1))
        return nested_counts * params["length"] if name == "scan" else nested_counts
    output = equation.outvars[0].aval
    return OperationCounts(
        2.0 * terms_per_output * output.size, output.size, 1, output.size * output.dtype.itemsize
    )
