"""Concat elimination: has the kernels that produce a concat's inputs write straight into its output.

With channels last, as in U-Nets and detectors, an input is a slice of each pixel, which convolutions and
pools read as fast as a dense tensor. Any other concat takes the elementwise chains and concats that only it
reads, as in a rotary embedding, a stack or the padding of several axes.
"""

from collections.abc import Sequence

from gpurt import dims, prims
from gpurt.backends.cuda.passes.gemm_fusion import GEMM
from gpurt.backends.cuda.passes.memory_format import MemoryFormats
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import CHAIN
from gpurt.plan.plan import count_readers
from gpurt.plan.views import Buffer, StridedView, channels_last
from gpurt.prims import Node, Tensor


def concat_destinations(
    nodes: Sequence[Node], outputs: Sequence[Tensor | None], formats: MemoryFormats
) -> dict[Tensor, StridedView]:
    """Returns a buffer for each such concat, and a slice of it for each input. Kernels may ignore it."""
    destinations: dict[Tensor, StridedView] = {}
    readers = count_readers(nodes, outputs)
    # Variants of a GEMM must agree on a layout, and an epilogue's results all share one.
    producers = {
        node.outputs[0]: node for node in nodes if len(node.outputs) == 1 and node.primitive is not GEMM
    }

    def is_private(tensor: Tensor) -> bool:
        return (
            readers[tensor] == 1
            and tensor in producers
            and producers[tensor].primitive in (CHAIN, prims.CONCAT)
        )

    def is_channels_last(tensor: Tensor) -> bool:
        channels = tensor.shape[1]
        is_aligned = isinstance(channels, int) and channels * tensor.dtype.itemsize % ALIGNMENT == 0
        return is_aligned and formats.preferred(tensor) == channels_last(tensor.rank)

    for node in reversed([node for node in nodes if node.primitive is prims.CONCAT]):
        (whole,), axis = node.outputs, node.attributes["axis"]
        joins_channels = axis == 1 and whole.rank >= 3 and is_channels_last(whole)
        buffer, order = Buffer(whole.size * whole.dtype.itemsize), formats.preferred(whole)
        view = destinations.get(whole) or StridedView.whole(buffer, whole.dtype, whole.shape, order)
        slices: dict[Tensor, StridedView] = {whole: view} if joins_channels else {}
        start: dims.Dim = 0
        for part in node.operands:
            place, source = view.slice(axis, start, part.shape[axis]), prims.unreshaped(part)
            is_aligned = dims.always_multiple(start * whole.dtype.itemsize, ALIGNMENT)
            if is_private(part) or (
                part in producers and joins_channels and is_aligned and is_channels_last(part)
            ):
                slices |= {whole: view, part: place}
            elif readers[part] == 1 and is_private(source) and (unstacked := place.reshape(source.shape)):
                slices |= {whole: view, source: unstacked}
            start += part.shape[axis]
        destinations |= slices
    return destinations
