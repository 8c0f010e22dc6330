"""Makes one GPU current without ever creating a CUDA context on another.

A thread starts on GPU 0, with no context. `cudaSetDevice(0)` makes one there, and so does nearly any other
call of the runtime, `cudaFree` included. It holds hundreds of MB, and fails on a GPU that another process has
to itself. So gpurt switches contexts through the driver, which can return a thread to having none, and each
of CuPy's objects that it keeps is destroyed with its own GPU current.
"""

import atexit
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
from cuda.bindings import driver as bindings
from cupy.cuda import driver, runtime

from gpurt.backends.cuda.driver import forks
from gpurt.backends.cuda.driver.launch import checked


@functools.cache
def _primary_context(device_id: int) -> int:
    """Retains, for good, the GPU's primary context, which CuPy and PyTorch use too."""
    (device,) = checked(*bindings.cuDeviceGet(device_id))
    (context,) = checked(*bindings.cuDevicePrimaryCtxRetain(device))
    atexit.register(_leave_current, int(context))
    return int(context)


def _leave_current(context: int) -> None:
    """Makes a context current at exit, when CuPy frees what is left without the finalizers below."""
    if not forks.is_inherited() and not driver.ctxGetCurrent():
        driver.ctxSetCurrent(context)


def is_current(device_id: int) -> bool:
    return bool(driver.ctxGetCurrent() == _primary_context(device_id))


@contextmanager
def device_guard(device_id: int) -> Iterator[None]:
    """Makes the GPU current in this thread, and restores the previous one afterwards."""
    is_selected = runtime.getDevice() == device_id  # first, since it starts the driver
    wanted = _primary_context(device_id)
    # CUDA would bind the selected GPU's context by itself, so that one stays, which saves later calls.
    previous = driver.ctxGetCurrent() or (wanted if is_selected else 0)
    try:
        driver.ctxSetCurrent(wanted)
        yield
    finally:
        driver.ctxSetCurrent(previous)


def release_on(device_id: int, release: Callable[[], Any]) -> None:
    """Calls `release` with the GPU current, from any thread. In a forked child it does nothing."""
    if not forks.is_inherited():
        with device_guard(device_id):
            release()


class OwnedByDevice:
    """Mixin for a CUDA resource that is destroyed with the GPU current on which it was created."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._owning_device = runtime.getDevice()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_owning_device"):
            release_on(self._owning_device, self._destroy)

    def _destroy(self) -> None:
        super().__del__()  # type: ignore[misc]


class GuardedStream(OwnedByDevice, cupy.cuda.Stream):  # type: ignore[misc]
    pass


class Event(OwnedByDevice, cupy.cuda.Event):  # type: ignore[misc]
    pass


class PinnedMemory(OwnedByDevice, cupy.cuda.PinnedMemory):  # type: ignore[misc]
    pass


class GuardedMemory(OwnedByDevice, cupy.cuda.Memory):  # type: ignore[misc]
    def _destroy(self) -> None:
        address, self.ptr = self.ptr, 0  # type: ignore[has-type]
        runtime.free(address)


class CudaGraph(OwnedByDevice):
    """A CUDA graph, created by ending the stream's capture."""

    def __init__(self, stream: Any) -> None:
        self.launch = stream.end_capture().launch  # the only reference to CuPy's graph
        super().__init__()

    def _destroy(self) -> None:
        del self.launch
