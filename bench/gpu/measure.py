"""Checks a workload's answer on one runtime, and only then times it."""

import math
import pkgutil
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from bench.gpu.harness import Figures
from bench.gpu.reference import checked_error
from bench.gpu.timing import Timing, device_time, wall_time
from bench.gpu.workloads import Cost, Workload
from gpurt.llm.writer.precision import Array
from tests import emulator

_WARM_UP_ROUNDS = 3  # gpurt plans for exact sizes, then for changing ones, and then captures
_TIMED_WARM_UP_STEPS = 24  # on a GPU it then times a plan with and without dependent launches


class Runner(Protocol):
    """A workload that is loaded on a runtime."""

    dtype: np.dtype[Any]
    follows_default_stream: bool
    notes: Figures

    def step(self) -> None:
        """Runs the workload's next step, and waits for it."""

    def first_step_results(self) -> list[Array]:
        """Reruns the first step over NaN-filled outputs, and returns the checked ones."""


def prepare(workload: Workload) -> Figures:
    """Writes the model and its float64 answer, so that the first `measure` need not."""
    workload.expected()
    _ = workload.path
    return {}


def precompile(workload: Workload, runner_name: str) -> Figures:
    """Fills a peer's compiler cache beside other work, so that its timed case loads quickly."""
    pkgutil.resolve_name(runner_name)(workload)
    return {}


def measure(workload: Workload, runner_name: str, timed: bool, **options: object) -> Figures:
    """Loads, warms up, checks and times a workload. Unless `timed`, returns the emulator's counts.

    The runner is given by name, as `module:class`, so that only its own worker imports PyTorch.
    """
    runner: Runner = pkgutil.resolve_name(runner_name)(workload, **options)
    warm_up(workload, runner, _TIMED_WARM_UP_STEPS if timed else 0)
    error = check(workload, runner)
    if not timed:
        return _counts(runner.step) | {"error": error}
    wall = wall_time(runner.step)
    device = device_time(runner.step, wall) if runner.follows_default_stream else None
    return figures(workload.cost, wall, device) | {"error": error} | runner.notes


def warm_up(workload: Workload, runner: Runner, least_steps: int = 0) -> None:
    steps = len(workload.steps)
    for _ in range(max(_WARM_UP_ROUNDS, math.ceil(least_steps / steps)) * steps):
        runner.step()


def check(workload: Workload, runner: Runner) -> float:
    """Returns the first step's relative error. Raises if the answer is wrong."""
    results = [
        each.reshape(-1, each.shape[-1])[workload.checked_rows] for each in runner.first_step_results()
    ]
    rounding = np.dtype(np.float16) if workload.tf32 else runner.dtype  # both keep eleven bits
    return checked_error(np.stack(results), workload.expected(), rounding, workload.layer_count)


def figures(cost: Cost, wall: Timing, device: Timing | None) -> Figures:
    """Converts timings to rates: by wall time for a whole model, and by device time for a kernel."""
    rated = wall if cost.tokens or cost.items or device is None else device
    seconds = rated.seconds / cost.calls
    rates = {
        "tokens/s": cost.tokens,
        "items/s": cost.items,
        "GB/s": cost.nbytes / 1e9,
        "TFLOP/s": cost.flops / 1e12,
    }
    result = {name: amount / seconds for name, amount in rates.items() if amount}
    if rated is wall:
        result["wall µs"] = 1e6 * seconds
    if device:
        result["device µs"] = 1e6 * device.seconds / cost.calls
        if rated is wall:
            result["host µs"] = result["wall µs"] - result["device µs"]
    return result | {"spread %": 100 * rated.spread}


def copy_bandwidth(nbytes: int, timed: bool) -> Figures:
    """Measures a device-to-device copy, counting the bytes read and the bytes written."""
    import cupy

    runtime, calls = cupy.cuda.runtime, 4
    data = np.random.default_rng(0).integers(1 << 63, size=nbytes // 8)
    source = cupy.asarray(data)
    target = cupy.empty_like(source)

    def step() -> None:
        for _ in range(calls):
            runtime.memcpyAsync(target.data.ptr, source.data.ptr, nbytes, runtime.memcpyDeviceToDevice, 0)
        runtime.streamSynchronize(0)

    step()
    if not np.array_equal(target.get(), data):
        raise AssertionError("the copy differs from its source")
    cost = Cost(calls=calls, nbytes=2 * nbytes)
    measured = figures(cost, wall := wall_time(step), device_time(step, wall)) if timed else _counts(step)
    return measured | {"GPU": runtime.getDeviceProperties(0)["name"].decode()}


def _counts(step: Callable[[], None]) -> Figures:
    with emulator.measure() as measured:
        step()
    return dict(measured.totals)
