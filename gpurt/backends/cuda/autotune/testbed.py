"""Compiles, checks and times the programs of one plan's trials, and outlives those that are faulty."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gpurt import dims, errors
from gpurt.backends.cuda.autotune.sandbox import CandidateFault, CandidateHang, Sandbox
from gpurt.backends.cuda.autotune.store import TuningStore
from gpurt.backends.cuda.autotune.tolerance import COMPARE
from gpurt.backends.cuda.autotune.trial import Program, Trial
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.driver import compiler, modules
from gpurt.backends.cuda.driver.memory import CUDA_ERRORS, CudaAllocator, explain_error
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.runtime.context import Context
from gpurt.backends.cuda.runtime.weights import Weight, Weights
from gpurt.backends.cuda.steps import Step, WeightBuffer, shared_bytes_by_kernel, weight_buffers
from gpurt.backends.cuda.target import TuningResult
from gpurt.concurrency import Prefetcher

_ROUNDS = 9
_LEAST_GAIN = 0.02
_abandoned: list[object] = []  # memory that a hung kernel still uses


class Testbed:
    """On the current device."""

    def __init__(
        self,
        builder: StepBuilder,
        allocator: CudaAllocator,
        weights: Weights,
        store: TuningStore | None,
        logger: logging.Logger,
    ) -> None:
        self._target, self._allocator, self._weights = builder.target, allocator, weights
        self._store, self._logger = store, logger
        self._cubins = Prefetcher[str, bytes](lambda source: compiler.cubin_for(source, builder.target))
        self._functions: dict[Kernel, int] = {}
        self._stored: dict[WeightBuffer, Weight] = {}
        self._context: Context | None = Context(allocator, None)  # None after a hang
        # A run finds its operands in L2 only if all that it reads fits there.
        read = {*weight_buffers(builder.steps), *(view.buffer for view in builder.inputs)}
        is_cold = sum(dims.traced_value(buffer.nbytes) for buffer in read) > self._target.l2_bytes
        self._flushed_bytes = 2 * self._target.l2_bytes * is_cold

    def close(self) -> None:
        """A kernel that is still compiling goes to the disk cache, for a later session."""
        self._cubins.close()

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Starts on them, in order, in other threads."""
        self._cubins.start(self._to_compile(kernels))

    def await_compiler(self, kernels: Iterable[Kernel], seconds: float) -> bool:
        """Whether they compile, or fail to, in that time."""
        return seconds > 0 and self._cubins.wait(self._to_compile(kernels), seconds)

    def _to_compile(self, kernels: Iterable[Kernel]) -> list[str]:
        return [kernel.source for kernel in kernels if self._target.precompiled is None]

    def check(self, trial: Trial) -> TuningResult:
        """The first candidate that agrees with the general variant."""
        with self._sandbox(trial) as sandbox:
            while sandbox and not trial.is_checked:
                trial.is_checked = self._passes(trial, trial.programs[0], sandbox)
        winner = trial.programs[0] if trial.is_checked else trial.fallback
        return TuningResult(winner.name, {}, dict(trial.rejected), is_final=False)

    def race(self, trial: Trial, most: int | None) -> TuningResult:
        """The fastest of the first few. The estimate stays unless another wins by more than the noise."""
        estimate = trial.programs[0]
        with self._sandbox(trial) as sandbox:
            if sandbox:
                rivals = [each for each in trial.rivals(most) if self._passes(trial, each, sandbox)]
                programs = [estimate, *rivals]
                chains = {program: trial.chained(program) for program in programs}
                self._load([step for chain in chains.values() for steps in chain for step in steps])
                low, medians, high = np.percentile(sandbox.time(chains, _ROUNDS), (25, 50, 75), axis=1)
                best = int(medians.argmin())
                is_clear = medians[best] < (1 - _LEAST_GAIN) * medians[0] and high[best] < low[0]
                microseconds = {
                    each.name: round(float(t), 2) for each, t in zip(programs, medians, strict=True)
                }
                return TuningResult(programs[best * is_clear].name, microseconds, dict(trial.rejected))
        return TuningResult(estimate.name, {}, dict(trial.rejected), is_final=False)

    @contextlib.contextmanager
    def _sandbox(self, trial: Trial) -> Iterator[Sandbox | None]:
        """With the general variant's results in it, or None if they cannot be had. An error ends the body."""
        sandbox = None
        with self._contained(trial):
            sandbox = self._open(trial)
        with self._contained(trial):
            yield sandbox
        self._stored.clear()

    def _open(self, trial: Trial) -> Sandbox | None:
        if self._context is None or not all(map(self._target.can_launch, (*trial.general.kernels, COMPARE))):
            return None
        self._load_kernels({COMPARE: 0})
        self._load(trial.general.steps)
        sandbox = Sandbox(trial, self._context, self._functions, self._stored, self._flushed_bytes)
        sandbox.run_general()
        return sandbox

    @contextlib.contextmanager
    def _contained(self, trial: Trial) -> Iterator[None]:
        """Whatever goes wrong in tuning, a run goes on, unless the CUDA context is gone."""
        try:
            yield
        except CandidateHang:
            _abandoned.append((self._context, dict(self._stored)))
            self._context = None
        except Exception as error:
            self._require_context(trial)
            level = logging.INFO if isinstance(error, errors.Fail) else logging.WARNING  # for want of memory
            self._logger.log(level, "%s is not tuned: %r", trial.key, error)

    def _passes(self, trial: Trial, program: Program, sandbox: Sandbox) -> bool:
        """Rejects it otherwise."""
        if program is trial.general:
            return True
        try:
            self._load(program.steps)
            with self._store.suspecting(trial.key, program.name) if self._store else contextlib.nullcontext():
                sandbox.check(program)
        except (CandidateFault, errors.EPFail, *CUDA_ERRORS) as error:
            if isinstance(explain_error(error, ""), errors.Fail):
                raise  # a want of memory is no fault of the candidate's
            reason = " ".join(str(error).split())[:300]
            self._logger.warning("%s is dropped for %s: %s", program.name, trial.key, reason)
            trial.reject(program, reason)
            if self._store is not None:
                self._store.update({trial.key: TuningResult("", {}, trial.rejected, is_final=False)})
            if isinstance(error, CandidateHang):
                raise
            self._require_context(trial)
            return False
        return True

    def _require_context(self, trial: Trial) -> None:
        assert self._context is not None
        try:
            self._context.stream.synchronize()
        except CUDA_ERRORS as error:
            raise errors.EPFail(
                f"a kernel for {trial.key} broke this process's CUDA context while it was tuned ({error}). "
                "Start the program anew: gpurt drops a candidate that fails its check"
            ) from None

    def _load(self, steps: Sequence[Step]) -> None:
        self._load_kernels(shared_bytes_by_kernel(steps))
        self._stored.update(self._weights.upload(weight_buffers(steps)))

    def _load_kernels(self, kernels: dict[Kernel, int]) -> None:
        self.compile(kernels)
        built = {source: self._cubins.result(source) for source in self._to_compile(kernels)}
        self._functions.update(modules.load(kernels, self._allocator.device_id, self._target, built))
