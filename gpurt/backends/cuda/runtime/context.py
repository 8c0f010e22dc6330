"""Execution contexts, each of which serves one run at a time, and captures and replays CUDA graphs."""

import contextlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import cupy

from gpurt import dims, errors
from gpurt.backends.cuda.driver.device_guard import CudaGraph, GuardedStream
from gpurt.backends.cuda.driver.memory import CUDA_ERRORS, CudaAllocator, PinnedBuffer, capture_lock
from gpurt.concurrency import Semaphore

Result = TypeVar("Result")
# The error class and the message of each check that kernels make, by the id that they report.
DeviceChecks: TypeAlias = MutableMapping[int, tuple[type[Exception], str]]

MAX_CONTEXTS = 4  # further threads wait for one
MAX_GRAPHS = 512
_SCRATCH_ALIGNMENT = 512  # as CuPy's pool gives


class _CaptureState(threading.local):
    is_capturing = False


_thread = _CaptureState()


@dataclass
class _GraphEntry:
    """The CUDA graph for one key, once it has been captured."""

    scratch_bytes: int  # all that its custom kernels allocated when it ran directly
    graph: Any = None
    captures_left: int = 3  # another thread can spoil one, by waiting for the whole device


class ExecutionContext:
    """One run's stream, arena, pinned parameter block, failure record and cache of CUDA graphs."""

    def __init__(self, allocator: CudaAllocator, callers_stream: Any) -> None:
        self._allocator = allocator
        # A blocking stream runs after the default stream, where CuPy and PyTorch fill a caller's buffers.
        self.stream = callers_stream or GuardedStream(non_blocking=False)
        # Capturing on a blocking stream would forbid other threads the default stream.
        self._capture_stream = GuardedStream(non_blocking=True)
        # Kernels write this from the device: the id of the first failed check, and the value that failed it.
        record = PinnedBuffer(16)
        self.failure_address, self.failure = record.address, record.bytes.cast("q")
        self.failure[0] = 0
        self.block = PinnedBuffer(4096)
        self.arena = 0
        self._arena_owner: Any = None
        self.arena_bytes = 0
        # What captured kernels allocate. Like the arena it serves every graph, since one runs at a time.
        self._scratch: Any = None
        self._scratch_bytes = 0
        self._graphs: OrderedDict[Hashable, _GraphEntry] = OrderedDict()

    def make_room(self, arena_bytes: int, block_bytes: int) -> None:
        """Grows the arena and the parameter block if needed, which drops the graphs that point there."""
        if block_bytes > len(self.block.bytes):
            self._graphs.clear()
            self.block = PinnedBuffer(dims.next_power_of_two(block_bytes))
        if arena_bytes > self.arena_bytes:
            self._graphs.clear()
            self._arena_owner, self.arena_bytes = None, 0
            self._arena_owner = self._allocator.reserve(arena_bytes, "intermediate results")
            self.arena, self.arena_bytes = self._arena_owner.ptr, arena_bytes

    def launch(self, key: Hashable, enqueue: Callable[[Any], None]) -> None:
        """Runs `enqueue(stream)`: directly for a new key, and as a captured CUDA graph from then on."""
        entry = self._graphs.get(key)
        if entry is None:
            self._remember(key, _GraphEntry(self._run_directly(enqueue)))
            return
        if entry.graph is None and entry.captures_left:
            entry.captures_left -= 1
            entry.graph = self._capture(enqueue, entry.scratch_bytes)
            self._graphs[key] = entry
        self._graphs.move_to_end(key)
        if entry.graph is None:
            self._run_directly(enqueue)
        else:
            entry.graph.launch(self.stream)

    def raise_any_failure(self, checks: DeviceChecks) -> None:
        """Raises the error of the device check that has failed, if one has. The stream must be idle."""
        if self.failure[0]:
            error, message = checks[self.failure[0]]
            raise error(f"{message} (found {self.failure[1]})") from None

    def has_graph(self, key: Hashable) -> bool:
        return key in self._graphs and self._graphs[key].graph is not None

    def capture(self, key: Hashable, enqueue: Callable[[Any], None]) -> None:
        """Captures, without running it, the graph that `launch` will use. The work must not allocate."""
        entry = self._graphs.pop(key, None) or _GraphEntry(scratch_bytes=0)
        entry.graph = entry.graph or self._capture(enqueue, 0)
        self._remember(key, entry)

    def _remember(self, key: Hashable, entry: _GraphEntry) -> None:
        """Caches an entry, and evicts the least recently used one if the cache is full."""
        self._graphs[key] = entry
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def _run_directly(self, enqueue: Callable[[Any], None]) -> int:
        """Runs the work without a graph, and returns how many bytes its custom kernels allocated."""
        sizes = []

        def allocate(nbytes: int) -> Any:
            sizes.append(dims.round_up(nbytes, _SCRATCH_ALIGNMENT))
            return self._allocator.scratch(nbytes)

        with self.stream, cupy.cuda.using_allocator(allocate):
            enqueue(self.stream)
        return sum(sizes)

    def _capture(self, enqueue: Callable[[Any], None], scratch_bytes: int) -> Any:
        """Returns the work as a CUDA graph, or warns and returns None. Nothing runs during a capture."""
        if scratch_bytes > self._scratch_bytes:
            self._graphs.clear()
            self._scratch, self._scratch_bytes = None, 0
            self._scratch = self._allocator.reserve(scratch_bytes, "custom kernels")
            self._scratch_bytes = scratch_bytes
        used = 0

        def allocate(nbytes: int) -> Any:
            nonlocal used
            start, used = used, used + dims.round_up(nbytes, _SCRATCH_ALIGNMENT)
            if used > self._scratch_bytes:
                raise errors.Fail("it allocates more than it did when it first ran")
            return self._scratch + start if nbytes else self._allocator.scratch(0)

        stream = self._capture_stream
        try:
            with capture_lock, stream, cupy.cuda.using_allocator(allocate):
                try:
                    _thread.is_capturing = True
                    stream.begin_capture()
                    enqueue(stream)
                    return CudaGraph(stream)
                except BaseException:
                    with contextlib.suppress(*CUDA_ERRORS):  # it fails too, and would hide the cause
                        stream.end_capture()
                    raise
                finally:
                    _thread.is_capturing = False
        except Exception as error:
            warnings.warn(f"this run is not captured as a graph, and is slower for it: {error}", stacklevel=2)
            return None


class ContextPool:
    """A session's execution contexts, which concurrent runs borrow."""

    def __init__(self, allocator: CudaAllocator, callers_stream: Any = None) -> None:
        self._allocator, self._callers_stream = allocator, callers_stream
        self._idle: list[ExecutionContext] = []  # a stack, so that a lone thread always gets the same one
        self._permits = Semaphore(MAX_CONTEXTS)
        self._gathering = threading.Lock()  # two threads that each held some would wait for ever

    def lend(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `work(context, *arguments)` with a free context. One lost to an interrupt is replaced."""
        if _thread.is_capturing:
            raise errors.Fail("a session cannot run inside a kernel that is being captured")
        with self._permits:
            try:
                context = self._idle.pop()
            except IndexError:
                context = ExecutionContext(self._allocator, self._callers_stream)
            try:
                return work(context, *arguments)
            finally:
                self._idle.append(context)

    def lend_several(self, count: int, work: Callable[[ExecutionContext], None]) -> None:
        """Calls `work` on each of the contexts that `count` concurrent threads would get."""

        def visit(context: ExecutionContext, left: int) -> None:
            work(context)
            if left > 1:
                self.lend(visit, left - 1)

        with self._gathering:
            self.lend(visit, min(count, MAX_CONTEXTS))
