"""Dequantizes packed weights: the rows of an embedding lookup, or slices of a matrix for a dense GEMM."""

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.matmul import EmitMatmul, flatten_to_matrix
from gpurt.backends.cuda.ops.gemm.packing import CHUNK_BYTES
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.dtypes import INT64
from gpurt.plan.views import StridedView
from gpurt.prims import Node
from gpurt.prims.gemm import QUANTIZED_GATHER

_THREADS = 256
# With less, a piece of an 8B model's down projection would not fill the GPU with the library's tiles.
MAX_DEQUANTIZED_BYTES = 64 << 20
_COLUMN_STEP = 256  # pieces start on a whole tile of the library's kernels


def declines(node: Node, target: CudaTarget) -> str | None:
    """Returns why the node's quantized weights cannot be packed, or None if they can."""
    return weights.why_not_packed(node.inputs[1:])


def dequantize_and_multiply(builder: StepBuilder, node: Node, multiply: EmitMatmul) -> None:
    """Runs a quantized matmul as dense ones, dequantizing a bounded slice of columns at a time."""
    x, result = builder.view(node.operands[0]), builder.result(node.outputs[0])
    columns, k = int(result.shape[-1]), int(x.shape[-1])
    x, result = flatten_to_matrix(builder, x), flatten_to_matrix(builder, result)
    padded = dims.round_up(k, CHUNK_BYTES // x.dtype.itemsize)
    widest = max(MAX_DEQUANTIZED_BYTES // (padded * x.dtype.itemsize * _COLUMN_STEP), 1) * _COLUMN_STEP
    width = dims.round_up(dims.ceil_div(columns, dims.ceil_div(columns, widest)), _COLUMN_STEP)
    for start in range(0, columns, width):
        count = min(width, columns - start)
        plain = builder.scratch(x.dtype, (count, padded))
        _emit_dequantize(builder, node, k, plain, first=start)
        multiply(builder, x, plain.slice(1, 0, k).permute((1, 0)), result.slice(1, start, count))


@lowers(QUANTIZED_GATHER, declines=declines)
def lower_quantized_rows(builder: StepBuilder, node: Node) -> None:
    """Lowers a quantized embedding lookup. It packs weights as a GEMM does, so a tied head shares them."""
    indices, result = builder.dense(node.operands[0]), builder.result(node.outputs[0])
    _emit_dequantize(builder, node, int(result.shape[-1]), result, indices=indices)


def _emit_dequantize(
    builder: StepBuilder,
    node: Node,
    k: int,
    result: StridedView,
    first: int = 0,
    indices: StridedView | None = None,
) -> None:
    """Launches the kernel that dequantizes the weight columns at `indices`, or those from `first` on."""
    form = weights.WeightFormat.quantized(node, k)
    packed, columns = reads(weights.packed(builder, node.inputs[1:], form)), int(node.operands[1].shape[0])
    count = dims.product(result.shape[:-1])
    kernel = form.kernel("dequantize.cu", "dequantize", Index=INT64 if indices is None else indices.dtype)
    grid = builder.grid_for(result.size * result.dtype.itemsize, _THREADS * CHUNK_BYTES)
    selection = reads(indices), np.int64(first), count
    builder.launch(kernel, grid, _THREADS, packed, np.int64(columns), *selection, writes(result))
