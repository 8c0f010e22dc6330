"""The CUDA execution provider of one session: it owns the allocator, weights, contexts and autotuner."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import cupy

from gpurt.backends.cuda import options, precision
from gpurt.backends.cuda.aot.compiling import CompileOnlyCudaEp
from gpurt.backends.cuda.aot.restoring import as_compiled_for
from gpurt.backends.cuda.autotune import self_test
from gpurt.backends.cuda.autotune.settings import TuningMode
from gpurt.backends.cuda.autotune.tuner import Autotuner
from gpurt.backends.cuda.driver import forks
from gpurt.backends.cuda.driver.foreign_streams import LEGACY_STREAM
from gpurt.backends.cuda.driver.memory import CudaAllocator, array_at, copy_rows, using_device
from gpurt.backends.cuda.driver.transfers import CudaStream
from gpurt.backends.cuda.runtime import warming
from gpurt.backends.cuda.runtime.context import ContextPool
from gpurt.backends.cuda.runtime.executable import CudaExecutable
from gpurt.backends.cuda.runtime.run_queue import current_queue, run_queued
from gpurt.backends.cuda.runtime.weights import CudaWeights
from gpurt.backends.cuda.target import SELF_TESTED, target_of_device
from gpurt.ep import Array, DeviceArray
from gpurt.ep.devices import OrtMemoryInfo
from gpurt.ep.provider import EpInfo
from gpurt.ep.resources import Allocator, SyncStream
from gpurt.options import RunOptions
from gpurt.plan.plan import Plan
from gpurt.runtime import Executable
from gpurt.runtime.backend import PitchedAddress
from gpurt.runtime.warm_up import PlannedRuns

Result = TypeVar("Result")

_LEGACY_DEFAULT_STREAM = (0, 1)  # it has two handles
_SELF_TESTED_NAMES = "wgmma, bulk copies and dependent launch"


class CudaEp(CompileOnlyCudaEp):
    def __init__(self, device_id: int, info: EpInfo, callers_stream: Any = None) -> None:
        super().__init__(as_compiled_for(target_of_device(device_id), info.restored), info)
        follows = LEGACY_STREAM if callers_stream is None else callers_stream.ptr
        self._allocator = CudaAllocator(device_id, limit=options.memory_limit(info.options), follows=follows)
        self._weights = CudaWeights(self._allocator)
        self._convert_plan = precision.plan_converter(self._target)
        self._contexts = ContextPool(self._allocator, callers_stream)
        self._await_self_test = self_test.start(self._target, device_id)  # it runs while the model loads
        self._tuner: Autotuner | None = None
        self._starting_tuner = threading.Lock()

    def create_allocator(self, info: OrtMemoryInfo) -> Allocator:
        return self._allocator

    def prepare(self, plan: Plan) -> Executable:
        """Lowers and tunes a plan, and loads its kernels and weights."""
        forks.check()  # before any lock, which a thread of the parent may have held
        if (queue := current_queue.get()) is not None:
            queue.wait()  # the tuner's timings need an idle GPU
        with self._starting_tuner:
            self._tuner = self._tuner or self._make_tuner()
        with self._tuner.lowered(self._convert_plan(plan)) as builder:
            plan.notes.extend(builder.notes)
            is_tuning, device_id = self._tuning.mode is not TuningMode.OFF, self._allocator.device_id
            return CudaExecutable(builder, device_id, self._weights, self._contexts, times_overlap=is_tuning)

    def _make_tuner(self) -> Autotuner:
        """Waits for the self-test, and returns a tuner for the GPU features that passed it."""
        target, logger = self._target, self._info.logger
        if failure := self._await_self_test():
            logger.warning(
                "this session does without %s. The self-test says: %s", _SELF_TESTED_NAMES, failure
            )
            target = replace(target, disabled=dict.fromkeys(SELF_TESTED, f"the self-test says: {failure}"))
        return Autotuner(target, self._tuning, self._allocator, self._weights, logger)

    def capture_ahead(self, runs: PlannedRuns, threads: int) -> None:
        """Captures the CUDA graphs of future runs, on a context for each of `threads`."""
        warming.capture_ahead(runs, self._contexts, threads, self._allocator.device_id)

    def run_queued(self, work: Callable[[], Result]) -> Result:
        with using_device(self._allocator.device_id, "running the model"):
            return run_queued(self._contexts, self._allocator.device_id, work)

    def copy_rows(self, target: PitchedAddress, source: PitchedAddress, count: int, nbytes: int) -> None:
        queue = current_queue.get()
        assert queue is not None
        copy_rows(target, source, count, nbytes, queue.context.stream.ptr)

    def sync(self) -> None:
        self._allocator.synchronize()

    @contextmanager
    def making_kernels(self) -> Iterator[None]:
        """Makes this GPU and allocator current while a custom kernel is constructed."""
        with (
            using_device(self._allocator.device_id, "making a custom kernel"),
            cupy.cuda.using_allocator(self._allocator.scratch),
        ):
            yield

    def call_kernel(self, kernel: Callable[..., Any], inputs: Sequence[Array | None], context: Any) -> Any:
        """Runs a custom kernel directly, converting its device arrays to and from CuPy's."""

        def to_cupy(array: Array | None) -> Any:
            is_on_device = isinstance(array, DeviceArray)
            return array_at(array.span.address, array.shape, array.dtype, array) if is_on_device else array  # type: ignore[union-attr]

        def from_cupy(result: Any) -> Any:
            if not isinstance(result, cupy.ndarray):
                return result
            dense = cupy.asarray(result, order="C")
            return DeviceArray(context.memory, dense.data.ptr, dense.shape, dense.dtype, dense)

        with (
            using_device(self._allocator.device_id, "running a custom kernel"),
            context.stream.stream,
            cupy.cuda.using_allocator(self._allocator.scratch),
        ):
            results = kernel(*map(to_cupy, inputs))
            return list(map(from_cupy, results if isinstance(results, list | tuple) else [results]))


class _UserStreamEp(CudaEp):
    """The provider of a session that runs on a `user_compute_stream`."""

    def __init__(self, device_id: int, info: EpInfo, handle: int) -> None:
        self._stream = cupy.cuda.Stream.from_external(_ForeignStream(handle))
        super().__init__(device_id, info, self._stream)

    def create_sync_stream_for_device(self, info: OrtMemoryInfo) -> SyncStream:
        return CudaStream(info.device_id, self._stream)

    def on_run_start(self, options: RunOptions) -> None:
        """Waits for the user's stream, because guards and other providers read the inputs too."""
        with using_device(self._allocator.device_id, "waiting for the user_compute_stream"):
            self._stream.synchronize()


class _ForeignStream(NamedTuple):
    """A raw stream handle, in the `__cuda_stream__` protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def make_ep(device_id: int, info: EpInfo) -> CudaEp:
    handle = options.user_stream(info.options)
    if handle in _LEGACY_DEFAULT_STREAM:  # every run follows that one
        return CudaEp(device_id, info)
    return _UserStreamEp(device_id, info, handle)
