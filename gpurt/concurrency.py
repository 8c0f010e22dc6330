"""A semaphore and worker threads that Ctrl-C cannot leave stuck.

A signal's handler may raise between any two calls of Python code. So `acquire()` followed by `try` can leak,
and so can any `__enter__` written in Python: those of `contextmanager`, `Condition` and `Semaphore`, and with
them `Future` and `ThreadPoolExecutor`. A `with` statement over methods written in C cannot.
"""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = min(os.cpu_count() or 1, 8)  # a container may have far fewer cores than it sees


class Semaphore(queue.SimpleQueue[object]):
    """For `with` only. Each item in the queue is a permit."""

    def __init__(self, permits: int) -> None:
        for _ in range(permits):
            self.put(None)

    __enter__: Any = queue.SimpleQueue.get
    __exit__: Any = queue.SimpleQueue.put  # it takes three arguments too, and ignores the last two


def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int = MAX_WORKERS,
    meanwhile: Callable[[], object] | None = None,
) -> list[Result]:
    """Maps in several threads. The caller's is one of them, once it has called `meanwhile`.

    A failure drops the items that have not begun, and is raised when those in progress have ended.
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
            threading.Thread(target=assist, args=(busy,), name="gpurt worker", daemon=True).start()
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
