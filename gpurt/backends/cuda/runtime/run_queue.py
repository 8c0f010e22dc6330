"""Queues runs on one stream with no wait between them, as the iterations of a loop need.

While a queue is open, all of its thread's allocations and copies are ordered on that stream too. So memory
that is dropped is reused only by later work, and the host waits only where it reads or uploads a tensor.
"""

import contextvars
from collections import ChainMap
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpurt.backends.cuda.driver.device_guard import Event
from gpurt.backends.cuda.driver.memory import queued_streams
from gpurt.backends.cuda.runtime.context import ContextPool, DeviceChecks, ExecutionContext

Result = TypeVar("Result")

# The host stays within two batches of the GPU, so that Ctrl-C and `terminate` have little to wait for. A
# batch is this many kernels, or fewer if they are large.
BATCH_KERNELS = 1024
BYTES_PER_KERNEL = 8 << 20


class RunQueue:
    """The runs that one thread has queued on an execution context."""

    def __init__(self, pool: ContextPool, context: ExecutionContext) -> None:
        self.pool, self.context = pool, context
        self.outside = contextvars.copy_context()  # for the user's code, which must not join the queue
        # By executable, which this keeps alive with its kernels and weights until its runs have ended.
        self._checks: dict[object, DeviceChecks] = {}
        self._batch_cost = 0
        self._end_of_last_batch: Any = None
        self._block = np.empty(0, np.uint8)
        self._block_view = self._block.data, 0

    def admit(self, executable: object, checks: DeviceChecks, cost: int) -> None:
        """Prepares for a run of `cost` kernels, or raises the error of a failure that has already shown."""
        if self._batch_cost >= BATCH_KERNELS:
            earlier, self._end_of_last_batch = self._end_of_last_batch, Event(disable_timing=True)
            self._end_of_last_batch.record(self.context.stream)
            self._batch_cost = 0
            if earlier is not None:
                earlier.synchronize()
        if self.context.failure[0]:
            self.wait()
        self._batch_cost += cost
        self._checks[executable] = checks

    def parameter_block(self, nbytes: int) -> tuple[memoryview, int]:
        """Returns host memory for a run's parameter block, and its address.

        It must be pageable. CUDA takes its own copy of that when an upload is queued, so the next run may
        overwrite it at once. Pinned memory would be read only when the upload's turn came.
        """
        if nbytes > len(self._block):
            self._block = np.empty(nbytes, np.uint8)
            self._block_view = self._block.data, self._block.ctypes.data
        return self._block_view

    def wait(self) -> None:
        """Waits for all the runs, and raises the error of the first device check that failed."""
        self.context.stream.synchronize()
        self.context.raise_any_failure(ChainMap(*self._checks.values()))
        self._checks.clear()
        self._batch_cost, self._end_of_last_batch = 0, None


current_queue: contextvars.ContextVar[RunQueue | None] = contextvars.ContextVar("current_queue", default=None)


def run_queued(pool: ContextPool, device_id: int, work: Callable[[], Result]) -> Result:
    """Calls `work` with a queue open, and then waits for it. Nested calls share the outermost queue."""

    def run_on(context: ExecutionContext) -> Result:
        queue = RunQueue(pool, context)
        current_queue.set(queue)
        queued_streams.set({device_id: context.stream})
        context.failure[0] = 0
        try:
            return work()
        except KeyboardInterrupt:
            context.stream.synchronize()
            context.failure[0] = 0  # its error would replace the interrupt
            raise
        finally:
            queue.wait()  # a failed check replaces any later error, which its wrong values may have caused

    if current_queue.get() is not None:
        return work()
    return pool.lend(lambda context: contextvars.copy_context().run(run_on, context))
