"""Finalizers that run when their owner is collected, or at exit in stages: users before what they use."""

import enum
import sys
import weakref
from collections.abc import Callable
from typing import Any


class ReleaseStage(enum.IntEnum):
    USERS = 0  # sessions and streams
    ARRAYS = 1
    ALLOCATORS = 2
    LIBRARIES = 3


_pending: list[dict[object, Callable[[], Any]]] = [{} for _ in ReleaseStage]


def when_dropped(
    owner: object, stage: ReleaseStage, release: Callable[[], Any], also_in: dict[object, Any] | None = None
) -> Callable[[], Any]:
    """Calls `release` once, when `owner` is collected or at exit. Returns a function that does it now.

    Until then it is also listed in `also_in`, for `release_all`.
    """
    key, lists = object(), [_pending[stage], *([] if also_in is None else [also_in])]

    def run() -> Any:
        for pending in lists:
            pending.pop(key)
        return release()

    finalizer = weakref.finalize(owner, run)
    finalizer.atexit = False
    for pending in lists:
        pending[key] = finalizer
    return finalizer


def release_all(pending: dict[object, Callable[[], Any]]) -> None:
    """Runs the pending finalizers, newest first."""
    for finalizer in reversed(list(pending.values())):
        finalizer()


def _release_everything() -> None:
    for pending in _pending:
        release_all(pending)


# Not `atexit`: no finalizer can be called once the exit handler of `weakref` has finished.
weakref.finalize(sys, _release_everything)
