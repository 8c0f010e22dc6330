"""Launches `causal_guard.cu`, which repairs strict causal attention where skipping masked keys was wrong."""

import math

import numpy as np

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.attention.problem import HeadFormat
from gpurt.backends.cuda.steps import Argument, reads, writes
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DenseAttentionSettings

_WARPS = 8
_BLOCK_ROWS = 64  # the fewest keys that are worth a thread block


def emit_causal_guard(builder: StepBuilder, node: Node) -> None:
    """Adds a kernel after strict causal attention that recomputes any head whose masked keys mattered."""
    scoring: DenseAttentionSettings = node.attributes["scoring"]
    if not scoring.is_strict or scoring.ahead is None:
        return
    query, key, value = node.operands[:3]
    (batch, width, heads, head_dim), (_, keys, kv_heads, _) = query.shape, key.shape
    checks_keys = scoring.future_fill != -math.inf
    # Against -inf only a score that is not finite matters. No product of float16 numbers overflows, and a
    # query that is not finite spoils its row with or without the masked keys.
    is_bare = scoring.future_bias == -math.inf and not scoring.softcap and node.inputs[5] is None
    checks_queries = checks_keys and not (is_bare and query.dtype == dtypes.FLOAT16)
    kernel = CudaKernel.of(
        "attention/causal_guard.cu",
        "causal_guard",
        T=query.dtype,
        MaskElement=HeadFormat.of(node).mask_dtype,
        HEAD_DIM=int(head_dim),
        WARPS=_WARPS,
        ZEROES_NAN_ROWS=scoring.zeroes_nan_rows,
    )
    output = builder.view(node.outputs[0])
    numbers = scoring.scale, scoring.softcap, scoring.future_bias, scoring.future_fill, scoring.skipping_limit
    operands = (
        *(
            _pointer_and_strides(builder, each)
            for each in (query, key, value, node.inputs[3], node.inputs[5])
        ),
        (writes(output), *output.strides),
        *(batch, width, keys, node.attributes["offset"] + scoring.ahead),
        *map(np.int32, (int(kv_heads), int(heads) // int(kv_heads))),
        *map(np.float32, numbers),
    )
    tasks = dims.upper_bound(batch) * int(kv_heads)
    tensors = 1 + checks_keys + checks_queries * int(heads) // int(kv_heads)
    most_parts = dims.ceil_div(4 * builder.target.multiprocessors, tasks * tensors)
    parts = min(builder.grid_for(keys, _BLOCK_ROWS), most_parts)
    partials = builder.scratch(dtypes.FLOAT32, (tasks, parts * tensors * _WARPS, 4))
    builder.launch(
        kernel,
        (tasks, parts, tensors),
        _WARPS * WARP,
        operands,
        writes(partials),
        writes(builder.counters(tasks)),
    )


def _pointer_and_strides(builder: StepBuilder, tensor: Tensor | None) -> Argument:
    if tensor is None:
        return None, 0, 0, 0, 0
    view = builder.view(tensor).broadcast(tensor.shape)  # for strides of 0 along the axes of size 1
    return reads(view), *view.strides
