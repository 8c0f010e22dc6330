"""Intra-op parallelism: a reference implementation splits its work among the threads of the current run.

numpy releases the GIL inside each call, so threads scale as long as the calls are long. How work is split
depends only on shapes and on the number of threads, never on timing, so results repeat from run to run.
Without a thread team, as in constant folding, small plans and nested tasks, all of this is a plain loop.
"""

import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from gpurt.concurrency import Job, parallel_map
from gpurt.dims import ceil_div, round_up
from gpurt.prims.buffers import current_pool
from gpurt.prims.cache_blocking import BLOCK_ELEMENTS, Index, block_indices

Task = TypeVar("Task")
Box: TypeAlias = tuple[slice, ...]  # a numpy index that keeps every axis

HANDOFF_MICROSECONDS = 30  # to wake a thread and wait for it
# A thread that finds the GIL taken goes to sleep, which costs more than a pass over a smaller block.
_SMALLEST_SHARED_BLOCK = 2 * BLOCK_ELEMENTS
SMALLEST_SHARED_ARRAY = 2 * _SMALLEST_SHARED_BLOCK
_SHARED_BLOCK = 4 * _SMALLEST_SHARED_BLOCK
_MOST_ELEMENTWISE_THREADS = 8  # each holds the GIL for about a tenth of a pass


class ThreadTeam(NamedTuple):
    """The threads that a run may use. While it has them, BLAS is limited to one thread for each call."""

    size: int  # with the calling thread
    submit: Callable[[Job], object]  # runs a job on another thread, once one is free


current_team: contextvars.ContextVar[ThreadTeam | None] = contextvars.ContextVar("current_team", default=None)


def useful_threads(microseconds: float) -> int:
    """Returns the count of threads that minimises `microseconds / threads + threads * handoff`."""
    return max(math.isqrt(int(microseconds / HANDOFF_MICROSECONDS)), 1)


def threads_for(microseconds: float) -> int:
    """Returns how many of the run's threads should share work that takes one thread about this long."""
    team = current_team.get()
    return 1 if team is None else min(team.size, useful_threads(microseconds))


def for_each(function: Callable[[Task], object], tasks: Iterable[Task], threads: int) -> None:
    """Calls `function` on each task, in any order, on up to `threads` threads. The caller's is one.

    Tasks see the caller's context variables, and so its `np.errstate`. Their first error is raised here.
    """
    team = current_team.get() if threads > 1 else None
    if team is None:
        for task in tasks:
            function(task)
        return
    context = contextvars.copy_context()
    context.run(current_team.set, None)
    context.run(current_pool.set, None)  # malloc keeps each thread's temporaries in its own core's cache

    def start(job: Job) -> None:
        team.submit(functools.partial(context.copy().run, job))

    context.run(parallel_map, function, tasks, workers=threads, start=start)


def for_each_block(function: Callable[[Index], object], shape: tuple[int, ...], item_size: int = 1) -> None:
    """Calls `function` on the index of each block of `shape`, for elementwise passes over that block.

    Each position in `shape` stands for `item_size` elements, such as a row.
    """
    team, size = current_team.get(), math.prod(shape) * item_size
    if team is None or size < SMALLEST_SHARED_ARRAY:
        for_each(function, block_indices(shape, BLOCK_ELEMENTS // item_size), 1)
        return
    threads = min(team.size, size // _SMALLEST_SHARED_BLOCK, _MOST_ELEMENTWISE_THREADS)
    blocks = split_evenly(shape, round_up(ceil_div(size, _SHARED_BLOCK), threads))
    # Each thread takes neighbouring blocks, as it takes a GEMM's rows, and so finds them in its own cache.
    for_each(lambda share: for_each(function, blocks[share], 1), even_slices(len(blocks), threads), threads)


@functools.lru_cache(256)
def split_evenly(shape: tuple[int, ...], count: int) -> Sequence[Box]:
    """Splits a non-empty shape into at least `count` boxes, if it can, along its first axes."""
    slices = []
    for size in shape:
        parts = min(size, count)
        slices.append(even_slices(size, parts))
        count = ceil_div(count, parts)
    return tuple(itertools.product(*slices))


def even_slices(size: int, count: int) -> list[slice]:
    """Splits `range(size)` into `count` slices whose lengths differ by 1 at most."""
    return [slice(size * part // count, size * (part + 1) // count) for part in range(count)]
