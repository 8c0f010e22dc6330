"""Times a plan's steps on the device, for a profile.

The events between the steps are captured with them, so a replayed graph is timed with no wait for the host.
"""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import cupy

from gpurt import profiling
from gpurt.backends.cuda.driver.device_guard import Event
from gpurt.backends.cuda.driver.launch import record_event
from gpurt.backends.cuda.steps import Launch, Step
from gpurt.ep.devices import CUDA


class StepTimer:
    """The CUDA events between one plan's steps, on one context."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = [_as_profile_step(step) for step in steps]
        self._events = [Event() for _ in range(len(steps) + 1)]

    def mark(self, index: int, stream: Any) -> None:
        """Records the event at the start of that step, or after the last."""
        record_event(self._events[index], stream)

    def report(self, profile: profiling.Profile, stream: int) -> None:
        """Adds the steps' times to the profile. The stream must have just finished, to align the clocks."""
        start, first = time.perf_counter_ns(), self._events[0]
        marks = [round(1e6 * cupy.cuda.get_elapsed_time(first, event)) for event in self._events]
        start -= marks[-1]
        for step, (begin, end) in zip(self._steps, itertools.pairwise(marks), strict=True):
            profile.record(step, start + begin, end - begin, stream)


def _as_profile_step(step: Step) -> profiling.ProfiledStep:
    details: dict[str, Any] = step.source.cost._asdict()
    if choice := step.source.choice:
        details |= {"problem": choice.problem, "variant": choice.chosen}
    if isinstance(step, Launch):
        details |= {"grid": step.grid, "block": step.block}
    return profiling.ProfiledStep(step.name, CUDA, step.source.origins, details)
