"""Binds each node to a numpy callable. Whatever the plan already knows is settled here, not on every run.

Between two matmuls the weights have flushed every cache, so a Python call costs several times its usual.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cpu.convolution import bind_convolution
from gpurt.backends.cpu.elementwise import bind_map, bind_where
from gpurt.backends.cpu.elementwise_fusion import BlockedChain
from gpurt.backends.cpu.matmul import bind_matmul
from gpurt.dtypes import FLOAT16, FLOAT32, DType, NDArray
from gpurt.forking import delaying_forks
from gpurt.plan.elementwise_fusion import CHAIN
from gpurt.prims import Node, buffers
from gpurt.prims.attention import ATTENTION, PAGED_ATTENTION
from gpurt.prims.attention.decode import (
    attend_one_paged_token,
    attend_one_token,
    is_simple_decode_step,
    is_simple_paged_step,
)
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.core import slice_index
from gpurt.prims.custom_call import CUSTOM_CALL
from gpurt.prims.half_casts import cast_array
from gpurt.prims.normalization_reference import row_sums

Step = Callable[..., Any]

# These never reach BLAS, or, as a custom kernel may, could be waiting for the thread that forks.
_FORKABLE = {CHAIN, CUSTOM_CALL, prims.MAP, prims.CAST, prims.WHERE, prims.CONCAT, prims.GATHER}


def bind_step(node: Node, fixed: dict[str, Any]) -> Step:
    """Returns the node's callable, with the `fixed` attributes bound. It takes symbolic ones as keywords."""
    step = _choose_callable(node, fixed)
    is_forkable = node.primitive.is_view or node.primitive in _FORKABLE
    return step if is_forkable else functools.partial(delaying_forks, step)


def _choose_callable(node: Node, fixed: dict[str, Any]) -> Step:
    if node.primitive is CHAIN:
        chain = BlockedChain(fixed["chain"], fixed["overwrites"], lambda op: bind_step(op, {**op.attributes}))
        return functools.partial(chain, shape=fixed["shape"]) if "shape" in fixed else chain
    if node.primitive is ATTENTION and is_simple_decode_step(node):
        return functools.partial(attend_one_token, **fixed)
    if node.primitive is CONVOLVE and (step := bind_convolution(node, fixed)) is not None:
        return step
    if node.primitive is PAGED_ATTENTION and is_simple_paged_step(node):
        return functools.partial(attend_one_paged_token, **fixed)
    if node.primitive is prims.RESHAPE and _merges_few_repeats(node):
        return functools.partial(_copy_repeats, **fixed)
    fast_path = _FAST_PATHS.get(node.primitive) if fixed.keys() == node.attributes.keys() else None
    if fast_path is not None and (step := fast_path(node, **fixed)) is not None:
        return step
    assert node.primitive.reference is not None
    return functools.partial(node.primitive.reference, **fixed)


def _has_large_output(node: Node) -> bool:
    (result,) = node.outputs
    return dims.upper_bound(result.size) * result.dtype.itemsize >= buffers.SMALLEST_POOLED


def _bind_cast(node: Node, dtype: DType, **_: bool) -> Step:
    if {node.operands[0].dtype, dtype} == {FLOAT16, FLOAT32}:
        return functools.partial(cast_array, dtype=dtype)
    return operator.methodcaller("astype", dtype)


def _merges_few_repeats(node: Node) -> bool:
    """Whether a reshape copies a short broadcast along the last axis, as nearest upsampling does."""
    (x,) = node.operands
    if (source := x.made_by(prims.BROADCAST)) is None or not _has_large_output(node):
        return False
    is_repeated = dims.same_shape(source[0].shape[-1:], (1,)) and dims.upper_bound(x.shape[-1]) <= 4
    return is_repeated and not dims.same(x.shape[-1], node.outputs[0].shape[-1])


def _copy_repeats(x: NDArray, *, shape: tuple[int, ...]) -> NDArray:
    """Copies one repeat at a time. numpy's own copy would have the repeats as its inner loop."""
    result = buffers.empty(x.shape, x.dtype)
    for repeat in range(x.shape[-1]):
        result[..., repeat] = x[..., repeat]
    return result.reshape(shape)


def _bind_row_sums(node: Node, op: str, axes: tuple[int, ...]) -> Step | None:
    """Returns a quicker sum over the last axes, as of a global average pool."""
    (x,), kept = node.operands, node.operands[0].rank - len(axes)
    if op != "sum" or x.dtype != FLOAT32 or axes[0] != kept or dims.same(x.size, 0):
        return None
    reference, ones = node.primitive.reference, (1,) * len(axes)
    assert reference is not None

    def sum_rows(x: NDArray) -> Any:
        if not x.flags.c_contiguous:
            return reference(x, op=op, axes=axes)
        return row_sums(x.reshape(*x.shape[:kept], -1)).reshape(x.shape[:kept] + ones)

    return sum_rows


def _bind_large_concat(node: Node, axis: int) -> Step | None:
    return functools.partial(_pooled_concat, axis) if _has_large_output(node) else None


def _pooled_concat(axis: int, *parts: NDArray) -> NDArray:
    first, length = parts[0], sum(part.shape[axis] for part in parts)
    result = buffers.empty((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)
    return np.concatenate(parts, axis, out=result)


def _bind_one_row_rms_norm(node: Node, epsilon: float, center: bool, dtype: DType) -> Step | None:
    x, weight, bias = node.inputs
    if x is None or weight is None or bias is not None or center or not epsilon > 0:
        return None
    if not dims.same(dims.product(x.shape[:-1]), 1) or dims.same(x.size, 0):
        return None
    is_float32 = x.dtype == weight.dtype == dtype == FLOAT32
    return functools.partial(_rms_normalize_row, epsilon) if is_float32 else None


def _rms_normalize_row(epsilon: float, x: NDArray, weight: NDArray, _: None) -> Any:
    """RMS-normalises one row, with the statistic in Python's own arithmetic, which is quicker."""
    y = x * (float(np.vdot(x, x)) / x.size + epsilon) ** -0.5
    y *= weight
    return y


# Each takes the node and its attributes, and returns None if the reference implementation is as good.
_FAST_PATHS: dict[prims.Primitive, Callable[..., Step | None]] = {
    prims.MAP: bind_map,
    prims.WHERE: bind_where,
    prims.REDUCE: _bind_row_sums,
    prims.MATMUL: lambda node: bind_matmul(node, _has_large_output(node)),
    prims.CONCAT: _bind_large_concat,
    prims.NORMALIZE: _bind_one_row_rms_norm,
    prims.CAST: _bind_cast,
    prims.RESHAPE: lambda _, shape: operator.methodcaller("reshape", shape),
    prims.PERMUTE: lambda _, axes: operator.methodcaller("transpose", axes),
    prims.SLICE: lambda _, **where: operator.itemgetter(slice_index(**where)),
}
