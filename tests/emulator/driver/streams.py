"""Streams, events and stream capture.

Work is queued, and runs only when someone waits for it, so a missing synchronisation gives stale data
every time.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import faults
from .errors import DriverError, Status, Violation
from .overlap import RunningKernels

Work = Callable[[], None]
DEFAULT_HANDLES = (0, 1)  # both name the legacy default stream
PER_THREAD_HANDLE = 2
GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = range(3)


@dataclass(eq=False)
class Capture:
    """A stream capture in progress."""

    origin: Stream
    mode: int
    thread: int = field(default_factory=threading.get_ident)
    nodes: list[Work] = field(default_factory=list)
    # For each stream in the capture, the nodes that its next node would follow, as a bit set.
    follows: dict[Stream, int] = field(default_factory=dict)
    invalidated: bool = False


@dataclass(eq=False)
class Stream:
    device: int
    blocking: bool
    priority: int = 0
    queue: deque[tuple[Work, list[Mark]]] = field(default_factory=deque)
    issued: int = 0
    capture: Capture | None = None
    polled: int = 0
    overlap: RunningKernels | None = None  # of the kernels that were issued last

    def mark(self) -> Mark:
        return self, self.issued


Mark = tuple[Stream, int]  # a stream, and how much work had been issued to it


@dataclass(eq=False)
class Event:
    device: int
    mark: Mark | None = None
    captured: tuple[Capture, int] | None = None
    time: float = 0.0


def _reached(mark: Mark) -> bool:
    stream, count = mark
    return stream.issued - len(stream.queue) >= count


class Streams:
    """The work queues of all streams, with CUDA's rules for ordering and capture."""

    def __init__(self, devices: int):
        self.defaults = [Stream(device, blocking=True) for device in range(devices)]
        self.paused = False
        self._busy: dict[Stream, None] = {}
        self._captures: list[Capture] = []

    def issue(self, stream: Stream, work: Work, after: Mark | None = None) -> None:
        """Queues `work`, or records it if the stream is capturing."""
        if capture := self._usable_capture(stream):
            capture.follows[stream] |= 1 << len(capture.nodes)
            capture.nodes.append(work)
        elif not self.paused:
            stream.queue.append((work, self._implicit_waits(stream) + ([after] if after else [])))
            stream.issued += 1
            self._busy[stream] = None

    def issue_alone(self, stream: Stream, work: Work) -> None:
        """Issues work that no dependent launch overlaps: a copy, a memset or a graph."""
        stream.overlap = None
        self.issue(stream, work)

    def finish(self, mark: Mark) -> None:
        """Runs a stream's work up to `mark`, and whatever that waits for."""
        wanted = [mark]
        while wanted:
            if _reached(wanted[-1]):
                wanted.pop()
                continue
            stream, _ = wanted[-1]
            work, waits = stream.queue[0]
            if unmet := [each for each in waits if not _reached(each)]:
                wanted += unmet
                continue
            stream.queue.popleft()
            if not stream.queue:
                del self._busy[stream]
            try:
                work()
            except Violation as violation:
                faults.defer(str(violation))

    def finish_all(self, device: int | None = None) -> None:
        # Last first: of the orders that a GPU may choose, the least likely to suit a program with a race.
        for stream in reversed(list(self._busy)):
            if device in (None, stream.device):
                self.finish(stream.mark())

    def synchronize(self, stream: Stream) -> None:
        if stream.capture:
            self._invalidate(stream.capture, Status.CAPTURE_UNSUPPORTED, "synchronising a capturing stream")
        for mark in (*self._implicit_waits(stream), stream.mark()):
            self.finish(mark)
        faults.raise_deferred()

    def synchronize_device(self, device: int) -> None:
        for capture in self._captures:
            if capture.origin.device == device:
                self._invalidate(
                    capture, Status.CAPTURE_UNSUPPORTED, "synchronising the device during a capture"
                )
        self.finish_all(device)
        faults.raise_deferred()

    def poll(self, mark: Mark) -> bool:
        """Answers a stream query or an event query.

        It is false the first time, so that nothing can count on true, and true the next, so that loops end.
        """
        stream, count = mark
        if not _reached(mark) and stream.polled < count:
            stream.polled = count
            return False
        self.finish(mark)
        return True

    def record(self, event: Event, stream: Stream) -> None:
        if event.device != stream.device:
            raise DriverError(Status.INVALID_HANDLE, "the event and the stream are of different devices")
        if capture := self._usable_capture(stream):
            event.captured = (capture, capture.follows[stream])
            return
        self.issue(stream, lambda: setattr(event, "time", time.perf_counter()))
        event.mark, event.captured = stream.mark(), None

    def record_in_graph(self, event: Event, stream: Stream) -> None:
        """Captures a node that records the event whenever the graph runs."""
        if not stream.capture:
            raise DriverError(Status.ILLEGAL_STATE, "an external event is recorded only in a capture")

        def happen() -> None:
            event.time, event.mark = time.perf_counter(), (stream, 0)

        event.mark = event.captured = None
        self.issue(stream, happen)

    def wait_for(self, stream: Stream, event: Event) -> None:
        if event.captured and event.captured[0] in self._captures:
            capture, nodes = event.captured
            if not stream.capture:
                stream.capture, stream.overlap = capture, None
            capture.follows[stream] = capture.follows.get(stream, 0) | nodes
        elif event.mark and stream.capture:
            self._invalidate(stream.capture, Status.CAPTURE_ISOLATION, "waiting for uncaptured work")
        elif event.mark:
            self.issue(stream, lambda: None, after=event.mark)

    def check_uncaptured(self, event: Event) -> None:
        if event.captured:
            self._invalidate(event.captured[0], Status.CAPTURED_EVENT, "the event was recorded in a capture")

    def begin_capture(self, stream: Stream, mode: int) -> None:
        if stream is self.defaults[stream.device]:
            raise DriverError(Status.CAPTURE_UNSUPPORTED, "the default stream cannot be captured")
        if stream.capture:
            raise DriverError(Status.ILLEGAL_STATE, "the stream is capturing already")
        stream.capture, stream.overlap = Capture(stream, mode, follows={stream: 0}), None
        self._captures.append(stream.capture)

    def end_capture(self, stream: Stream) -> list[Work]:
        capture = stream.capture
        if not capture or capture.origin is not stream:
            raise DriverError(Status.ILLEGAL_STATE, "no capture began on this stream")
        self._captures.remove(capture)
        for member in capture.follows:
            member.capture = member.overlap = None
        if capture.invalidated:
            raise DriverError(Status.CAPTURE_INVALIDATED, "a call failed during the capture")
        if capture.follows[stream].bit_count() != len(capture.nodes):
            raise DriverError(Status.CAPTURE_UNJOINED, "a forked stream was not joined")
        return capture.nodes

    def check_unsafe_call(self, what: str) -> None:
        """Fails an allocation or a free during a capture, unless its mode is relaxed."""
        for capture in self._captures:
            own = capture.thread == threading.get_ident()
            if capture.mode == GLOBAL_MODE or (capture.mode == THREAD_LOCAL_MODE and own):
                self._invalidate(capture, Status.CAPTURE_UNSUPPORTED, f"{what} during a capture")

    def _implicit_waits(self, stream: Stream) -> list[Mark]:
        """Returns the waits between a device's default stream and its blocking streams."""
        default = self.defaults[stream.device]
        if stream is not default:
            return [default.mark()] if stream.blocking and default.queue else []
        for capture in self._captures:
            if capture.origin.blocking and capture.origin.device == stream.device:
                self._invalidate(capture, Status.CAPTURE_IMPLICIT, "using the default stream in a capture")
        return [
            other.mark()
            for other in self._busy
            if other is not stream and other.blocking and other.device == stream.device
        ]

    @staticmethod
    def _usable_capture(stream: Stream) -> Capture | None:
        if stream.capture and stream.capture.invalidated:
            raise DriverError(Status.CAPTURE_INVALIDATED, "a call failed during the capture")
        return stream.capture

    @staticmethod
    def _invalidate(capture: Capture, status: Status, reason: str) -> None:
        capture.invalidated = True
        raise DriverError(status, reason)
