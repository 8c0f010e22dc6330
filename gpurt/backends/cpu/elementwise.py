"""Picks the numpy function for an elementwise node, around the cases where numpy's obvious one is slow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dims, dtypes
from gpurt.dtypes import FLOAT32, NDArray
from gpurt.plan.elementwise_fusion import is_immediate
from gpurt.prims import Node
from gpurt.prims.scalars import SCALARS

CLIP = "clip"  # a map of (x, low, high) that only this backend has
_FEWEST_FOR_DETOURS = 4096  # elements; for fewer, one slow call beats several fast ones


class _WritesOut(functools.partial[Any]):
    """A function that takes `out`, as a ufunc does."""


def takes_out(function: Callable[..., Any]) -> bool:
    return isinstance(function, np.ufunc | _WritesOut)


def bind_map(node: Node, op: str) -> Callable[..., Any]:
    """Returns the function for a map node. Large operands reach it one block at a time."""
    if op == CLIP:
        return _WritesOut(_clip)
    (x, *others), (result,) = node.operands, node.outputs
    function: Any = np.divide if op == "divide" and x.dtype in dtypes.FLOATS else SCALARS[op].reference
    if x.dtype in dtypes.HALVES:
        dtype = result.dtype
        return lambda *operands: function(*[each.astype(FLOAT32) for each in operands]).astype(dtype)
    is_bound = function in (np.maximum, np.minimum, np.fmax) and is_immediate(others[0])
    if is_bound and _is_worth_a_detour(node) and dims.same_shape(x.shape, result.shape):
        return _WritesOut(_min_max_with_scalar, function)
    return function  # type: ignore[no-any-return]


def bind_where(node: Node) -> Callable[..., Any]:
    dtype = node.outputs[0].dtype
    return _select_bits if dtype in dtypes.ARITHMETIC and _is_worth_a_detour(node) else np.where


def _is_worth_a_detour(node: Node) -> bool:
    return dims.upper_bound(node.outputs[0].size) >= _FEWEST_FOR_DETOURS


def _clip(x: NDArray, low: NDArray, high: NDArray, out: NDArray | None = None) -> Any:
    return x.clip(low, high, out)


def _min_max_with_scalar(function: np.ufunc, x: NDArray, number: NDArray, out: NDArray | None = None) -> Any:
    """Applies numpy's maximum or minimum with the scalar expanded to an array: three times faster."""
    filled = _filled_with(number.tobytes(), number.dtype, dims.next_power_of_two(x.size))
    return function(x, filled[: x.size].reshape(x.shape), out=out)


@functools.lru_cache(32)
def _filled_with(number: bytes, dtype: np.dtype[Any], count: int) -> NDArray:
    return np.frombuffer(number * count, dtype)


def _select_bits(condition: NDArray, chosen: NDArray, other: NDArray) -> Any:
    """Like `np.where`, but with no branch for an irregular condition to mispredict."""
    unsigned = f"u{chosen.itemsize}"
    otherwise = other.view(unsigned)
    bits = (chosen.view(unsigned) ^ otherwise) * condition
    bits ^= otherwise
    return bits.view(chosen.dtype)
