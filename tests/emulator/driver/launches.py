"""Issuing a kernel to a stream."""

from collections.abc import Callable

from ..accounting import LaunchRecord
from .device import gpu
from .errors import DriverError, Status
from .kernels import Extent, Kernel, Launch
from .overlap import RunningKernels


def launch(
    function: int, grid: Extent, block: Extent, shared_bytes: int, stream: int, pointers: int, dependent=False
) -> None:
    kernel, permissions = gpu.resolve(function, Kernel), gpu.take_permissions()
    if kernel.module.device != permissions.device:
        raise gpu.not_current(f"the module of {kernel.name}", kernel.module.device)
    if dependent and kernel.module.hardware.capability < 90:
        raise DriverError(Status.NOT_SUPPORTED, "a dependent launch needs sm_90 or later")
    kernel.check_launch(grid, block, shared_bytes)
    issued = Launch(
        kernel, grid, block, shared_bytes, kernel.copy_arguments(pointers), permissions, dependent
    )
    issue_kernel(stream, issued.run, dependent)


def issue_kernel(handle: int, run: Callable[[RunningKernels], LaunchRecord], dependent: bool = False) -> None:
    """Queues a kernel. `run` receives the kernels that may still be running, and adds itself to them."""
    stream = gpu.stream_for_launch(handle)
    # Work runs only when it is waited for, so the kernels before an empty queue have ended.
    follows_on = bool(dependent and stream.overlap and (stream.queue or stream.capture))
    overlap = stream.overlap = stream.overlap if follows_on else RunningKernels()

    def work():
        if not follows_on:
            overlap.clear()  # of a graph's last replay
        gpu.counters.count_launch(run(overlap))

    gpu.streams.issue(stream, work)
