"""The teams of threads that share a row: the host's side of `kernels/rows.cuh`."""

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.dims import Dim

SHARED_BLOCK = 128  # the threads of a block that has several teams
_FEWEST_MEMBERS = 4  # so that a team's loads use whole sectors


def team_size(loads: int, each: int) -> int:
    """The smallest team in which no member has more than `each` of a row's loads."""
    members = max(dims.ceil_div(loads, each), min(loads, _FEWEST_MEMBERS))
    return dims.next_power_of_two(members) if members < WARP else dims.round_up(members, WARP)


def teams(builder: StepBuilder, rows: Dim, team: int) -> tuple[int, tuple[int, int]]:
    """The grid and the block. Few rows go to as many multiprocessors as they can."""
    spread = dims.next_power_of_two(dims.ceil_div(dims.upper_bound(rows), builder.target.multiprocessors))
    rows_per_block = 1 if team > WARP else min(max(spread, WARP // team), SHARED_BLOCK // team)
    return builder.grid_for(rows, rows_per_block), (team, rows_per_block)
