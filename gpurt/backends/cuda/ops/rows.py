"""The teams of threads that share a row, and softmax, the simplest kernel that has them."""

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, Kernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.dims import Dim
from gpurt.plan.wiring import ALIGNMENT
from gpurt.prims import Node

SHARED_BLOCK = 128  # the threads of a block that has several teams
_FEWEST_MEMBERS = 4  # so that a team's loads use whole sectors
_MOST_THREADS, _PIECE_THREADS = 1024, 256
_VECTORS_HELD, _ELEMENTS_HELD = 4, 8


def team_size(loads: int, each: int) -> int:
    """The smallest team in which no member has more than `each` of a row's loads."""
    members = max(dims.ceil_div(loads, each), min(loads, _FEWEST_MEMBERS))
    return dims.next_power_of_two(members) if members < WARP else dims.round_up(members, WARP)


def teams(builder: StepBuilder, rows: Dim, team: int) -> tuple[int, tuple[int, int]]:
    """The grid and the block. Few rows go to as many multiprocessors as they can."""
    spread = dims.next_power_of_two(dims.ceil_div(dims.upper_bound(rows), builder.target.multiprocessors))
    rows_per_block = 1 if team > WARP else min(max(spread, WARP // team), SHARED_BLOCK // team)
    return builder.grid_for(rows, rows_per_block), (team, rows_per_block)


@lowers(prims.SOFTMAX)
def lower_softmax(builder: StepBuilder, node: Node) -> None:
    x, result = builder.dense(node.operands[0]), builder.result(node.outputs[0])
    rows, length = dims.product(x.shape[:-1]), x.shape[-1]
    vector = ALIGNMENT // x.dtype.itemsize
    width = vector if dims.always_multiple(length, vector) else 1
    has_vectors, held = np.bool_(width > 1), _VECTORS_HELD if width > 1 else _ELEMENTS_HELD
    constants = {
        "VECTORS_HELD": _VECTORS_HELD,
        "ELEMENTS_HELD": _ELEMENTS_HELD,
        "MOST_THREADS": _MOST_THREADS,
    }
    kernel = Kernel.of("softmax.cu", "softmax", T=x.dtype, Result=result.dtype, **constants)
    loads = dims.upper_bound(length) // width
    team, pieces, summaries = team_size(loads, held), 1, None
    if team > _MOST_THREADS:
        team, pieces = _PIECE_THREADS, dims.ceil_div(loads, _PIECE_THREADS * held)
        summaries = builder.scratch(dtypes.widened(x.dtype), (rows, pieces, 2))
    shape = teams(builder, rows * pieces, team)
    if summaries is not None:
        builder.launch(kernel, *shape, (reads(x), None, writes(summaries), rows, length), has_vectors)
    builder.launch(kernel, *shape, (reads(x), writes(result), reads(summaries), rows, length), has_vectors)
