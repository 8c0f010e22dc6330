"""Limits BLAS's threads during a run: to `intra_op_num_threads`, or to one while the run uses workers.

The BLAS in numpy's wheels has one setting for the whole process. While runs overlap, the lowest of their
limits holds, so that none exceeds its own. A setting is never raised, and it is put back after the last run.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, ThreadpoolController

from gpurt.forking import fork_safe_lock

Result = TypeVar("Result")


class _BlasThreads:
    """One BLAS library's thread count, kept at the lowest limit of the runs in progress."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._holds: dict[object, tuple[int, int]] = {}  # a thread and its limit, by run
        self._unlimited: int | None = None  # known for as long as the count may be lowered

    def hold(self, run: object, limit: int) -> None:
        """Limits the library to `limit` threads until `run` is released."""
        if self._unlimited is None:
            self._unlimited = self._library.get_num_threads()
        self._holds[run] = threading.get_ident(), limit
        self._apply()

    def release(self, run: object) -> None:
        self._holds.pop(run, None)
        self._apply()

    def threads_taken(self) -> int:
        """Returns the count from before the holds if they have brought it down to 1, and otherwise 1."""
        return (self._unlimited or 1) if self._library.get_num_threads() == 1 else 1

    def forget_other_threads(self) -> None:
        self._holds = {run: hold for run, hold in self._holds.items() if hold[0] == threading.get_ident()}
        self._apply()

    def _apply(self) -> None:
        """Sets the thread count to the lowest limit held, or restores it if there is none."""
        if self._unlimited is None:
            return
        count = min([self._unlimited, *(limit for _, limit in self._holds.values())])
        if count != self._library.get_num_threads():
            self._library.set_num_threads(count)
            OpenBLASController.clear_controlling_thread()  # or it would ignore the other threads from now on
        if not self._holds:
            self._unlimited = None


class _LocalBlasThreads(_BlasThreads, threading.local):
    """The same for MKL and for builds on OpenMP, where each calling thread has its own count."""


@functools.cache
def _blas_thread_counts() -> list[_BlasThreads]:
    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [
        _LocalBlasThreads(each) if _is_per_thread(each.info()) else _BlasThreads(each) for each in libraries
    ]


def _is_per_thread(info: dict[str, Any]) -> bool:
    name = info["internal_api"]
    return bool(name == "mkl" or (name == "openblas" and info["threading_layer"] == "openmp"))


_lock = fork_safe_lock()


def _after_fork_in_child() -> None:
    """Drops the limits of other threads' runs, which will never end in the child process."""
    for setting in _blas_thread_counts() if _blas_thread_counts.cache_info().currsize else ():
        setting.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)


def call_with_threads(limit: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `function` with BLAS limited to `limit` threads. A limit below 1 leaves BLAS alone."""
    if limit < 1:
        return function(*arguments)
    run = object()
    try:
        with _lock:
            for setting in _blas_thread_counts():
                setting.hold(run, limit)
        result = function(*arguments)
        _release_limits(run)
    except BaseException:  # not `finally`, since an interrupt may have cut the release itself short
        _release_limits(run)
        raise
    return result


def threads_taken_from_blas() -> int:
    """Returns the threads that BLAS has given up to a limit of 1, or 1 if it cannot be limited."""
    return min((setting.threads_taken() for setting in _blas_thread_counts()), default=1)


def keep_thread_serial() -> None:
    """Limits this thread's BLAS calls to one thread for good, where each thread has its own count."""
    for setting in _blas_thread_counts():
        if isinstance(setting, _LocalBlasThreads):
            setting.hold(threading.current_thread(), 1)


def _release_limits(run: object) -> None:
    with _lock:
        for setting in _blas_thread_counts():
            setting.release(run)
