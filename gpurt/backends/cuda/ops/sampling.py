"""The weighted gather."""

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.dims import Dim
from gpurt.plan.views import View, c_order
from gpurt.plan.wiring import ALIGNMENT
from gpurt.prims import Node
from gpurt.prims.sampling import BLEND, as_lines

_THREADS = 256
_MAX_WIDTH = _LINES = 8


@lowers(BLEND)
def lower_blend(builder: StepBuilder, node: Node) -> None:
    x, (tensor,) = builder.view(node.operands[0]), node.outputs
    tables = (None if table is None else builder.dense(table) for table in node.inputs[1:])
    taps, batch, count = node.operands[1].shape
    order = builder.formats.following(tensor, [x]) if dims.same(batch, 1) else c_order(tensor.rank)
    axis = order.index(node.attributes["axis"])
    result = (
        builder.strided_result(tensor, order) if order != c_order(tensor.rank) else builder.result(tensor)
    )
    x, result = (_in_five_axes(builder, view.permute(order), axis, batch) for view in (x, result))
    widest = ALIGNMENT // min(x.dtype.itemsize, result.dtype.itemsize)
    vector = min(widest, _MAX_WIDTH)
    has_vectors = dims.always_multiple(x.shape[-1], vector) and x.has_aligned_rows and result.has_aligned_rows
    outer, inner = map(dims.upper_bound, (x.shape[1], x.shape[-1]))
    boxes = outer * inner // vector if has_vectors else dims.ceil_div(outer, _LINES) * inner
    constants = {"VECTOR": vector, "LINES": _LINES, "TAKES_MAX": node.attributes["op"] == "max"}
    builder.launch(
        Kernel.of("blend.cu", "blend", T=x.dtype, Result=result.dtype, **constants),
        builder.grid_for(boxes * x.shape[0] * count * x.shape[3], _THREADS),
        _THREADS,
        ((reads(x), x.strides), *map(reads, tables), (writes(result), result.strides), x.shape, taps, count),
        np.bool_(has_vectors),
    )


def _in_five_axes(builder: StepBuilder, view: View, axis: int, batch: Dim) -> View:
    """The last axis stays apart, since it may be a slice of a concat's channels."""
    *leading, _ = as_lines(view.shape, axis, batch)
    *middle, inner = (1, *view.shape[axis + 1 :])
    return builder.reshaped(view, (*leading, dims.product(middle), inner))
