"""Lets each kernel start while the one before it is still running (programmatic dependent launch).

Every kernel calls `await_previous_kernel` before it touches anything but weights, the parameter block and
the buffers that it reads early. Only then does it let the next kernel start, so only neighbours overlap.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gpurt.backends.cuda.steps import Launch, Step, pointers, weight_buffers
from gpurt.backends.cuda.target import CudaTarget, Feature


def with_dependent_launches(steps: Sequence[Step], target: CudaTarget) -> list[Step]:
    """Only after a kernel of gpurt's own: a library call may end in a copy, or signal before it waits."""
    marked = list(steps)
    for index, (before, step) in enumerate(itertools.pairwise(steps), 1):
        if isinstance(before, Launch) and isinstance(step, Launch) and target.has(Feature.DEPENDENT_LAUNCH):
            marked[index] = replace(step, is_dependent=_can_overlap(before, step))
    return _with_spread_blocks(marked)


def _with_spread_blocks(steps: list[Step]) -> list[Step]:
    """Keeps two blocks of an early kernel from sharing a multiprocessor, and leaving another idle.

    A block that asks for over half of the shared memory cannot. Its neighbours must still fit beside it, so
    only every other kernel may ask for that: those with the most weights do.
    """
    wanting = {
        index: step
        for index, step in enumerate(steps)
        if isinstance(step, Launch) and step.is_dependent and step.exclusive_shared_bytes
    }
    weights = {index: sum(each.nbytes for each in weight_buffers([step])) for index, step in wanting.items()}
    spread: dict[int, Step] = {}
    for index in sorted(wanting, key=lambda index: -weights[index]):
        if index - 1 not in spread and index + 1 not in spread:
            spread[index] = replace(wanting[index], shared_bytes=wanting[index].exclusive_shared_bytes)
    return [spread.get(index, step) for index, step in enumerate(steps)]


def _can_overlap(before: Launch, step: Launch) -> bool:
    read_early = {pointer.buffer for pointer in pointers(step) if pointer.is_read_early}
    return not any(pointer.writes and pointer.buffer in read_early for pointer in pointers(before))
