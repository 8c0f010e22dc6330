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


class Step(NamedTuple):
    """Something that a plan runs."""

    name: str
    provider: str
    origins: Sequence[str]  # the ONNX nodes that it came from, the chief one first
    details: Mapping[str, Any] = {}


class NodeName(NamedTuple):
    name: str
    op_type: str


class Profile:
    """Threads may record at once. Times are those of `time.perf_counter_ns`."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self.names: dict[str, NodeName] = {}  # by origin
        self._start = time.perf_counter_ns()
        self._events: list[tuple[str | Step, int, int, int, bool]] = []
        self._name = _claim_file(prefix)
        self._streams: dict[int, int] = {}  # a small number for each handle
        self._path = self._name.absolute()  # the program may change its folder before the end
        self._prefix, self._process = os.path.abspath(prefix), os.getpid()

    @contextlib.contextmanager
    def span(self, what: str | Step) -> Iterator[None]:
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.record(what, start, time.perf_counter_ns() - start)

    @contextlib.contextmanager
    def recording(self, phase: str) -> Iterator[None]:
        """Times a phase of the session, in which this is the `current` profile."""
        outer = current.set(self)
        try:
            with self.span(phase):
                yield
        finally:
            current.reset(outer)

    def record(self, what: str | Step, start: int, duration: int, stream: int | None = None) -> None:
        if len(self._events) < MAX_EVENTS:
            streams = self._streams
            track = threading.get_native_id() if stream is None else streams.setdefault(stream, len(streams))
            self._events.append((what, start, duration, track, stream is not None))

    def write(self) -> str:
        """Gives the file's path."""
        if os.getpid() != self._process:  # a forked child must not write over its parent's
            self._name = self._path = _claim_file(self._prefix)
        events, self._events = self._events, []
        lines = (json.dumps(event) for each in events for event in self._formatted(*each))
        with _writing(), self._path.open("w", encoding="utf-8") as file:
            for index, line in enumerate(lines):
                file.write(f"{',' if index else '['}\n{line}")
            file.write("\n]\n" if events else "[]\n")
        return str(self._name if self._name.absolute() == self._path else self._path)

    def _formatted(
        self, what: str | Step, start: int, duration: int, track: int, is_on_device: bool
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
            **what.details,
        }
        yield {"cat": "Node", "name": f"{nodes[0].name}_kernel_time", **event, "args": arguments}
        if is_on_device:
            yield {"cat": "Kernel", "name": what.name, **event, "args": arguments | {"stream": track}}

    def _name_of(self, origin: str) -> NodeName:
        """Inside a subgraph or a function, an origin is a path of nodes. The last known one counts."""
        parts = (origin, *reversed(origin.split(": ")))
        return next((self.names[part] for part in parts if part in self.names), NodeName(origin, ""))


current: ContextVar[Profile | None] = ContextVar("profile", default=None)


def span(what: str | Step) -> contextlib.AbstractContextManager[None]:
    """For code that is not so hot that it must look at `current` itself."""
    profile = current.get()
    return contextlib.nullcontext() if profile is None else profile.span(what)


def timed(function: Callable[..., Result], step: Step) -> Callable[..., Result]:
    def call(*arguments: Any, **keywords: Any) -> Result:
        with span(step):
            return function(*arguments, **keywords)

    return call


def _claim_file(prefix: str) -> Path:
    """Makes the file now, so that a bad prefix fails early, and two sessions never share a name."""
    while True:
        now = datetime.now()
        path = Path(f"{prefix}_{now:%Y-%m-%d_%H-%M-%S}_{now.microsecond // 1000:03}.json")
        with _writing(), contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise errors.Fail(f"the profile cannot be written: {error}") from None
