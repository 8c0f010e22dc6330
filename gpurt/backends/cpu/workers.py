"""The worker threads that large plans split their steps among, in place of BLAS's own threads.

BLAS's threads speed up only GEMM, and spin for a while after each call, so other threads would have to fight
them for the cores. A run therefore uses one kind or the other.
"""

import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpurt import dims, prims
from gpurt.backends.cpu.threads import call_with_threads, keep_thread_serial, threads_taken_from_blas
from gpurt.concurrency import Job
from gpurt.dims import Dim
from gpurt.plan.elementwise_fusion import CHAIN
from gpurt.prims import Node
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.custom_call import CUSTOM_CALL
from gpurt.prims.determinant import DETERMINANT, INVERSE
from gpurt.prims.experts import EXPERT_MATMUL
from gpurt.prims.parallel import SMALLEST_SHARED_ARRAY, ThreadTeam, current_team, useful_threads
from gpurt.prims.parallel_gemm import gemm_microseconds
from gpurt.prims.pools import POOL

Result = TypeVar("Result")

_NEED_BLAS_THREADS = {CUSTOM_CALL, DETERMINANT, INVERSE, EXPERT_MATMUL}  # they do not split their own work
_SPLIT_INTO_BLOCKS = {CHAIN, POOL, prims.NORMALIZE, prims.SOFTMAX}
_ELEMENTS_PER_MICROSECOND = 1000  # of a few elementwise passes


class _WorkerPool:
    """Daemon threads that sleep between jobs. All sessions share them, and no run waits for a busy one."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def team(self, size: int) -> ThreadTeam:
        """Returns a team of the caller and `size - 1` workers, which are started on first use."""
        with contextlib.suppress(RuntimeError):  # no new threads, as at exit: the caller does their tasks
            while len(self._threads) < size - 1:
                thread = threading.Thread(target=self._work, name="gpurt CPU worker", daemon=True)
                thread.start()
                self._threads.append(thread)
        return ThreadTeam(size, self._jobs.put if self._threads else lambda job: None)

    def _work(self) -> None:
        keep_thread_serial()
        while True:
            self._jobs.get()()


_pool = _WorkerPool()

if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=lambda: _WorkerPool.__init__(_pool))


def call_with_workers(limit: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `function` with a team of as many threads as BLAS had, or `limit` if that is fewer and not 0."""

    def call_with_team() -> Result:
        size = min(threads_taken_from_blas(), _usable_cores())
        size = min(size, limit) if limit > 0 else size
        current_team.set(_pool.team(size) if size > 1 else None)
        return function(*arguments)

    return call_with_threads(1, lambda: contextvars.copy_context().run(call_with_team))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gains_from_workers(nodes: Sequence[Node]) -> bool:
    """Whether a plan has more work in steps that workers can split than in GEMVs.

    A GEMV is too short for waking a worker, so BLAS's spinning threads do better at it.
    """
    balance = 0.0
    for node in nodes:
        if node.primitive in _NEED_BLAS_THREADS:
            return False
        size = dims.upper_bound(node.outputs[0].size)
        if node.primitive in (prims.MATMUL, CONVOLVE, DENSE_ATTENTION) and size:
            groups, m, n, k = map(dims.upper_bound, _gemm_sizes(node))
            microseconds = gemm_microseconds(groups, m, n, k)
            if useful_threads(microseconds) > 1:
                balance += -microseconds if m == 1 else microseconds
        elif node.primitive in _SPLIT_INTO_BLOCKS and size >= SMALLEST_SHARED_ARRAY:
            balance += size / _ELEMENTS_PER_MICROSECOND
    return balance > 0


def _gemm_sizes(node: Node) -> tuple[Dim, Dim, Dim, Dim]:
    """Returns the groups, M, N and K of a node that is mostly GEMM, with any batch counted into M."""
    shape, second = node.outputs[0].shape, node.operands[1].shape
    if node.primitive is prims.MATMUL:
        return 1, dims.product(shape[:-1]), shape[-1], second[-2]
    if node.primitive is DENSE_ATTENTION:
        return shape[2], shape[0] * shape[1], second[1], second[3] + shape[3]
    groups = node.attributes["groups"]
    return groups, shape[0] * dims.product(shape[2:]), second[0] // groups, dims.product(second[1:])
