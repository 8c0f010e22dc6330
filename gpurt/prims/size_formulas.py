"""Keeps floating-point arithmetic on sizes symbolic, as in `int(height * 0.5)`, which is no polynomial.

Each element becomes a formula that the host evaluates for every run, with the primitives' reference
implementations. Otherwise it would be run-time data, and reading it back would need a graph break.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim, Sym, SymbolScope
from gpurt.dtypes import DType, NDArray
from gpurt.prims.checks import broadcast_shapes
from gpurt.prims.core import CAST, CONCAT, GATHER, IOTA, MAP, WHERE
from gpurt.prims.tensor import Primitive, Tensor

_MOST_ELEMENTS = 16
_MOST_STEPS = 128
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class _SizeFormula:
    """A scalar expression over symbolic sizes. Equal text means an equal value in every run."""

    text: str
    dtype: DType = field(compare=False)
    scope: SymbolScope | None = field(compare=False)  # None if it holds no symbol
    value: Any = field(compare=False)  # a number, a `Sym`, or a function of the operands' values
    operands: tuple[_SizeFormula, ...] = field(default=(), compare=False)

    def evaluate(self, symbol_values: Sequence[int]) -> Any:
        if self.operands:
            return self.value(*[operand.evaluate(symbol_values) for operand in self.operands])
        return np.array(dims.evaluate(self.value, symbol_values)).astype(self.dtype)

    def __call__(self, symbol_values: Sequence[int]) -> int:
        """Evaluates the formula to an int: an integer's value, or a float's bits."""
        with np.errstate(all="ignore"):
            value = np.asarray(self.evaluate(symbol_values))
        return int(value.view(f"i{value.itemsize}") if self.dtype in dtypes.FLOATS else value)

    def to_dim(self) -> Dim:
        return self(()) if self.scope is None else self.scope.derive(self)

    def __str__(self) -> str:
        return self.text


def computes_index_table(operands: Sequence[Tensor]) -> bool:
    """Whether an elementwise op on these computes a table of positions, as Resize does, and not a shape.

    That is left to the backend. On the host, each element would cost every run a formula or a guard, and a
    guard on each position would take a new plan for each size.
    """
    shape = broadcast_shapes(*(each.shape for each in operands))
    size = dims.product(shape)
    spreads_a_size = any(each.constant is None and each.size < size for each in operands)
    is_matrix = len(shape) > 1 and size > 1
    return size > _LONGEST_SHAPE or is_matrix or spreads_a_size or any(map(_derives_from_iota, operands))


def _derives_from_iota(tensor: Tensor) -> bool:
    sources = [tensor]
    for each in itertools.islice(sources, _MOST_STEPS):
        if each.constant is not None:
            if each.constant.primitive is IOTA:
                return True
            sources += (source for source in each.constant.inputs if source is not None)
    return False


def derived_sizes(
    primitive: Primitive,
    operands: Sequence[Tensor],
    dtype: DType,
    attributes: Mapping[str, Any],
    *,
    allow_index_tables: bool,
) -> NDArray | None:
    """Evaluates a primitive from floats to integers as `Dim`s, or None unless the floats come from sizes."""
    formulas = _FormulaBuilder(allow_index_tables).from_primitive(primitive, operands, dtype, attributes)
    if formulas is None:
        return None
    sizes = [formula.to_dim() for formula in formulas.flat]
    return np.array(list(map(bool, sizes)) if dtype == dtypes.BOOL else sizes, object).reshape(formulas.shape)


def derived_floats(tensor: Tensor) -> NDArray | None:
    """Returns the value of a float tensor computed only from sizes, tying the plan to it, or None."""
    formulas = _FormulaBuilder(allow_index_tables=True).from_tensor(tensor)
    if formulas is None:
        return None
    bits = np.array([int(formula.to_dim()) for formula in formulas.flat], f"i{tensor.dtype.itemsize}")
    return bits.view(tensor.dtype).reshape(formulas.shape)


def derived_numbers(
    tensor: Tensor, function: Callable[[float], int], limits: tuple[int, int] | None = None
) -> list[Dim] | None:
    """Returns a symbolic size for `function` of each element, or None unless the tensor comes from sizes.

    `function` must not raise, as any run may call it. The results are bounded as sizes are, unless they size
    no memory and have `limits` of their own.
    """
    formulas = _FormulaBuilder(allow_index_tables=True).from_tensor(tensor)
    if formulas is None:
        return None
    numbers: list[Dim] = []
    for each in formulas.flat:
        text = f"{function.__name__.lstrip('_')}({each})"
        number = _SizeFormula(text, dtypes.INT64, each.scope, function, (each,))
        numbers.append(each.scope.derive(number, limits, is_size=not limits) if each.scope else number(()))
    return numbers


class _FormulaBuilder:
    """Turns tensors into object arrays of formulas. Returns None for run-time data or too many steps."""

    def __init__(self, allow_index_tables: bool) -> None:
        self._allow_index_tables, self._steps = allow_index_tables, 0

    def from_tensor(self, tensor: Tensor) -> NDArray | None:
        self._steps += 1
        is_small = dims.is_static(tensor.shape) and tensor.size <= _MOST_ELEMENTS
        if not is_small or tensor.dtype not in dtypes.ARITHMETIC or self._steps > _MOST_STEPS:
            return None
        if node := tensor.node:
            return self.from_primitive(node.primitive, node.operands, tensor.dtype, node.attributes)
        values = tensor.host if tensor.constant is None else tensor.constant.evaluate()
        if values is None:
            return None
        leaves = [_leaf_formula(value, tensor.dtype) for value in values.ravel().tolist()]
        return np.array(leaves, object).reshape(values.shape)

    def from_primitive(
        self, primitive: Primitive, operands: Sequence[Tensor], dtype: DType, attributes: Mapping[str, Any]
    ) -> NDArray | None:
        is_elementwise = primitive in (MAP, CAST, WHERE)
        indices = operands[1].constant if primitive is GATHER else None
        is_lookup = indices is not None
        only_moves = is_lookup or primitive.is_view or primitive is CONCAT
        can_fold = is_elementwise or only_moves
        if not can_fold or primitive.reference is None or not dims.is_static(attributes):
            return None
        arrays = []
        for operand in operands[: 1 if is_lookup else None]:
            if (array := self.from_tensor(operand)) is None:
                return None
            arrays.append(array)
        if is_elementwise and not self._allow_index_tables and computes_index_table(operands):
            return None
        if only_moves:
            arrays += [] if indices is None else [indices.evaluate()]
            return (
                None if primitive.symbolic is None else np.asarray(primitive.symbolic(*arrays, **attributes))
            )
        function = functools.partial(primitive.reference, **attributes)
        name = dtype if primitive is CAST else attributes.get("op", primitive.name)

        def combine(*formulas: _SizeFormula) -> _SizeFormula:
            text = f"{name}({', '.join(map(str, formulas))})"
            scope = next(filter(None, (each.scope for each in formulas)), None)
            return _SizeFormula(text, dtype, scope, function, formulas)

        return np.asarray(np.frompyfunc(combine, len(arrays), 1)(*arrays), object)


def _leaf_formula(value: Any, dtype: DType) -> _SizeFormula:
    return _SizeFormula(f"{dtype}({value})", dtype, value.scope if isinstance(value, Sym) else None, value)
