"""Cache blocking: splits arrays into blocks, so that numpy's many passes over each stay in the cache."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

from gpurt.dims import ceil_div

# Three float32 blocks fit in an L2 cache, and a pass over one outlasts a call's overhead.
BLOCK_ELEMENTS = 1 << 15

Index: TypeAlias = tuple[int | slice, ...]


def even_block_size(size: int, max_size: int) -> int:
    """Returns the size that splits `size` evenly into the fewest blocks of at most `max_size` (or 1)."""
    return ceil_div(size, ceil_div(size, max(max_size, 1)))


def block_indices(shape: tuple[int, ...], max_size: int = BLOCK_ELEMENTS) -> Iterable[Index]:
    """Returns numpy indices that cover `shape` in row-major order, in blocks of at most `max_size` (or 1)."""
    for axis in reversed(range(len(shape))):
        if shape[axis] > max(max_size, 1):
            step = even_block_size(shape[axis], max_size)
            slices = [slice(start, start + step) for start in range(0, shape[axis], step)]
            return itertools.product(*map(range, shape[:axis]), slices)
        if not shape[axis]:
            return []
        max_size //= shape[axis]
    return [()]
