"""Reductions, ArgMax, TopK and cumulative sums."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops import integers
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.arg_reduce import arg_reduce
from gpurt.prims.generic import gather_along, reduction_identity, scan
from gpurt.prims.sorting import sort_order

Reduction: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]


def _drop_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    return p.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def _register_reduction(name: str, formula: Reduction, *, axes_input_since: int = 18) -> None:
    def run(x: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
        axes = sorted({p.normal_axis(axis, x.rank) for axis in axes})  # onnxruntime lets one repeat
        result = p.cast(formula(x, axes), x.dtype)
        return result if keepdims else _drop_axes(result, axes)

    @operator(name)
    def by_attribute(x: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
        return run(x, axes or range(x.rank), keepdims)

    @operator(name, since=axes_input_since)
    def by_input(
        x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed = [] if axes is None else p.known_ints(axes)
        return run(x, listed if listed or noop_with_empty_axes else range(x.rank), keepdims)


def _as_wide_float(x: Tensor) -> Tensor:
    return p.widen(x) if x.dtype in dtypes.FLOATS else p.cast(x, dtypes.FLOAT64)


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = p.widen(x)
    return p.reduce("sum", x * x, axes)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """As in onnxruntime, the mean of nothing is 0."""
    if x.dtype not in dtypes.FLOATS:
        return integers.mean(x, axes)
    return p.reduce("sum", x, axes) if x.size == 0 else p.mean(x, axes)


def _l2_norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return p.sqrt(_sum_of_squares(x, axes)) if x.dtype in dtypes.FLOATS else integers.l2_norm(x, axes)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _as_wide_float(x)
    peak = p.reduce("max", x, axes)
    peak = p.where(abs(peak) < np.inf, peak, 0)
    return p.log(p.reduce("sum", p.exp(x - peak), axes)) + peak


_register_reduction("ReduceSum", lambda x, axes: p.reduce("sum", x, axes), axes_input_since=13)
_register_reduction("ReduceProd", lambda x, axes: p.reduce("product", x, axes))
_register_reduction("ReduceMax", lambda x, axes: p.reduce("max", x, axes))
_register_reduction("ReduceMin", lambda x, axes: p.reduce("min", x, axes))
_register_reduction("ReduceMean", _mean)
_register_reduction("ReduceL1", lambda x, axes: p.reduce("sum", abs(x), axes))
_register_reduction("ReduceL2", _l2_norm)
_register_reduction("ReduceSumSquare", _sum_of_squares)
_register_reduction("ReduceLogSum", lambda x, axes: p.log(p.reduce("sum", _as_wide_float(x), axes)))
_register_reduction("ReduceLogSumExp", _log_sum_exp)


def _register_arg_reduction(name: str, extreme: Literal["max", "min"]) -> None:
    @operator(name)
    def arg_reduction(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = p.normal_axis(axis, x.rank)
        p.expect(x.shape[axis] > 0, f"axis {axis} is empty")
        result = arg_reduce(extreme, x, axis, last=bool(select_last_index))
        return result if keepdims else _drop_axes(result, [axis])


_register_arg_reduction("ArgMax", "max")
_register_arg_reduction("ArgMin", "min")


def _top_k(x: Tensor, count: Dim, axis: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    """Returns the `count` largest or smallest values along `axis`, in order, and their indices."""
    axis = p.normal_axis(axis, x.rank)
    positions = p.swap_axes(sort_order(p.swap_axes(x, axis), count, descending=largest), axis)
    return gather_along(x, positions, axis), positions


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return _top_k(x, k, axis, largest=True)


@operator("TopK", since=10)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """TopK. The result is in order even where `sorted` leaves that open."""
    (count,) = p.known_dims(p.reshape(k, ()))
    return _top_k(x, count, axis, largest=bool(largest))


def _register_cumulative(name: str, op: Literal["sum", "product"], since: int) -> None:
    @operator(name, since=since)
    def cumulative(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = p.normal_axis(p.known_ints(p.reshape(axis, ()))[0], x.rank)
        lines = p.swap_axes(x, along)
        lines = p.flip(lines, -1) if reverse else lines
        if exclusive and lines.shape[-1] > 0:
            first = p.full((*lines.shape[:-1], 1), reduction_identity(op, x.dtype), x.dtype)
            lines = p.concat([first, p.narrow(lines, -1, 0, lines.shape[-1] - 1)], -1)
        totals = scan(op, lines)
        return p.swap_axes(p.flip(totals, -1) if reverse else totals, along)


_register_cumulative("CumSum", "sum", 11)
_register_cumulative("CumProd", "product", 26)


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    axis = p.normal_axis(axis, x.rank)
    return p.swap_axes(scan("log_sum_exp", p.swap_axes(x, axis)), axis)
