"""The split-K workspace of the GEMV, the `mma.sync` GEMM and the implicit GEMM."""

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.steps import Argument, writes
from gpurt.dtypes import FLOAT32


def split_k_workspace(builder: StepBuilder, tiles: int, splits: int, tile_sums: int) -> Argument:
    """Allocates partial sums and arrival counters, and returns them as a kernel's `SplitK` argument."""
    if splits == 1:
        return None, None
    return writes(builder.scratch(FLOAT32, (tiles, splits, tile_sums))), writes(builder.counters(tiles))
