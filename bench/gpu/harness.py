"""Runs cases in child processes, so that none can crash, hang or poison the others."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

Figures = dict[str, Any]

OURS = "gpurt"
_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Case:
    """One check or measurement on one runtime."""

    name: str
    runtime: str
    function: Callable[[], Figures]
    """Must be picklable. It raises if the answer is wrong."""
    timeout: float = 90
    exclusive: bool = True
    """Whether it needs the machine to itself."""

    def __str__(self) -> str:
        return f"{self.name} {self.runtime}"


@dataclass(frozen=True)
class Result:
    name: str
    runtime: str
    status: str
    """One of: ok, failed, crashed, timed out, not run."""
    figures: Figures = field(default_factory=dict)
    error: str = ""


def run_cases(cases: Iterable[Case], deadline: float, at_once: int = 1) -> Generator[Result, None, None]:
    """Yields a result for every case, in order, by the time that `time.monotonic()` reaches `deadline`.

    Starting CUDA takes seconds, so a worker serves until a case goes wrong or the runtime changes.
    """
    workers: dict[int, _Worker] = {}  # of each thread

    def run(case: Case) -> Result:
        if (left := deadline - time.monotonic()) <= 0:
            return Result(case.name, case.runtime, "not run", error="the deadline had passed")
        worker = workers.get(threading.get_ident())
        if worker and worker.runtime != case.runtime:
            worker.stop()
        if worker is None or worker.is_stopped:
            worker = workers[threading.get_ident()] = _Worker(case.runtime)
        result = worker.run(case, min(case.timeout, left))
        if result.status != "ok":
            worker.stop()
        return result

    with ThreadPoolExecutor(at_once) as pool:
        try:
            yield from pool.map(run, cases)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in list(workers.values()):
                worker.stop()


class _Worker:
    """A child process that runs the cases of one runtime."""

    def __init__(self, runtime: str) -> None:
        self.runtime = runtime
        self.is_stopped = False
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end,))
        self._process.start()
        far_end.close()

    def run(self, case: Case, timeout: float) -> Result:
        try:
            self._pipe.send(case)
            if not self._pipe.poll(timeout):
                return Result(case.name, case.runtime, "timed out", error=f"no answer in {timeout:.0f} s")
            result: Result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            return Result(case.name, case.runtime, "crashed", error=f"exit status {self._process.exitcode}")
        return result

    def stop(self) -> None:
        """Ends the worker and whatever it started, such as torch.compile's compilers."""
        if self.is_stopped:
            return
        self.is_stopped = True
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # it may not have made its group yet
        self._process.join(_EXIT_SECONDS)


def _serve(pipe: Connection) -> None:
    """The worker's main loop: receives cases and sends back results."""
    os.setsid()
    faulthandler.enable()
    with contextlib.suppress(EOFError):
        while True:
            case: Case = pipe.recv()
            try:
                result = Result(case.name, case.runtime, "ok", case.function())
            except BaseException:  # the emulator's faults are not Exceptions
                result = Result(case.name, case.runtime, "failed", error=traceback.format_exc())
            pipe.send(result)
            gc.collect()  # so that this case's device memory is not freed in the middle of the next
