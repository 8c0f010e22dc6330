"""A semaphore and worker threads that Ctrl-C cannot leave stuck.

A signal's handler may raise between any two calls of Python code. So `acquire()` followed by `try` can leak,
and so can any `__enter__` written in Python: those of `contextmanager`, `Condition` and `Semaphore`, and with
them `Future` and `ThreadPoolExecutor`. A `with` statement over methods written in C cannot.
"""

import atexit
import functools
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar

from gpurt.forking import fork_safe_lock

Item = TypeVar("Item")
Result = TypeVar("Result")
Job: TypeAlias = Callable[[], object]

MAX_WORKERS = min(os.cpu_count() or 1, 8)  # a container may have far fewer cores than it sees
_POLL_SECONDS = 0.002
_busy: weakref.WeakSet[Any] = weakref.WeakSet()  # a lock for each thread of a Prefetcher


class Semaphore(queue.SimpleQueue[object]):
    """An interrupt-safe semaphore, for `with` only. Each item in the queue is a permit."""

    def __init__(self, permits: int) -> None:
        for _ in range(permits):
            self.put(None)

    __enter__: Any = queue.SimpleQueue.get
    __exit__: Any = queue.SimpleQueue.put  # it takes three arguments too, and ignores the last two


def _start_in_new_thread(job: Job) -> None:
    threading.Thread(target=job, name="gpurt worker", daemon=True).start()


def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int = MAX_WORKERS,
    meanwhile: Job | None = None,
    start: Callable[[Job], object] = _start_in_new_thread,
) -> list[Result]:
    """Maps over `items` in several threads. The caller's joins in once it has called `meanwhile`.

    A failure drops the items that have not begun, and is raised when those in progress have ended. `start`
    hands a job to another thread. Nothing waits for a job that has not begun.
    """
    pending = deque(enumerate(items))
    results: list[Any] = [None] * len(pending)
    failures: list[BaseException] = []

    def drain() -> None:
        while True:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            results[index] = function(item)

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except BaseException as error:
                failures.append(error)
                pending.clear()

    helpers = [threading.Lock() for _ in range(min(workers, len(pending)) - (meanwhile is None))]
    try:
        for busy in helpers:
            start(functools.partial(assist, busy))
        if meanwhile is not None:
            meanwhile()
        drain()
    finally:
        pending.clear()
        for busy in helpers:
            with busy:  # a helper that has yet to take its lock will find nothing to do
                pass
    if failures:
        raise failures.pop(0)
    return results


class Prefetcher(Generic[Item, Result]):
    """Computes `function(item)` in background threads, in order. Callers poll, and so hold no lock."""

    def __init__(self, function: Callable[[Item], Result]) -> None:
        self._function, self._workers, self._is_closed = function, 0, False
        self._pending: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outcomes: dict[Item, tuple[Any, BaseException | None] | None] = {}

    def start(self, items: Iterable[Item]) -> None:
        """Queues the items that have not been queued yet."""
        for item in items:
            if item not in self._outcomes:
                self._outcomes[item] = None
                self._pending.put(item)
                if self._workers < MAX_WORKERS:
                    self._workers += 1
                    _busy.add(busy := fork_safe_lock())
                    threading.Thread(
                        target=self._work, args=(busy,), name="gpurt worker", daemon=True
                    ).start()

    def wait(self, items: Iterable[Item], seconds: float) -> bool:
        """Returns whether the items finish within `seconds`. Those never started do not count."""
        deadline = time.monotonic() + seconds
        for item in items:
            while self._outcomes.get(item, ()) is None:
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        return True

    def result(self, item: Item) -> Result:
        """Waits for an item, queuing it if need be, and returns its result or raises its error."""
        self.start([item])
        while (outcome := self._outcomes[item]) is None:
            time.sleep(_POLL_SECONDS)
        result: Result
        result, error = outcome
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Drops the items that have not begun. The process does not exit before the others have ended."""
        self._is_closed = True
        for _ in range(self._workers):
            self._pending.put(None)

    def _work(self, busy: "threading.RLock") -> None:
        while True:
            item = self._pending.get()
            with busy:
                if self._is_closed:
                    return
                try:
                    self._outcomes[item] = self._function(item), None
                except BaseException as error:
                    self._outcomes[item] = None, error


@atexit.register
def _await_prefetchers() -> None:
    """Waits at exit for running calls: a library torn down under one may crash the process."""
    for busy in list(_busy):
        with busy:
            pass
