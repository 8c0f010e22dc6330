"""Measures the wall time and the device time of a step that returns only when the GPU has finished it."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_FEWEST_SAMPLES, _MOST_SAMPLES = 5, 256
_SECONDS_OF_SAMPLING = 0.4
_HEAD_START_BYTES = 128 << 20
_FASTEST_LINK = 64e9  # bytes a second to the host, on PCIe 5


class Timing(NamedTuple):
    seconds: float
    """The median."""
    spread: float
    """The interquartile range, over the median."""


def wall_time(step: Callable[[], object]) -> Timing:
    """Times the step on the host's clock."""

    def sample() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return _repeat(sample)


def device_time(step: Callable[[], object], wall: Timing) -> Timing:
    """The time from a step's first kernel to its return, for work that waits for the default stream.

    Copies hold that stream for the step's whole `wall` time, while the host prepares and queues it, so the
    first event fires with the step ready to go. They go to the host, and leave no writes pending in L2.
    """
    import cupy  # here, so that listing the cases needs no CUDA

    runtime, stream = cupy.cuda.runtime, cupy.cuda.Stream.null
    source, target = cupy.cuda.Memory(_HEAD_START_BYTES), cupy.cuda.PinnedMemory(_HEAD_START_BYTES)
    copies = math.ceil(wall.seconds * _FASTEST_LINK / _HEAD_START_BYTES)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()

    def sample() -> float:
        for _ in range(copies):
            runtime.memcpyAsync(target.ptr, source.ptr, _HEAD_START_BYTES, runtime.memcpyDefault, stream.ptr)
        start.record(stream)
        step()
        end.record(stream)
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1000

    return _repeat(sample)


def _repeat(sample: Callable[[], float]) -> Timing:
    """Takes samples for a fixed time, and returns their median and spread."""
    samples: list[float] = []
    stop = time.perf_counter() + _SECONDS_OF_SAMPLING
    while len(samples) < _FEWEST_SAMPLES or (len(samples) < _MOST_SAMPLES and time.perf_counter() < stop):
        samples.append(sample())
    low, median, high = statistics.quantiles(samples)
    return Timing(median, (high - low) / median)
