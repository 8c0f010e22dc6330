"""A session's profile, in the trace format that onnxruntime writes and Perfetto opens."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpurt import errors

Result = TypeVar("Result")

MAX_EVENTS = 1_000_000  # as in onnxruntime


class ProfiledStep(NamedTuple):
    """One step of a plan, such as a kernel launch, as the profile names it."""

    name: str
    provider: str
    origins: Sequence[str]  # the ONNX nodes that it came from, the chief one first
    details: Mapping[str, Any] = {}


class NodeName(NamedTuple):
    name: str
    op_type: str


class Profile:
    """Collects timed events from any thread, and writes them. Times are `time.perf_counter_ns`."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self.names: dict[str, NodeName] = {}  # by origin
        self._start = time.perf_counter_ns()
        self._events: list[tuple[str | ProfiledStep, int, int, int, bool]] = []
        self._name = _create_unique_file(prefix)
        self._streams: dict[int, int] = {}  # a small number for each handle
        self._path = self._name.absolute()  # the program may change its folder before the end
        self._prefix, self._process = os.path.abspath(prefix), os.getpid()

    @contextlib.contextmanager
    def span(self, what: str | ProfiledStep) -> Iterator[None]:
        """Records the block as one event."""
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.record(what, start, time.perf_counter_ns() - start)

    @contextlib.contextmanager
    def recording(self, phase: str) -> Iterator[None]:
        """Records the block as a phase of the session, and makes this the `current` profile in it."""
        outer = current.set(self)
        try:
            with self.span(phase):
                yield
        finally:
            current.reset(outer)

    def record(self, what: str | ProfiledStep, start: int, duration: int, stream: int | None = None) -> None:
        if len(self._events) < MAX_EVENTS:
            streams = self._streams
            track = threading.get_native_id() if stream is None else streams.setdefault(stream, len(streams))
            self._events.append((what, start, duration, track, stream is not None))

    def write(self) -> str:
        """Writes the trace file and returns its path."""
        if os.getpid() != self._process:  # a forked child must not write over its parent's
            self._name = self._path = _create_unique_file(self._prefix)
        events, self._events = self._events, []
        lines = (json.dumps(event) for each in events for event in self._trace_events(*each))
        with _reporting_write_errors(), self._path.open("w", encoding="utf-8") as file:
            for index, line in enumerate(lines):
                file.write(f"{',' if index else '['}\n{line}")
            file.write("\n]\n" if events else "[]\n")
        return str(self._name if self._name.absolute() == self._path else self._path)

    def _trace_events(
        self, what: str | ProfiledStep, start: int, duration: int, track: int, is_on_device: bool
    ) -> Iterator[dict[str, Any]]:
        times = {"ts": (start - self._start) / 1000, "dur": duration / 1000}
        event = {"ph": "X", "pid": os.getpid(), "tid": track, **times}
        if isinstance(what, str):
            yield {"cat": "Session", "name": what, **event, "args": {}}
            return
        nodes = [self._name_of(origin) for origin in what.origins]
        arguments = {
            "op_name": nodes[0].op_type,
            "provider": what.provider,
            "step": what.name,
            "nodes": list(dict.fromkeys(node.name for node in nodes)),
            "op_types": list(dict.fromkeys(node.op_type for node in nodes)),
            **what.details,
        }
        yield {"cat": "Node", "name": f"{nodes[0].name}_kernel_time", **event, "args": arguments}
        if is_on_device:
            yield {"cat": "Kernel", "name": what.name, **event, "args": arguments | {"stream": track}}

    def _name_of(self, origin: str) -> NodeName:
        """Returns the node for an origin. In a subgraph or function that is the innermost known node."""
        parts = (origin, *reversed(origin.split(": ")))
        return next((self.names[part] for part in parts if part in self.names), NodeName(origin, ""))


current: ContextVar[Profile | None] = ContextVar("profile", default=None)


def span(what: str | ProfiledStep) -> contextlib.AbstractContextManager[None]:
    """Records the block in the current profile, if any. Hot code checks `current` itself."""
    profile = current.get()
    return contextlib.nullcontext() if profile is None else profile.span(what)


def timed(function: Callable[..., Result], step: ProfiledStep) -> Callable[..., Result]:
    """Wraps `function` so that each call is recorded in the current profile."""

    def call(*arguments: Any, **keywords: Any) -> Result:
        with span(step):
            return function(*arguments, **keywords)

    return call


def _create_unique_file(prefix: str) -> Path:
    """Creates the timestamped trace file now, so that a bad prefix fails early."""
    while True:
        now = datetime.now()
        path = Path(f"{prefix}_{now:%Y-%m-%d_%H-%M-%S}_{now.microsecond // 1000:03}.json")
        with _reporting_write_errors(), contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path


@contextlib.contextmanager
def _reporting_write_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise errors.Fail(f"the profile cannot be written: {error}") from None
