"""Lowers a mixture of experts' matmul to grouped GEMVs, `kernels/gemm/experts.cu`."""

from dataclasses import replace

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.gemv import GemvLaunchShape, norm_prologue
from gpurt.backends.cuda.ops.gemm.weights import MAX_K, TILE, WeightFormat
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import Argument, reads, writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.dtypes import FLOAT32, HALVES, INT32
from gpurt.prims import Node, Tensor
from gpurt.prims.experts import EXPERT_MATMUL

_TILE_ROWS = {**dict.fromkeys(HALVES, 16), FLOAT32: 8}
_MAX_COUNT = 2**30  # the kernels count (token, expert) pairs and thread blocks in 32 bits


def declines(node: Node, target: CudaTarget) -> str | None:
    """Returns why the expert kernels cannot run the node, or None if they can."""
    x, choices, _, matrices, scales, _ = node.inputs
    assert x is not None and choices is not None and matrices is not None
    if x.dtype not in _TILE_ROWS:
        return "its kernels have no float64"
    if not 0 < x.shape[2] <= MAX_K:
        return f"its kernels take rows of 1 to {MAX_K} elements"
    if scales is not None and matrices.shape[3] % 4:
        return "its blocks of quantized values are not whole words"
    if dims.upper_bound((choices.size + matrices.shape[0]) * (matrices.shape[1] // TILE + 1)) > _MAX_COUNT:
        return "it has too many rows for one launch"
    return None if scales is None else weights.why_not_packed(node.inputs[3:])


@lowers(EXPERT_MATMUL, declines=declines)
def lower_expert_matmul(builder: StepBuilder, node: Node) -> None:
    """Launches the experts' GEMV, after a kernel that groups tokens by expert if there are several."""
    x, choices = map(builder.dense, node.operands[:2])
    bias, matrices, scales = node.inputs[2:5]
    assert matrices is not None
    if scales is None:
        form = WeightFormat.dense(x.dtype, int(x.shape[2]))
        packed: Argument = reads(builder.dense(matrices))
    else:
        columns_of_all = [None if each is None else _as_one_matrix(each) for each in node.inputs[3:]]
        form = WeightFormat.quantized(node, int(x.shape[2]))
        packed = reads(weights.packed(builder, columns_of_all, form))
    (tokens, slots), experts, columns = choices.shape, matrices.shape[0], int(matrices.shape[1])
    shape = GemvLaunchShape(builder.target, form, 1 if tokens == 1 else _TILE_ROWS[x.dtype])
    norm_argument, constants = norm_prologue(builder, None, x.dtype)
    kernel = shape.kernel("experts.cu", "expert_gemv", MATRICES=1, **constants)

    row_tiles, count = None, dims.upper_bound(choices.size)
    busy = count
    if shape.rows > 1:
        count = count // shape.rows + dims.upper_bound(experts)
        row_tiles = builder.scratch(INT32, (count, shape.rows))
        grouping = replace(kernel, name="group_pairs")
        builder.launch(
            grouping, int(experts), shape.warps * WARP, reads(choices), writes(row_tiles), choices.size
        )

    # The row tiles share out the blocks that all their tiles together would have.
    tiles, busy = dims.ceil_div(columns, TILE), min(busy, count)
    blocks = max(shape.blocks(tiles * busy) // busy, dims.ceil_div(tiles, shape.warps))
    builder.launch(
        kernel,
        count * blocks,
        shape.warps * WARP,
        *((reads(x), shape.rows, *norm_argument), (packed,)),
        (reads(choices), reads(row_tiles), choices.size, experts, slots if x.shape[1] == 1 else 1),
        *(None if bias is None else reads(builder.dense(bias)), writes(builder.result(node.outputs[0]))),
        *(np.int64(columns), np.uint32(blocks), np.int32(shape.k_warps(tiles, blocks))),
        shared_bytes=shape.shared_bytes,
    )


def _as_one_matrix(matrices: Tensor) -> Tensor:
    """Merges the experts' axis into their columns."""
    return prims.reshape(matrices, (dims.product(matrices.shape[:2]), *matrices.shape[2:]))
