"""Compiles, checks and times the candidates of one plan's trials, and survives the faulty ones."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gpurt import dims, errors
from gpurt.backends.cuda.autotune.sandbox import CandidateFault, CandidateHang, Sandbox
from gpurt.backends.cuda.autotune.store import TuningStore
from gpurt.backends.cuda.autotune.tolerance import COMPARE
from gpurt.backends.cuda.autotune.trial import LoweredCandidate, TuningTrial
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.driver import compiler, modules
from gpurt.backends.cuda.driver.memory import CUDA_ERRORS, CudaAllocator, translate_error
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.runtime.context import ExecutionContext
from gpurt.backends.cuda.runtime.weights import CudaWeights, DeviceWeight
from gpurt.backends.cuda.steps import Step, WeightBuffer, shared_bytes_by_kernel, weight_buffers
from gpurt.backends.cuda.target import TuningResult
from gpurt.concurrency import Prefetcher

_ROUNDS = 9
_LEAST_GAIN = 0.02
_abandoned: list[object] = []  # memory that a hung kernel still uses


class Testbed:
    """Runs trials on the current device, while their kernels compile in the background."""

    def __init__(
        self,
        builder: StepBuilder,
        allocator: CudaAllocator,
        weights: CudaWeights,
        store: TuningStore | None,
        logger: logging.Logger,
    ) -> None:
        self._target, self._allocator, self._weights = builder.target, allocator, weights
        self._store, self._logger = store, logger
        self._cubins = Prefetcher[str, bytes](lambda source: compiler.cubin_for(source, builder.target))
        self._functions: dict[CudaKernel, int] = {}
        self._stored: dict[WeightBuffer, DeviceWeight] = {}
        self._context: ExecutionContext | None = ExecutionContext(allocator, None)  # None after a hang
        # A run finds its operands in L2 only if all that it reads fits there.
        read = {*weight_buffers(builder.steps), *(view.buffer for view in builder.inputs)}
        is_cold = sum(dims.traced_value(buffer.nbytes) for buffer in read) > self._target.l2_bytes
        self._flushed_bytes = 2 * self._target.l2_bytes * is_cold

    def close(self) -> None:
        """Stops compiling. A kernel that is in progress still goes to the disk cache."""
        self._cubins.close()

    def compile(self, kernels: Iterable[CudaKernel]) -> None:
        """Starts compiling the kernels, in order, in other threads."""
        self._cubins.start(self._sources_to_compile(kernels))

    def await_compiler(self, kernels: Iterable[CudaKernel], seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether all the kernels have compiled or failed to."""
        return seconds > 0 and self._cubins.wait(self._sources_to_compile(kernels), seconds)

    def _sources_to_compile(self, kernels: Iterable[CudaKernel]) -> list[str]:
        return [kernel.source for kernel in kernels if self._target.precompiled is None]

    def check(self, trial: TuningTrial) -> TuningResult:
        """Returns an untimed result that chooses the first candidate to agree with the general variant."""
        with self._sandbox(trial) as sandbox:
            while sandbox and not trial.is_checked:
                trial.is_checked = self._passes_check(trial, trial.programs[0], sandbox)
        chosen = trial.programs[0] if trial.is_checked else trial.fallback
        return TuningResult(chosen.name, {}, dict(trial.rejected), is_final=False)

    def benchmark(self, trial: TuningTrial, most: int | None) -> TuningResult:
        """Times up to `most` candidates. The first is kept unless another wins by more than the noise."""
        estimate = trial.programs[0]
        with self._sandbox(trial) as sandbox:
            if sandbox:
                passing = (
                    each for each in trial.challengers(most) if self._passes_check(trial, each, sandbox)
                )
                programs = [estimate, *passing]
                chains = {program: trial.across_layers(program) for program in programs}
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
    def _sandbox(self, trial: TuningTrial) -> Iterator[Sandbox | None]:
        """Yields a sandbox with the reference outputs, or None if they are unavailable. It logs errors."""
        sandbox = None
        with self._logging_errors(trial):
            sandbox = self._open_sandbox(trial)
        with self._logging_errors(trial):
            yield sandbox
        self._stored.clear()

    def _open_sandbox(self, trial: TuningTrial) -> Sandbox | None:
        """Returns a sandbox in which the general variant has run, or None if that is impossible."""
        if self._context is None or not all(map(self._target.can_launch, (*trial.general.kernels, COMPARE))):
            return None
        self._load_kernels({COMPARE: 0})
        self._load(trial.general.steps)
        sandbox = Sandbox(trial, self._context, self._functions, self._stored, self._flushed_bytes)
        sandbox.run_general()
        return sandbox

    @contextlib.contextmanager
    def _logging_errors(self, trial: TuningTrial) -> Iterator[None]:
        """Logs and swallows any error in tuning, unless it has broken the CUDA context."""
        try:
            yield
        except CandidateHang:
            _abandoned.append((self._context, dict(self._stored)))
            self._context = None
        except Exception as error:
            self._require_context(trial)
            level = logging.INFO if isinstance(error, errors.Fail) else logging.WARNING  # out of memory
            self._logger.log(level, "%s is not tuned: %r", trial.key, error)

    def _passes_check(self, trial: TuningTrial, program: LoweredCandidate, sandbox: Sandbox) -> bool:
        """Checks a candidate against the reference, and records its rejection if it fails."""
        if program is trial.general:
            return True
        try:
            self._load(program.steps)
            marker = self._store and self._store.crash_marker(trial.key, program.name)
            with marker or contextlib.nullcontext():
                sandbox.check(program)
        except (CandidateFault, errors.EPFail, *CUDA_ERRORS) as error:
            if isinstance(translate_error(error, ""), errors.Fail):
                raise  # running out of memory is not the candidate's fault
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

    def _require_context(self, trial: TuningTrial) -> None:
        """Raises if a faulty kernel has broken the CUDA context."""
        assert self._context is not None
        try:
            self._context.stream.synchronize()
        except CUDA_ERRORS as error:
            raise errors.EPFail(
                f"a kernel for {trial.key} broke this process's CUDA context while it was tuned ({error}). "
                "Start the program anew: gpurt drops a candidate that fails its check"
            ) from None

    def _load(self, steps: Sequence[Step]) -> None:
        """Loads the steps' kernels and uploads their weights."""
        self._load_kernels(shared_bytes_by_kernel(steps))
        self._stored.update(self._weights.upload(weight_buffers(steps)))

    def _load_kernels(self, kernels: dict[CudaKernel, int]) -> None:
        self.compile(kernels)
        built = {source: self._cubins.result(source) for source in self._sources_to_compile(kernels)}
        self._functions.update(modules.load(kernels, self._allocator.device_id, self._target, built))
