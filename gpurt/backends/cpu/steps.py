"""The callable for each step. Whatever the plan already knows is settled here, and not on every run.

Between two products the weights have flushed every cache, so a Python call costs several times its usual.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cpu.chains import BlockedChain
from gpurt.backends.cpu.products import bind_product
from gpurt.dtypes import FLOAT32, DType, NDArray
from gpurt.forking import delaying_forks
from gpurt.plan.fusion import CHAIN
from gpurt.prims import Node, buffers
from gpurt.prims.attention import ATTENTION
from gpurt.prims.attention.token import attend_one_token, is_one_plain_token
from gpurt.prims.calls import CALL
from gpurt.prims.core import slice_index
from gpurt.prims.scalars import SCALARS

Step = Callable[..., Any]

# These never reach BLAS, or, as a custom kernel may, could be waiting for the thread that forks.
_FORKABLE = {CHAIN, CALL, prims.MAP, prims.CAST, prims.WHERE, prims.CONCAT, prims.GATHER}


def bind_step(node: Node, fixed: dict[str, Any]) -> Step:
    """`fixed` are the attributes that hold no symbol. The callable takes the others as keywords."""
    step = _bind(node, fixed)
    is_forkable = node.primitive.is_view or node.primitive in _FORKABLE
    return step if is_forkable else functools.partial(delaying_forks, step)


def _bind(node: Node, fixed: dict[str, Any]) -> Step:
    if node.primitive is CHAIN:
        chain = BlockedChain(
            fixed["chain"], fixed["overwrites"], lambda link: bind_step(link, dict(link.attributes))
        )
        return functools.partial(chain, shape=fixed["shape"]) if "shape" in fixed else chain
    if node.primitive is ATTENTION and is_one_plain_token(node):
        return functools.partial(attend_one_token, **fixed)
    shortcut = _SHORTCUTS.get(node.primitive) if fixed.keys() == node.attributes.keys() else None
    if shortcut is not None and (step := shortcut(node, **fixed)) is not None:
        return step
    assert node.primitive.numpy is not None
    return functools.partial(node.primitive.numpy, **fixed)


def _is_large(node: Node) -> bool:
    (result,) = node.outputs
    return dims.upper_bound(result.size) * result.dtype.itemsize >= buffers.SMALLEST_POOLED


def _map(node: Node, op: str) -> Step:
    dtype = node.operands[0].dtype
    function: Step = np.divide if op == "divide" and dtype in dtypes.FLOATS else SCALARS[op].numpy
    if dtype not in dtypes.HALVES:
        return function
    result = node.outputs[0].dtype
    if len(node.operands) == 1:
        return lambda x: function(x.astype(FLOAT32)).astype(result)
    return lambda a, b: function(a.astype(FLOAT32), b.astype(FLOAT32)).astype(result)


def _concat(node: Node, axis: int) -> Step | None:
    return functools.partial(_pooled_concat, axis) if _is_large(node) else None


def _pooled_concat(axis: int, *parts: NDArray) -> NDArray:
    first, length = parts[0], sum(part.shape[axis] for part in parts)
    result = buffers.empty((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype)
    return np.concatenate(parts, axis, out=result)


def _normalize(node: Node, epsilon: float, center: bool, dtype: DType) -> Step | None:
    x, weight, bias = node.inputs
    if x is None or weight is None or bias is not None or center or not epsilon > 0:
        return None
    if not dims.same(dims.product(x.shape[:-1]), 1) or dims.same(x.size, 0):
        return None
    if x.dtype == weight.dtype == dtype == FLOAT32:
        return functools.partial(_rms_normalize_row, epsilon)
    if dtypes.widened(x.dtype) != FLOAT32:
        return None
    return lambda x, weight, _: _rms_normalize_row(
        epsilon, x.astype(FLOAT32), weight.astype(FLOAT32), None
    ).astype(dtype)


def _rms_normalize_row(epsilon: float, x: NDArray, weight: NDArray, _: None) -> Any:
    """With one row, the statistic is quicker in Python's own arithmetic."""
    y = x * (float(np.vdot(x, x)) / x.size + epsilon) ** -0.5
    y *= weight
    return y


# Each takes the node and its attributes, and gives None if the primitive's own meaning is as good.
_SHORTCUTS: dict[prims.Primitive, Callable[..., Step | None]] = {
    prims.MAP: _map,
    prims.MATMUL: lambda node: bind_product(node, _is_large(node)),
    prims.CONCAT: _concat,
    prims.NORMALIZE: _normalize,
    prims.CAST: lambda _, dtype, rounds=False: operator.methodcaller("astype", dtype),
    prims.RESHAPE: lambda _, shape: operator.methodcaller("reshape", shape),
    prims.PERMUTE: lambda _, axes: operator.methodcaller("transpose", axes),
    prims.SLICE: lambda _, **where: operator.itemgetter(slice_index(**where)),
}
