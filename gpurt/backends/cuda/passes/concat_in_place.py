"""Has the kernels that make a concat's parts write them where they belong, so that the concat copies nothing.

Channels that lie last, as in U-Nets and detectors, make a part a slice of each pixel, which convolutions and
pools read as fast as a dense tensor. Any other concat takes the chains and concats that only it reads, as in
a rotary embedding or the padding of several axes.
"""

from collections.abc import Sequence

from gpurt import dims, prims
from gpurt.backends.cuda.passes.gemm_fusion import GEMM
from gpurt.backends.cuda.passes.memory_format import MemoryFormats
from gpurt.plan.fusion import CHAIN
from gpurt.plan.plan import count_readers
from gpurt.plan.views import Buffer, View, channels_last
from gpurt.plan.wiring import ALIGNMENT
from gpurt.prims import Node, Tensor


def concat_destinations(
    nodes: Sequence[Node], outputs: Sequence[Tensor | None], formats: MemoryFormats
) -> dict[Tensor, View]:
    """Memory for each such concat, and a slice of it for each part. A kernel need not take its slice."""
    destinations: dict[Tensor, View] = {}
    readers = count_readers(nodes, outputs)
    # Variants of a GEMM must agree on a layout, and an epilogue's results all share one.
    makers = {
        node.outputs[0]: node for node in nodes if len(node.outputs) == 1 and node.primitive is not GEMM
    }

    def lies_last(tensor: Tensor) -> bool:
        channels = tensor.shape[1]
        is_aligned = isinstance(channels, int) and channels * tensor.dtype.itemsize % ALIGNMENT == 0
        return is_aligned and formats.preferred(tensor) == channels_last(tensor.rank)

    for node in reversed([node for node in nodes if node.primitive is prims.CONCAT]):
        (whole,), axis = node.outputs, node.attributes["axis"]
        joins_channels = axis == 1 and whole.rank >= 3 and lies_last(whole)
        buffer = Buffer(whole.size * whole.dtype.itemsize)
        view = destinations.get(whole) or View.whole(
            buffer, whole.dtype, whole.shape, formats.preferred(whole)
        )
        places: dict[Tensor, View] = {whole: view} if joins_channels else {}
        start: dims.Dim = 0
        for part in node.operands:
            if part in makers:
                is_private = readers[part] == 1 and makers[part].primitive in (CHAIN, prims.CONCAT)
                is_aligned = dims.always_multiple(start * whole.dtype.itemsize, ALIGNMENT)
                if is_private or (joins_channels and is_aligned and lies_last(part)):
                    places |= {whole: view, part: view.slice(axis, start, part.shape[axis])}
            start += part.shape[axis]
        destinations |= places
    return destinations
