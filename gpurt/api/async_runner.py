"""The threads behind `run_async`."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

# (outputs, user data, error message). A failed run has no outputs, and one that succeeds has "".
RunCallback: TypeAlias = Callable[[list[Any], Any, str], object]

_THREADS = 4  # as many as run at once on CUDA


class AsyncRunner:
    """A session's thread pool for `run_async`. Threads start on demand; exit waits for queued runs."""

    def __init__(self) -> None:
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork keeps no threads

    def submit(self, run: Callable[[], list[Any]], callback: RunCallback, user_data: Any) -> None:
        if not callable(callback):
            raise TypeError(f"the callback must be callable, not {callback!r}")
        pool = self._pools.setdefault(os.getpid(), ThreadPoolExecutor(_THREADS, "gpurt-run"))
        try:
            pool.submit(_run_and_report, run, callback, user_data)
        except BaseException:  # an interrupt may have left one of its locks held; its queued runs go on
            self._pools.pop(os.getpid(), None)
            raise


def _run_and_report(run: Callable[[], list[Any]], callback: RunCallback, user_data: Any) -> None:
    try:
        outputs, problem = run(), ""
    except Exception as error:
        outputs, problem = [], f"{type(error).__name__}: {error}"
    try:
        callback(outputs, user_data, problem)
    except Exception as error:  # nobody waits on the future, which would swallow it
        sys.excepthook(type(error), error, error.__traceback__)
