"""Launch shapes for kernels that give each row a team of threads. See `kernels/common/row_teams.cuh`."""

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.dims import Dim

SHARED_BLOCK = 128  # the threads of a block that has several teams
_FEWEST_MEMBERS = 4  # so that a team's loads use whole sectors


def team_size(loads: int, each: int) -> int:
    """Returns the fewest threads for a row such that none does more than `each` of its loads."""
    members = max(dims.ceil_div(loads, each), min(loads, _FEWEST_MEMBERS))
    return dims.next_power_of_two(members) if members < WARP else dims.round_up(members, WARP)


def row_launch_shape(builder: StepBuilder, rows: Dim, team: int) -> tuple[int, tuple[int, int]]:
    """Returns the grid and the block for one team per row, spreading few rows over many SMs."""
    spread = dims.next_power_of_two(dims.ceil_div(dims.upper_bound(rows), builder.target.multiprocessors))
    rows_per_block = 1 if team > WARP else min(max(spread, WARP // team), SHARED_BLOCK // team)
    return builder.grid_for(rows, rows_per_block), (team, rows_per_block)
