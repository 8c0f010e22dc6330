"""Checks and times a trial's candidates on seeded scratch memory, with a guard zone around every buffer.

The arena holds: tallies | reference outputs | inputs | a candidate's other buffers | bytes to flush L2
"""

import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from gpurt import dims, dtypes
from gpurt.backends.cuda.autotune.tolerance import COMPARE, COMPARE_THREADS, COMPARED_FLOATS, TALLY_FIELDS
from gpurt.backends.cuda.autotune.trial import LoweredCandidate, TuningTrial
from gpurt.backends.cuda.driver.device_guard import Event
from gpurt.backends.cuda.driver.launch import launch, record_event
from gpurt.backends.cuda.driver.memory import copy_bytes
from gpurt.backends.cuda.driver.staging import borrow_staging_ring
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.passes.dependent_launch import with_dependent_launches
from gpurt.backends.cuda.runtime.arena import GRANULE
from gpurt.backends.cuda.runtime.arguments import StepLauncher
from gpurt.backends.cuda.runtime.context import ExecutionContext
from gpurt.backends.cuda.runtime.weights import DeviceWeight
from gpurt.backends.cuda.steps import CountersBuffer, SizesBuffer, Step, WeightBuffer, pointers
from gpurt.dims import Dim
from gpurt.dtypes import DType, NDArray
from gpurt.ep import span_of
from gpurt.plan.views import Buffer, StridedView

