"""Lowers concat, several inputs to a launch: the host's side of `kernels/indexing/concat.cu`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.maps import tiled_for_transpose
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import Argument, Pointer, reads, writes
from gpurt.dims import Dim, Shape
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView, coalesce_axes
from gpurt.prims import Node
from gpurt.roofline import StepFamily

_THREADS, _AT_ONCE = 256, 4
_PARTS, _RANK = 8, 4  # they fill half of the 4 KB that a kernel's parameters may have


class _PartCopy(NamedTuple):
    """One part as the kernel takes it. Sizes and strides count vectors."""

    source: Pointer | None = None
    target: Pointer | None = None
    sizes: Shape = (0,) * _RANK
    source_strides: Shape = (0,) * _RANK
    target_strides: Shape = (0,) * _RANK
    vector_bytes: int = 1


@lowers(prims.CONCAT)
def lower_concat(builder: StepBuilder, node: Node) -> None:
    """Copies the inputs that their own kernels have not written in place."""
    axis, parts, (tensor,) = node.attributes["axis"], list(map(builder.view, node.operands)), node.outputs
    result = builder.strided_result(tensor, builder.formats.following(tensor, parts))
    copies, sources = [], []
    start: Dim = 0
    for part in parts:
        place = result.slice(axis, start, part.shape[axis])
        start += part.shape[axis]
        if part.is_same_memory(place) or part.size == 0:
            continue
        if copy := _as_part_copy(place, part):
            copies.append(copy)
            sources.append(part)
        else:
            builder.copy(place, part)
    for first in range(0, len(copies), _PARTS):
        with builder.costed_as_copies(StepFamily.CONCAT, sources[first : first + _PARTS]):
            _launch(builder, copies[first : first + _PARTS])


def _as_part_copy(target: StridedView, source: StridedView) -> _PartCopy | None:
    """Describes a copy for the kernel, or returns None if it has too many axes."""
    views = [view.permute(target.order) for view in (source, target)]
    sizes, strides = coalesce_axes(views[0].shape, [view.strides for view in views])
    sizes, strides = tiled_for_transpose(sizes, strides, source.dtype.itemsize)
    if len(sizes) > _RANK:
        return None
    padding = _RANK - len(sizes)
    sizes, strides = [*[1] * padding, *sizes], [[*[0] * padding, *each] for each in strides]
    width, itemsize = 1, source.dtype.itemsize
    if all(dims.same(each[-1], 1) for each in strides):
        starts = sizes[-1], source.offset, target.offset, *strides[0][:-1], *strides[1][:-1]
        width = ALIGNMENT // itemsize
        while not all(dims.always_multiple(start, width) for start in starts):
            width //= 2
    reading, writing = ((*(step // width for step in each[:-1]), each[-1]) for each in strides)
    shape = (*sizes[:-1], sizes[-1] // width)
    return _PartCopy(reads(source), writes(target), shape, reading, writing, width * itemsize)


def _launch(builder: StepBuilder, copies: Sequence[_PartCopy]) -> None:
    """Launches one kernel, whose blocks are shared out in proportion to the parts' sizes."""
    tasks = [dims.upper_bound(dims.product(copy.sizes)) for copy in copies]
    wave = builder.grid_for(sum(tasks), _THREADS * _AT_ONCE)
    shares = [dims.ceil_div(wave * each, sum(tasks)) for each in tasks]
    spare = [(_PartCopy(), 0)] * (_PARTS - len(copies))
    parts: list[Argument] = []
    first_block = 0
    for copy, blocks in [*zip(copies, shares, strict=True), *spare]:
        parts.append((*copy[:-1], *map(np.int32, (copy.vector_bytes, first_block, blocks))))
        first_block += blocks
    constants = {"THREADS": _THREADS, "PARTS": _PARTS, "RANK": _RANK, "AT_ONCE": _AT_ONCE}
    builder.launch(
        CudaKernel.of("indexing/concat.cu", "concat", **constants), first_block, _THREADS, tuple(parts)
    )
