"""Lowers sort, top-k and non-max suppression: the host's side of `kernels/sorting/`."""

from dataclasses import replace

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.dtypes import INT64
from gpurt.plan.views import StridedView
from gpurt.prims import Node
from gpurt.prims.nms import NON_MAX_SUPPRESSION
from gpurt.prims.sorting import SORT

_THREADS = 256
_MAX_TILE = 1024


@lowers(SORT)
def lower_sort(builder: StepBuilder, node: Node) -> None:
    x, result = builder.dense(node.operands[0]), builder.result(node.outputs[0])
    sort(builder, x, result, descending=node.attributes["descending"])


def sort(builder: StepBuilder, x: StridedView, result: StridedView, *, descending: bool = False) -> None:
    """Emits a stable merge sort that writes the first `result.shape[-1]` indices of each dense row."""
    rows, length, wanted = dims.product(x.shape[:-1]), x.shape[-1], result.shape[-1]
    longest, most_wanted = dims.upper_bound(length), dims.upper_bound(wanted)

    def runs_of(span: int) -> tuple[StridedView | None, StridedView]:
        """Allocates the keys and indices of sorted runs of `span` elements. The last run is the output."""
        if span >= longest:
            return None, result
        shape = (rows, dims.ceil_div(longest, span), min(span, most_wanted))
        return builder.scratch(INT64, shape), builder.scratch(INT64, shape)

    span = min(max(dims.next_power_of_two(longest), 2), _MAX_TILE)
    tiles_per_block = max(2 * _THREADS // span, 1)
    keys, positions = runs_of(span)
    # One module has both kernels, so a compiled model holds the merge whatever sizes it was planned for.
    constants = {"MAX_TILE": _MAX_TILE, "THREADS": _THREADS}
    tiles = CudaKernel.of(
        "sorting/bitonic_sort.cu", "sort_tiles", '#include "sorting/merge.cu"', T=x.dtype, **constants
    )
    builder.launch(
        tiles,
        builder.grid_for(rows * dims.ceil_div(longest, span), tiles_per_block),
        (span // 2, tiles_per_block),
        *(reads(x), writes(keys), writes(positions), rows, length, wanted),
        np.bool_(descending),
    )
    # Short runs are quick to search, so more of them merge at once.
    ways = 16 if most_wanted < _MAX_TILE else 4
    while span < longest:
        merged = runs_of(span * ways)
        builder.launch(
            replace(tiles, name="merge_runs"),
            builder.grid_for(positions.size, _THREADS // ways),
            (ways, _THREADS // ways),
            *(reads(keys), reads(positions), *map(writes, merged), rows, length, wanted, span),
        )
        (keys, positions), span = merged, span * ways


@lowers(NON_MAX_SUPPRESSION)
def lower_non_max_suppression(builder: StepBuilder, node: Node) -> None:
    """Launches a thread block for each list of candidate boxes."""
    boxes, candidates, threshold = map(builder.dense, node.operands)
    result = builder.result(node.outputs[0])
    batch, lists, count = candidates.shape
    kernel = CudaKernel.of("sorting/non_max_suppression.cu", "non_max_suppression", THREADS=_THREADS)
    tensors = reads(boxes), reads(candidates), reads(threshold), writes(result)
    grid = builder.grid_for(batch * lists, 1)
    builder.launch(kernel, grid, _THREADS, *tensors, batch, lists, count, result.shape[-1])
