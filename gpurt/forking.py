"""Keeps sessions usable in a process that forks while its other threads are loading, planning or running."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock that is free in a forked child, unless the forking thread itself holds it.

    The child sees the guarded state as another thread left it, so each change must leave that state usable.
    """
    lock = threading.RLock()
    _locks.add(lock)
    return lock


_barriers: weakref.WeakSet[Any] = weakref.WeakSet()  # a lock for each thread, all of which a fork takes
_forking: Any = fork_safe_lock()  # guards `_barriers`


class _ThreadBarrier(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _forking:
            _barriers.add(self.lock)


_barrier = _ThreadBarrier()
_taken: list[Any] = []


def delaying_forks(function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """Calls `function` while blocking `fork`, which hangs the parent if OpenBLAS's threads are busy."""
    with _barrier.lock:
        return function(*arguments, **keywords)


def _before_fork() -> None:
    _forking.acquire()
    for lock in _barriers:
        lock.acquire()
        _taken.append(lock)


def _after_fork() -> None:
    while _taken:
        _taken.pop().release()
    _forking.release()


def _after_fork_in_child() -> None:
    for lock in (*_locks, *_cached_property_locks()):
        if not lock._is_owned():
            lock._at_fork_reinit()
    _after_fork()


def _cached_property_locks() -> list[Any]:
    """Returns the locks of gpurt's `cached_property`s, which Python 3.11 shares between instances."""
    if sys.version_info >= (3, 12):
        return []
    modules = [module for name, module in sys.modules.items() if name.startswith("gpurt.") and module]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    members = (member for each in classes for member in vars(each).values())
    return [vars(member)["lock"] for member in members if isinstance(member, functools.cached_property)]


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