_GUARD_BYTES, _UNWRITTEN = 4 * GRANULE, 0xFF  # which is NaN in every float type
_PATTERN_ELEMENTS = 65521  # a prime, so that no two rows of an input are alike
_COMPARE_BLOCKS = 128
_TALLIES_SHAPE = (_COMPARE_BLOCKS * COMPARE_THREADS // WARP, TALLY_FIELDS)
_HANG_SECONDS = 60
_TOO_SLOW = 4  # a program that takes so many times the best one's time is timed only once
_NOT_READY = 600  # CUDA's status


class CandidateFault(Exception):
    """A candidate returned a wrong result, wrote outside its buffers, or failed a device check."""


class CandidateHang(CandidateFault):
    """A candidate is still running, so its sandbox can be neither used nor freed."""


@dataclass
class _SandboxLayout:
    """Each buffer's offset in the arena. Every argument is frozen, so there is no parameter block."""

    end: int
    offsets: dict[Buffer, int] = field(default_factory=dict)
    address_slots: dict[Buffer, int] = field(default_factory=dict)

    def slot_offset(self, dim: Dim, buffer: Buffer | None = None) -> int:
        raise AssertionError("a frozen step has no slot")


class Sandbox:
    """The scratch memory in which one trial's candidates run, on the current device."""

    def __init__(
        self,
        trial: TuningTrial,
        context: ExecutionContext,
        functions: Mapping[CudaKernel, int],
        weights: Mapping[WeightBuffer, DeviceWeight],
        flushed_bytes: int,
    ) -> None:
        """`functions` and `weights` may be filled later, before the program that needs them runs."""
        self._trial, self._context, self._functions, self._weights = trial, context, functions, weights
        self._expected, start = [], dims.round_up(8 * math.prod(_TALLIES_SHAPE), GRANULE)
        for output in trial.general.outputs:
            self._expected.append(start)
            start += dims.round_up(self._nbytes(output.buffer), GRANULE)
        self._placements = {each: self._place(each, start) for each in (trial.general, *trial.programs)}
        self._flushed = (max(each.end for each in self._placements.values()), flushed_bytes)
        context.make_room(sum(self._flushed), 0)
        self._events = Event(), Event()
        self._scales: list[float] = []  # the root mean square of each expected output

    def run_general(self) -> None:
        """Runs the general variant, and keeps its outputs as the reference for `check`."""
        general, context = self._trial.general, self._context
        self._run(general)
        for output, expected in zip(general.outputs, self._expected, strict=True):
            nbytes = self._nbytes(output.buffer)
            copy_bytes(context.arena + expected, self._address(general, output), nbytes, context.stream.ptr)
            _, finite, squares = self._compare(general, output, expected, 0)
            self._scales.append(math.sqrt(squares / max(finite, 1)))

    def check(self, program: LoweredCandidate) -> None:
        """Raises `CandidateFault` unless the program agrees with the general variant."""
        self._run(program)
        for output, expected, scale in zip(program.outputs, self._expected, self._scales, strict=True):
            count = self._count(output)
            mismatches, *_ = self._compare(program, output, expected, scale)
            if mismatches > self._trial.tolerance.outliers * count:
                raise CandidateFault(
                    f"{mismatches:,.0f} of {count:,} results differ from the general variant's"
                )

    def time(
        self, chains: Mapping[LoweredCandidate, Sequence[Sequence[Step]]], rounds: int
    ) -> list[list[float]]:
        """Returns each program's microseconds per layer in each round. They alternate, as clocks drift."""
        self._write_inputs()
        times = {program: [self._time_replay(program, chain)] for program, chain in chains.items()}
        best = min(first for (first,) in times.values())
        for _ in range(rounds - 1):
            for program, own in times.items():
                is_hopeless = own[0] > _TOO_SLOW * best
                own.append(own[0] if is_hopeless else self._time_replay(program, chains[program]))
        return list(times.values())

    def _time_replay(self, program: LoweredCandidate, chain: Sequence[Sequence[Step]]) -> float:
        """Returns the microseconds per layer of one CUDA graph replay, after flushing L2."""
        context, (start, end) = self._context, self._events

        def enqueue(stream: Any) -> None:
            self._fill(*self._flushed, 0, stream)
            record_event(start, stream)
            self._enqueue(program, list(itertools.chain(*chain)), stream)
            record_event(end, stream)

        self._write_counters_and_sizes(program)
        context.capture(program, enqueue)
        context.launch(program, enqueue)
        context.stream.synchronize()
        return 1000 * float(cupy.cuda.get_elapsed_time(start, end)) / len(chain)

    def _place(self, program: LoweredCandidate, start: int) -> _SandboxLayout:
        """Lays out a program's buffers from `start` on, with guard zones between them."""
        placement = _SandboxLayout(start + _GUARD_BYTES)
        inputs = (view.buffer for view, _ in self._trial.inputs)
        used = (pointer.buffer for step in program.steps for pointer in pointers(step))
        for buffer in dict.fromkeys((*inputs, *used, *(view.buffer for view in program.outputs))):
            if not isinstance(buffer, WeightBuffer):
                placement.offsets[buffer] = placement.end
                placement.end += dims.round_up(self._nbytes(buffer) + _GUARD_BYTES, GRANULE)
        return placement

    def _run(self, program: LoweredCandidate) -> None:
        """Runs a program on fresh inputs. Raises `CandidateFault` for a failed check or a stray write."""
        context, placement = self._context, self._placements[program]
        first = min(placement.offsets.values()) - _GUARD_BYTES
        self._fill(first, placement.end - first, _UNWRITTEN, context.stream)
        self._write_inputs()
        self._write_counters_and_sizes(program)
        context.failure[0] = 0
        self._enqueue(program, program.steps, context.stream)
        self._wait()
        if context.failure[0]:
            raise CandidateFault(program.messages[context.failure[0] - 1].partition(": ")[2])
        ends = (offset + self._nbytes(buffer) for buffer, offset in placement.offsets.items())
        starts = (offset - _GUARD_BYTES for offset in placement.offsets.values())
        if not self._are_unwritten([*starts, *ends]):
            raise CandidateFault("it wrote outside its buffers")

    def _enqueue(self, program: LoweredCandidate, steps: Sequence[Step], stream: Any) -> None:
        arguments = StepLauncher(self._placements[program], self._weights)
        for step in with_dependent_launches(steps, self._trial.target):
            arguments.enqueue(step, self._functions, self._context, stream.ptr, (), ())

    def _wait(self) -> None:
        """Waits for the stream, and raises `CandidateHang` if a kernel never ends."""
        stream, start = self._context.stream, time.monotonic()
        while runtime.streamQuery(stream.ptr) == _NOT_READY:
            waited = time.monotonic() - start
            if waited > _HANG_SECONDS:
                raise CandidateHang(f"it did not finish in {_HANG_SECONDS} s")
            time.sleep(waited / 4)
        stream.synchronize()  # a query raises no error

    def _write_inputs(self) -> None:
        """Fills the input buffers, which every program shares, with their seeded patterns."""
        offsets, context = self._placements[self._trial.general].offsets, self._context
        for buffer, pattern in self._patterns.items():
            address, nbytes, done = context.arena + offsets[buffer], self._nbytes(buffer), pattern.nbytes
            self._upload(address, pattern)
            while done < nbytes:
                copy_bytes(address + done, address, min(done, nbytes - done), context.stream.ptr)
                done *= 2

    def _write_counters_and_sizes(self, program: LoweredCandidate) -> None:
        for buffer, offset in self._placements[program].offsets.items():
            if isinstance(buffer, CountersBuffer):
                self._fill(offset, self._nbytes(buffer), 0, self._context.stream)
            elif isinstance(buffer, SizesBuffer):
                sizes = np.array(dims.evaluate_shape(buffer.values, self._trial.symbol_values), np.int64)
                self._upload(self._context.arena + offset, sizes)

    @functools.cached_property
    def _patterns(self) -> dict[Buffer, NDArray]:
        """Seeded data for each input buffer, to be repeated until it is full."""
        random, symbol_values = np.random.default_rng(0), self._trial.symbol_values
        patterns: dict[Buffer, NDArray] = {}
        for view, sample in sorted(self._trial.inputs, key=lambda pair: pair[1] is not None):
            count = self._nbytes(view.buffer) // view.dtype.itemsize
            if sample is not None:
                whole = patterns[view.buffer] = np.resize(patterns.get(view.buffer, sample.flat[:1]), count)
                offset, *strides = dims.evaluate_shape((view.offset, *view.strides), symbol_values)
                steps = [stride * whole.itemsize for stride in strides]
                shape = dims.evaluate_shape(view.shape, symbol_values)
                np.lib.stride_tricks.as_strided(whole[offset:], shape, steps)[...] = sample
            elif count:
                patterns[view.buffer] = _random_values(view.dtype, min(count, _PATTERN_ELEMENTS), random)
        return patterns

    def _compare(
        self, program: LoweredCandidate, output: StridedView, expected: int, scale: float
    ) -> list[float]:
        """Compares an output with the reference on the GPU. Returns the fields of compare.cu's `Tally`."""
        arena, tallies = self._context.arena, np.empty(_TALLIES_SHAPE)
        kind = COMPARED_FLOATS.index(output.dtype) if output.dtype in COMPARED_FLOATS else -1
        relative = self._trial.tolerance.relative if kind >= 0 else 0
        arguments: tuple[np.generic, ...] = (
            *map(np.int64, (self._address(program, output), arena + expected, self._count(output))),
            *(np.int32(kind), np.float64(relative), np.float64(scale), np.int64(arena)),
        )
        launch(
            *(self._functions[COMPARE], (_COMPARE_BLOCKS,), (COMPARE_THREADS,)),
            [argument.tobytes() for argument in arguments],
            stream=self._context.stream.ptr,
        )
        self._download([(tallies, 0)])
        return list(tallies.sum(axis=0))

    def _are_unwritten(self, offsets: Sequence[int]) -> bool:
        """Whether the guard zones at these offsets are intact."""
        zones = np.empty((len(offsets), _GUARD_BYTES), np.uint8)
        self._download(list(zip(zones, offsets, strict=True)))
        return bool((zones == _UNWRITTEN).all())

    def _upload(self, address: int, array: NDArray) -> None:
        with borrow_staging_ring(runtime.getDevice()) as ring:
            ring.upload(address, span_of(array), self._context.stream)

    def _download(self, copies: Sequence[tuple[NDArray, int]]) -> None:
        context = self._context
        with borrow_staging_ring(runtime.getDevice()) as ring:
            ring.download([(span_of(array), context.arena + at) for array, at in copies], context.stream)

    def _fill(self, offset: int, nbytes: int, byte: int, stream: Any) -> None:
        if nbytes:
            runtime.memsetAsync(self._context.arena + offset, byte, nbytes, stream.ptr)

    def _address(self, program: LoweredCandidate, view: StridedView) -> int:
        return self._context.arena + self._placements[program].offsets[view.buffer]

    def _nbytes(self, buffer: Buffer) -> int:
        return dims.evaluate(self._trial.trimmed_bytes.get(buffer, buffer.nbytes), self._trial.symbol_values)

    def _count(self, output: StridedView) -> int:
        """Returns how many elements of an output are compared: floats, or else bytes."""
        itemsize = output.dtype.itemsize if output.dtype in COMPARED_FLOATS else 1
        return self._nbytes(output.buffer) // itemsize


def _random_values(dtype: DType, count: int, random: np.random.Generator) -> NDArray:
    """Returns random test data. Wide integers may be indices or divisors, so they are all ones."""
    if dtype == dtypes.BOOL:
        return random.integers(2, size=count).astype(dtype)
    if dtype in (dtypes.INT8, dtypes.UINT8):
        return random.integers(256, size=count, dtype=np.uint8).view(dtype)
    if "float" in dtype.name:
        return random.standard_normal(count, np.float32).astype(dtype)
    return np.ones(count, dtype)
