"""Fuses GELU, written as `x * (1 + erf(...)) / 2` or with tanh, in any order of the factors."""

import math
from itertools import zip_longest

import numpy as np
from numpy.polynomial import polynomial

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import NDArray
from gpurt.plan.rewrites.graph import NearMiss, RewriteGraph
from gpurt.plan.rewrites.matching import (
    MAX_DEPTH,
    cast_from,
    commuted_operands,
    is_about,
    operands_if,
    scalar_value,
    scaled,
)
from gpurt.prims import Node, Tensor
from gpurt.prims.special_functions import GELU_CUBIC

# By the function in the gate: the operation, and the function's argument as a polynomial in x.
_FORMS = {
    "erf": ("gelu", (0, math.sqrt(0.5))),
    "tanh": ("gelu_tanh", (0, math.sqrt(2 / math.pi), 0, math.sqrt(2 / math.pi) * GELU_CUBIC)),
}


def fuse_gelu(node: Node, graph: RewriteGraph) -> Tensor | None:
    (result,) = node.outputs
    if result.dtype not in dtypes.FLOATS:
        return None
    product, outer = scaled(result) or (result, 1)
    for first, second in commuted_operands(product, "multiply"):
        gate, middle = scaled(second) or (second, 1)
        for x, inner in ((first, 1), *filter(None, [scaled(first)])):
            is_half = outer * middle * inner == 0.5 and dims.same_shape(x.shape, result.shape)
            if not is_half or (op := _gelu_variant(gate, x)) is None:
                continue
            if graph.escapes(result, [x]):
                raise NearMiss("it is not fused as a GELU, because something else reads a part of it")
            return p.elementwise(op, x)
    return None


def _gelu_variant(gate: Tensor, x: Tensor) -> str | None:
    """Returns which GELU variant has `gate` as its `1 + f(x)` factor, or None."""
    for curve, one in commuted_operands(gate, "add"):
        for function, (op, wanted) in _FORMS.items():
            if scalar_value(one) != 1 or not (argument := operands_if(curve, function)):
                continue
            found = _polynomial(argument[0], x, MAX_DEPTH)
            pairs = [] if found is None else list(zip_longest(found, wanted, fillvalue=0))
            if not pairs or not all(is_about(a, b, x.dtype) for a, b in pairs):
                raise NearMiss(f"it is not fused as a GELU, because the argument of its {function} differs")
            return op
    return None


def _polynomial(value: Tensor, x: Tensor, depth: int) -> NDArray | None:
    """Returns the coefficients of `value` as a polynomial in `x`, the constant first, or None."""
    if value is x:
        return np.array([0.0, 1.0])
    if (constant := scalar_value(value)) is not None:
        return np.array([constant]) if math.isfinite(constant) else None
    if not depth or dtypes.widened(value.dtype).itemsize > dtypes.widened(x.dtype).itemsize:
        return None
    if (source := cast_from(value)) is not None:
        return _polynomial(source, x, depth - 1) if value.dtype.itemsize >= x.dtype.itemsize else None
    if scaling := scaled(value):
        terms = _polynomial(scaling[0], x, depth - 1)
        return None if terms is None else terms * scaling[1]
    for op, combine in (("add", polynomial.polyadd), ("multiply", polynomial.polymul)):
        if pair := operands_if(value, op):
            a, b = (_polynomial(each, x, depth - 1) for each in pair)
            return None if a is None or b is None else combine(a, b)
    return None
