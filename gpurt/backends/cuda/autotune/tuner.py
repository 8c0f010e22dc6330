"""The autotuner: checks and times the kernel candidates of a plan, before the plan first runs.

Every problem's heuristic choice is checked against its family's general variant. The remaining time goes to
timing the best few candidates, the costliest problem first. A session decides each problem once, so its
outputs keep their bits; a problem that was not timed is left to a later session.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tqdm import tqdm  # type: ignore[import-untyped]

from gpurt.backends.cuda import lowering
from gpurt.backends.cuda.autotune.settings import TuningMode, TuningSettings
from gpurt.backends.cuda.autotune.store import TuningStore
from gpurt.backends.cuda.autotune.testbed import Testbed
from gpurt.backends.cuda.autotune.tolerance import COMPARE
from gpurt.backends.cuda.autotune.trial import TuningTrial
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.driver.memory import CudaAllocator, using_device
from gpurt.backends.cuda.runtime.weights import CudaWeights
from gpurt.backends.cuda.select import Selection, selections_of
from gpurt.backends.cuda.steps import weight_buffers
from gpurt.backends.cuda.target import CudaTarget, TuningResult
from gpurt.plan.plan import Plan

BUDGET_SECONDS = 5.0  # for a session
_PLAN_SHARE = 0.6  # of what is left, so that a prompt's plan leaves time for the decode step's
_FIRST_USE_CANDIDATES = 5


class Autotuner:
    """Lowers one session's plans, and tunes the problems that it has not seen before."""

    def __init__(
        self,
        target: CudaTarget,
        settings: TuningSettings,
        allocator: CudaAllocator,
        weights: CudaWeights,
        logger: logging.Logger,
    ) -> None:
        self._mode, self._allocator, self._weights, self._logger = settings.mode, allocator, weights, logger
        self._results = dict(target.tuned)
        self._target = replace(target, tuned=self._results)
        self._seen: set[str] = set()
        self._seconds_left = float("inf") if self._mode is TuningMode.EXHAUSTIVE else BUDGET_SECONDS
        self._lock = threading.Lock()
        self._store = None if self._mode is TuningMode.OFF else TuningStore.for_gpu(settings, target)
        if self._store is None:
            return
        if self._mode is TuningMode.EXHAUSTIVE:
            self._results.clear()
            self._store.update({})  # a named file is made even with nothing to tune
        elif settings.file is None:  # a file's results came with the target
            self._store.reject_crashed()
            self._results.update(self._store.read())

    @contextlib.contextmanager
    def lowered(self, plan: Plan) -> Iterator[StepBuilder]:
        """Yields the plan lowered with tuned kernels. Weights uploaded for tuning stay until the end."""
        with self._lock:
            builder, held = lowering.lower(plan, self._target), None
            new: dict[str, list[Selection]] = {}
            for selection in selections_of(builder):
                if selection.family.is_tuned and selection.key not in self._seen:
                    new.setdefault(selection.key, []).append(selection)
            if pending := {key: layers for key, layers in new.items() if self._needs_tuning(layers[0])}:
                held = self._tune(builder, pending)
                builder = lowering.lower(plan, self._target)
            self._seen.update(new)
        yield builder
        del held

    def _needs_tuning(self, selection: Selection) -> bool:
        """Whether the problem has several candidates and no valid final result."""
        if self._mode is TuningMode.OFF:
            return False
        names = list(map(str, selection.family.candidates(selection.problem, self._target)))
        result = self._results.get(selection.key)
        is_decided = result is not None and result.is_final and result.winner in {*names} - {*result.rejected}
        return len(names) > 1 and not is_decided

    def _with_progress(self, trials: list[TuningTrial], title: str) -> Iterable[TuningTrial]:
        """Adds a progress bar in exhaustive mode only, since even a disabled bar starts a thread."""
        is_shown = self._mode is TuningMode.EXHAUSTIVE
        return tqdm(trials, title, unit="problem", leave=False, disable=None) if is_shown else trials

    def _tune(self, builder: StepBuilder, selections: Mapping[str, Sequence[Selection]]) -> object:
        """Checks and times the problems within the budget. Returns the plan's weights, to keep them alive."""
        assert self._store is not None
        trials = []
        for key, layers in selections.items():
            try:
                trials.append(TuningTrial(layers, builder, self._results.get(key, TuningResult("")).rejected))
            except Exception as error:  # a mistake in tuning must not fail the run
                self._logger.warning("%s is not tuned: %r", key, error)
        trials.sort(key=lambda trial: -trial.work)
        is_exhaustive = self._mode is TuningMode.EXHAUSTIVE
        most = None if is_exhaustive else _FIRST_USE_CANDIDATES
        # A user's file is written only when that is asked for.
        store = self._store if is_exhaustive or not self._store.is_user_file else None
        with (
            using_device(self._allocator.device_id, "tuning kernels"),
            contextlib.closing(
                Testbed(builder, self._allocator, self._weights, store, self._logger)
            ) as testbed,
        ):
            estimates = [kernel for trial in trials for each in trial.programs[:1] for kernel in each.kernels]
            testbed.compile([*estimates, COMPARE, *(k for trial in trials for k in trial.general.kernels)])
            # The plan needs these two anyway, so they do not count against the budget.
            held = self._weights.upload(
                weight_buffers(builder.steps), lambda: testbed.await_compiler(estimates, float("inf"))
            )
            start = time.monotonic()
            deadline = start + _PLAN_SHARE * self._seconds_left
            if self._seconds_left > 0:
                testbed.compile(
                    k for trial in trials for each in trial.challengers(most) for k in each.kernels
                )

            for trial in self._with_progress(trials, "Checking"):
                self._results[trial.key] = testbed.check(trial)
            for trial in self._with_progress(trials, "Timing"):
                kernels = [kernel for each in trial.challengers(most) for kernel in each.kernels]
                if trial.is_checked and testbed.await_compiler(kernels, deadline - time.monotonic()):
                    self._results[trial.key] = testbed.benchmark(trial, most)
            self._seconds_left -= time.monotonic() - start
        if store is not None:
            store.update({trial.key: self._results[trial.key] for trial in trials if trial.is_checked})
        return held
