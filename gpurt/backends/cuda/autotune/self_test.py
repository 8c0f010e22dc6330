"""Tries `wgmma`, bulk copies and dependent launch in a child process, before a session relies on them.

A fault that kills the CUDA context cannot be caught in the process that it happens in. `self_test_models` is
the child's side. The verdict is kept for each GPU model and each version of the driver and of gpurt.
"""

import contextlib
import hashlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpurt import caches
from gpurt.backends.cuda.autotune.settings import wants_self_test
from gpurt.backends.cuda.autotune.store import machine_digest
from gpurt.backends.cuda.target import SELF_TESTED, CudaTarget, features_of
from gpurt.forking import fork_safe_lock

READY, PASSED = "gpurt self-test: ready", "gpurt self-test: passed"  # lines that the child prints
_CHILD = "gpurt.backends.cuda.autotune.self_test_models"
_TIMEOUT_SECONDS = 120
_SENT_FROM_OUTSIDE = (2, 9, 15)  # SIGINT, SIGKILL and SIGTERM say nothing of the kernels
_VERDICTS = {b"true": None, b"false": "it failed in an earlier process; `gpurt doctor` runs it again"}


@dataclass
class _LazyVerdict:
    """The self-test's result, computed by the first thread to ask. If that is interrupted, the next."""

    compute: Callable[[], str | None]
    _result: list[str | None] = field(default_factory=list)
    _lock: "threading.RLock" = field(default_factory=fork_safe_lock)

    def get(self) -> str | None:
        """Returns why the self-test failed, or None if it passed."""
        with self._lock:
            if not self._result:
                self._result.append(self.compute())
            return self._result[0]


_started: dict[str, _LazyVerdict] = {}  # by the name of the verdict's file


def is_needed(target: CudaTarget) -> bool:
    return wants_self_test() and not SELF_TESTED.isdisjoint(features_of(target.architecture))


def start(target: CudaTarget, device_id: int) -> Callable[[], str | None]:
    """Starts the self-test unless its result is cached. Returns a function that waits for any failure."""
    if not is_needed(target):
        return lambda: None
    path = _verdict_file(target)

    def compute() -> str | None:
        with contextlib.suppress(OSError, KeyError):
            failure = _VERDICTS[path.read_bytes()]
            caches.mark_used(path)
            return failure
        return _run_child(target, device_id)

    verdict = _LazyVerdict(compute)
    if _started.setdefault(path.name, verdict) is verdict:
        threading.Thread(target=verdict.get, name="gpurt self-test", daemon=True).start()
    return _started[path.name].get


def run_again(target: CudaTarget, device_id: int) -> str | None:
    """Tests the GPU's Hopper features again, and caches the result. Returns why they failed, or None."""
    verdict = _started[_verdict_file(target).name] = _LazyVerdict(lambda: _run_child(target, device_id))
    return verdict.get()


def _run_child(target: CudaTarget, device_id: int) -> str | None:
    """Runs the child process, and returns why it failed or could not run. Only a real verdict is cached."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return "it cannot run, because this program has no Python interpreter to start"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", _CHILD],
            input=pickle.dumps((target, device_id)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            start_new_session=True,  # the terminal's Ctrl-C is not for it
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as late:
        output, problem = late.stdout or b"", f"it did not finish in {_TIMEOUT_SECONDS} s"
    except Exception as error:  # whatever it is, a session must not wait for ever
        output, problem = b"", str(error)
    else:
        output = b"" if -child.returncode in _SENT_FROM_OUTSIDE else child.stdout
        problem = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        problem = problem or f"its process ended with status {child.returncode}"
    has_passed = PASSED.encode() in output
    if not has_passed and (READY.encode() not in output or "out of GPU memory" in problem):
        return f"it cannot run: {problem}"
    with contextlib.suppress(OSError):
        caches.write_whole(_verdict_file(target), b"true" if has_passed else b"false")
    return None if has_passed else f"it failed: {problem}"


def _verdict_file(target: CudaTarget) -> Path:
    """Returns the path of the cached result. A compiled model has its own, for its own kernels."""
    held = target.precompiled and hashlib.sha256(repr(sorted(target.precompiled)).encode()).hexdigest()
    return caches.TUNING.folder / f"sm_{target.architecture}-self-test-{machine_digest(target, [held])}.json"
