"""Times two callables in turns.

A shared machine's speed drifts by half within seconds, so two times compare only if they lie a moment apart.
"""

import time
from collections.abc import Callable

Run = Callable[[], object]

SECONDS_TO_PARK = 0.25  # both runtimes keep threads spinning after a run, BLAS for about 0.1 s


def begin_turn(run: Run, warm_up: int) -> None:
    """Waits until the other runtime's threads sleep, then wakes this one's and warms the CPU's caches."""
    time.sleep(SECONDS_TO_PARK)
    for _ in range(warm_up):
        run()


def time_turn(run: Run, warm_up: int) -> float:
    """The seconds that one warm run takes."""
    begin_turn(run, warm_up)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
