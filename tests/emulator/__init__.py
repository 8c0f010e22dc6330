"""Emulated GPUs beneath unmodified CuPy. `docs/internals/emulator.md` is the manual."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Iterable, Iterator

from . import faults
from .accounting import LaunchRecord, Measurement
from .faults import Fault, expect_fault
from .hardware import ARCHITECTURES, Hardware
from .import_hooks import when_imported
from .machine import DRIVERS, Machine

__all__ = [
    "ARCHITECTURES",
    "DRIVERS",
    "Fault",
    "LaunchRecord",
    "Measurement",
    "allocated_bytes",
    "confine",
    "contexts_used",
    "expect_fault",
    "expiring_waits",
    "install",
    "installed",
    "limit_memory",
    "measure",
    "paused",
    "played_hardware",
    "played_machine",
    "poison",
    "real_gpu_present",
    "stats",
    "take_faults",
    "when_imported",
]

# When the module on the left has been imported, the emulator calls the function on the right with it.
IMPORT_HOOKS = [
    ("cupy_backends.cuda.api.driver", "driver.cupy_shim:rebind_driver"),
    ("cupy_backends.cuda.api.runtime", "driver.cupy_shim:rebind_runtime"),
    ("cupy", "driver.cupy_shim:adapt_cupy"),
    ("cuda.bindings.driver", "driver.bindings_shim:rebind"),
    ("cuda.pathfinder", "driver.cublaslt_shim:redirect_library"),
    ("pynvml", "driver.nvml:redirect_library"),
    ("gpurt.backends.cuda.driver.hardware", "driver.pci:redirect_folder"),
    ("gpurt.backends.cuda.runtime.executable", "arena_ranges:confine_steps"),
]

_machine: Machine | None = None


def install(arch: str = "sm_90", *, gpus: int | None = None, driver: str = "current") -> None:
    """Makes CuPy call the emulator in place of CUDA. It loads nothing until CuPy is imported."""
    global _machine
    if _machine:
        return
    if "cupy_backends.cuda.api.driver" in sys.modules:
        raise RuntimeError("the emulator must be installed before CuPy is imported")
    _machine = Machine.of(arch, gpus, driver)
    # There is no time to measure here, and the emulator is itself the check.
    os.environ.setdefault("GPURT_TUNING", "0")
    os.environ.setdefault("GPURT_SELF_TEST", "0")
    for name, hook in IMPORT_HOOKS:
        when_imported(name, lambda module, hook=hook: _resolve(hook)(module))


def installed() -> bool:
    return _machine is not None


def played_hardware(card: int = 0) -> Hardware | None:
    return _machine and _machine.cards[card].hardware


def played_machine() -> Machine | None:
    return _machine


def real_gpu_present() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def stats() -> dict[str, int]:
    """Runs all queued work, and returns this process's running totals."""
    with _gpu() as gpu:
        gpu.streams.finish_all()
        return gpu.counters.totals()


@contextlib.contextmanager
def measure() -> Iterator[Measurement]:
    """Measures the work issued in the body. It runs queued work on the way in and on the way out."""
    measurement = Measurement()
    with _gpu() as gpu:
        gpu.streams.finish_all()
    gpu.counters.measurements.append(measurement)
    try:
        yield measurement
    finally:
        with gpu:
            gpu.streams.finish_all()
        gpu.counters.measurements.remove(measurement)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Drops the work issued in the body, so that what remains to be timed is the host's share."""
    with _gpu() as gpu:
        gpu.streams.finish_all()
        before, gpu.streams.paused = gpu.streams.paused, True
    try:
        yield
    finally:
        gpu.streams.paused = before


@contextlib.contextmanager
def expiring_waits() -> Iterator[None]:
    """Lets bounded waits time out in the body: a deadlocked `try_wait` fails, and clocks run fast."""
    kernel = _resolve("driver.kernels:Kernel")
    with _gpu() as gpu:
        gpu.streams.finish_all()
        before, kernel.waits_expire = kernel.waits_expire, True
    try:
        yield
    finally:
        with gpu:
            gpu.streams.finish_all()
            kernel.waits_expire = before


@contextlib.contextmanager
def contexts_used() -> Iterator[set[int]]:
    """Collects the devices whose CUDA context the body, in any thread, creates or uses."""
    gpu = _gpu()
    before, gpu.contexts = gpu.contexts, set()
    try:
        yield gpu.contexts
    finally:
        gpu.contexts = before | gpu.contexts


def allocated_bytes(device: int = 0) -> int:
    """The bytes allocated on a device, the idle blocks of CuPy's pools included."""
    return _gpu().memory.used[device]


@contextlib.contextmanager
def limit_memory(nbytes: int, device: int = 0) -> Iterator[None]:
    """Leaves a device `nbytes` of free memory, beyond what is allocated on the way in."""
    capacity = _gpu().memory.capacity
    before, capacity[device] = capacity[device], allocated_bytes(device) + nbytes
    try:
        yield
    finally:
        capacity[device] = before


def confine(arena_address: int, arena_bytes: int, ranges: Iterable[tuple[int, int, bool]]) -> None:
    """Restricts this thread's next launch to these `(address, nbytes, writable)` ranges of the arena."""
    _gpu().confine(arena_address, arena_bytes, ranges)


def poison(address: int, nbytes: int, stream=0) -> None:
    """Fills device memory with NaN, in order on a CuPy stream or stream handle. No total counts it."""
    with _gpu() as gpu:
        gpu.poison(address, nbytes, getattr(stream, "ptr", stream))


def take_faults() -> list[Fault]:
    """Runs queued work, then returns and forgets every fault that `expect_fault` has not claimed."""
    if f"{__name__}.driver.device" in sys.modules:
        with _gpu() as gpu:
            gpu.streams.finish_all()
    return faults.take_recorded()


def _resolve(reference: str):
    """Imports `module:name` from this package."""
    module, _, name = reference.partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


@functools.cache
def _gpu():
    if not _machine:
        raise RuntimeError("the emulator is not installed")
    return _resolve("driver.device:gpu")
