"""Programmatic dependent launch: lets each kernel start while the previous one is still running.

Every kernel calls `await_previous_kernel` before it touches anything but weights, the parameter block and
the buffers that it reads early. Only then does it let the next kernel start, so only neighbours overlap.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gpurt.backends.cuda.steps import Launch, Step, pointers, weight_buffers
from gpurt.backends.cuda.target import CudaTarget, Feature


def with_dependent_launches(steps: Sequence[Step], target: CudaTarget) -> list[Step]:
    """Marks the launches that may start early. None follows a library call, which may end in a copy."""
    marked = list(steps)
    for index, (before, step) in enumerate(itertools.pairwise(steps), 1):
        if isinstance(before, Launch) and isinstance(step, Launch) and target.has(Feature.DEPENDENT_LAUNCH):
            marked[index] = replace(step, is_dependent=_can_overlap(before, step))
    return _with_spread_blocks(marked)


def _with_spread_blocks(steps: list[Step]) -> list[Step]:
    """Pads the shared memory of early kernels, so that no SM gets two of their blocks while one idles.

    A padded block has over half of the shared memory, and its neighbours must still fit beside it. So only
    every other kernel is padded: those with the most weights.
    """
    eligible = {
        index: step
        for index, step in enumerate(steps)
        if isinstance(step, Launch) and step.is_dependent and step.exclusive_shared_bytes
    }
    weights = {index: sum(each.nbytes for each in weight_buffers([step])) for index, step in eligible.items()}
    spread: dict[int, Step] = {}
    for index in sorted(eligible, key=lambda index: -weights[index]):
        if index - 1 not in spread and index + 1 not in spread:
            spread[index] = replace(eligible[index], shared_bytes=eligible[index].exclusive_shared_bytes)
    return [spread.get(index, step) for index, step in enumerate(steps)]


def _can_overlap(before: Launch, step: Launch) -> bool:
    """Whether `before` writes nothing that `step` reads ahead of its wait."""
    read_early = {pointer.buffer for pointer in pointers(step) if pointer.is_read_early}
    return not any(pointer.writes and pointer.buffer in read_early for pointer in pointers(before))
