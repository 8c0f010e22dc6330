"""The worker threads that large runs split their steps among, while BLAS is held to one thread."""

import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from gpurt.backends.cpu.threads import call_with_threads, keep_thread_serial, threads_taken_from_blas
from gpurt.concurrency import Job
from gpurt.prims.parallel import ThreadTeam, current_team

Result = TypeVar("Result")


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
