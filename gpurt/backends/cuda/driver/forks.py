"""CUDA's state does not survive a fork: a child of a process that has started CUDA can never use it."""

import os

from gpurt import errors

CURE = "start workers with `multiprocessing.get_context('spawn')`, or fork before anything uses CUDA"

_has_started = _is_inherited = False


def note_cuda_started() -> None:
    global _has_started
    _has_started = True


def is_inherited() -> bool:
    """Whether this process was forked from one that had started CUDA."""
    return _is_inherited


def check() -> None:
    """Raises if CUDA is unusable because of a fork."""
    if _is_inherited:
        raise errors.Fail(
            "CUDA cannot be used here, because this process was forked from one that had started it, "
            f"as a session on the GPU or a listing of providers or devices does. Cure: {CURE}"
        )


def _note_fork() -> None:
    global _is_inherited
    _is_inherited = _has_started


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_note_fork)
