"""What one run has to itself: a stream, an arena, a parameter block, a failure record and graphs."""

import contextlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import cupy

from gpurt import dims, errors
from gpurt.backends.cuda.driver.device_guard import Graph, Stream
from gpurt.backends.cuda.driver.memory import CUDA_ERRORS, CudaAllocator, Pinned, capture_lock
from gpurt.concurrency import Semaphore

Result = TypeVar("Result")

MAX_CONTEXTS = 4  # further threads wait for one
MAX_GRAPHS = 512
_SCRATCH_ALIGNMENT = 512  # as CuPy's pool gives


class _Thread(threading.local):
    is_capturing = False


_thread = _Thread()


@dataclass
class _Use:
    """What is known of one key."""

    scratch_bytes: int  # all that its custom kernels allocated when it ran directly
    graph: Any = None
    captures_left: int = 3  # another thread can spoil one, by waiting for the whole device


class Context:
    def __init__(self, allocator: CudaAllocator, callers_stream: Any) -> None:
        self._allocator = allocator
        # A blocking stream runs after the default stream, where CuPy and PyTorch fill a caller's buffers.
        self.stream = callers_stream or Stream(non_blocking=False)
        # Capturing on a blocking stream would forbid other threads the default stream.
        self._capture_stream = Stream(non_blocking=True)
        # Kernels write this from the device: 1 + the index of a failed check, and the value that failed it.
        record = Pinned(16)
        self.failure_address, self.failure = record.address, record.bytes.cast("q")
        self.failure[0] = 0
        self.block = Pinned(4096)
        self.arena = 0
        self._arena_owner: Any = None
        self.arena_bytes = 0
        # What captured kernels allocate. Like the arena it serves every graph, since one runs at a time.
        self._scratch: Any = None
        self._scratch_bytes = 0
        self._graphs: OrderedDict[Hashable, _Use] = OrderedDict()

    def make_room(self, arena_bytes: int, block_bytes: int) -> None:
        """Graphs hold addresses in the arena and the block, so growing either drops them."""
        if block_bytes > len(self.block.bytes):
            self._graphs.clear()
            self.block = Pinned(dims.next_power_of_two(block_bytes))
        if arena_bytes > self.arena_bytes:
            self._graphs.clear()
            self._arena_owner, self.arena_bytes = None, 0
            self._arena_owner = self._allocator.reserve(arena_bytes, "intermediate results")
            self.arena, self.arena_bytes = self._arena_owner.ptr, arena_bytes

    def launch(self, key: Hashable, enqueue: Callable[[Any], None]) -> None:
        """Runs the work of `enqueue(stream)` once: directly for a new key, and as a graph from then on."""
        use = self._graphs.get(key)
        if use is None:
            self._remember(key, _Use(self._run_directly(enqueue)))
            return
        if use.graph is None and use.captures_left:
            use.captures_left -= 1
            use.graph = self._capture(enqueue, use.scratch_bytes)
            self._graphs[key] = use
        self._graphs.move_to_end(key)
        if use.graph is None:
            self._run_directly(enqueue)
        else:
            use.graph.launch(self.stream)

    def has_graph(self, key: Hashable) -> bool:
        return key in self._graphs and self._graphs[key].graph is not None

    def capture(self, key: Hashable, enqueue: Callable[[Any], None]) -> None:
        """Makes the graph that `launch` will use, for work that allocates nothing."""
        use = self._graphs.pop(key, None) or _Use(scratch_bytes=0)
        use.graph = use.graph or self._capture(enqueue, 0)
        self._remember(key, use)

    def _remember(self, key: Hashable, use: _Use) -> None:
        self._graphs[key] = use
        if len(self._graphs) > MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def _run_directly(self, enqueue: Callable[[Any], None]) -> int:
        sizes = []

        def allocate(nbytes: int) -> Any:
            sizes.append(dims.round_up(nbytes, _SCRATCH_ALIGNMENT))
            return self._allocator.scratch(nbytes)

        with self.stream, cupy.cuda.using_allocator(allocate):
            enqueue(self.stream)
        return sum(sizes)

    def _capture(self, enqueue: Callable[[Any], None], scratch_bytes: int) -> Any:
        """The graph, or None. Nothing runs during a capture, so after a failure the work can run directly."""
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
                    return Graph(stream)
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
    def __init__(self, allocator: CudaAllocator, callers_stream: Any = None) -> None:
        self._allocator, self._callers_stream = allocator, callers_stream
        self._idle: list[Context] = []  # a stack, so that a lone thread always gets the same one
        self._permits = Semaphore(MAX_CONTEXTS)
        self._gathering = threading.Lock()  # two threads that each held some would wait for ever

    def lend(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `work(context, *arguments)`. A context that an interrupt loses is made anew."""
        if _thread.is_capturing:
            raise errors.Fail("a session cannot run inside a kernel that is being captured")
        with self._permits:
            try:
                context = self._idle.pop()
            except IndexError:
                context = Context(self._allocator, self._callers_stream)
            try:
                return work(context, *arguments)
            finally:
                self._idle.append(context)

    def lend_several(self, count: int, work: Callable[[Context], None]) -> None:
        """Calls `work` on each of the contexts that so many threads would get."""

        def visit(context: Context, left: int) -> None:
            work(context)
            if left > 1:
                self.lend(visit, left - 1)

        with self._gathering:
            self.lend(visit, min(count, MAX_CONTEXTS))
