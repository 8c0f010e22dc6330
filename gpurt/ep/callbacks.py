"""Callbacks through which an application keeps payloads somewhere other than in plain files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpurt import errors

_NO_LIMIT = 2**64 - 1


class Callback(NamedTuple):
    """A function with the application's state, which is passed as its first argument."""

    function: Callable[..., Any]
    state: Any = None


@dataclass(frozen=True)
class EpContextConfig:
    """A fixed copy of a session's callbacks. Where one is None, payloads are files."""

    read: Callback | None = None  # (state, name, allocate) returns the payload; allocate(size) is a bytearray
    write: Callback | None = None  # (state, name, data)

    def read_payload(self, name: str) -> memoryview:
        assert self.read is not None
        with _failing("read", name):
            data = self.read.function(self.read.state, name, bytearray)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise errors.InvalidArgument(f"the read callback returned no data for the payload {name!r}")
        return memoryview(data).cast("B")

    def write_payload(self, name: str, data: bytes) -> None:
        assert self.write is not None
        with _failing("write", name):
            self.write.function(self.write.state, name, data)


@contextmanager
def _failing(kind: str, name: str) -> Iterator[None]:
    """Re-raises a callback's exception as a `Fail` that names the payload."""
    try:
        yield
    except Exception as error:
        raise errors.Fail(f"the {kind} callback failed on the payload {name!r}: {error}") from error


class _CallbackArgument:
    """An object that is passed to an onnxruntime-style callback, and is valid until that returns."""

    _is_valid = True

    def _check_valid(self) -> None:
        if not self._is_valid:
            raise RuntimeError(f"an {type(self).__name__} is valid only during its callback")


class OrtEpContextData(_CallbackArgument):
    """The payload that a write callback receives."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @property
    def size(self) -> int:
        self._check_valid()
        return len(self._data)

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        end = self.size if length is None else offset + length
        if not 0 <= offset <= end <= self.size:
            raise RuntimeError(f"bytes {offset} to {end} are outside a payload of {self.size} bytes")
        return self._data[offset:end]


class OrtEpContextDataBuffer(_CallbackArgument):
    """The buffer that a read callback allocates, and fills with a payload."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._data: bytearray | None = None

    @property
    def size(self) -> int:
        self._check_valid()
        return len(self._data or b"")

    @property
    def max_size(self) -> int:
        self._check_valid()
        return self._max_size

    @property
    def is_allocated(self) -> bool:
        self._check_valid()
        return self._data is not None

    def allocate(self, size: int) -> None:
        if self.is_allocated:
            raise ValueError("the buffer is allocated already")
        if not 0 <= size <= self._max_size:
            raise ValueError(f"{size} bytes are outside the max_data_size of {self._max_size}")
        self._data = bytearray(size)

    def write(self, data: bytes, offset: int = 0) -> None:
        self._check_valid()
        if self._data is None:
            raise ValueError("the buffer must be allocated before it is written")
        source = memoryview(data).cast("B")
        if not 0 <= offset <= offset + len(source) <= len(self._data):
            raise ValueError(f"{len(source)} bytes at {offset} are outside a buffer of {self.size} bytes")
        self._data[offset : offset + len(source)] = source


def wrap_ort_write_callback(function: Callable[[str, OrtEpContextData], None]) -> Callback:
    """Adapts a write callback from onnxruntime's Python signature."""

    def write(_: None, name: str, data: bytes) -> None:
        lent = OrtEpContextData(data)
        try:
            function(name, lent)
        finally:
            lent._is_valid, lent._data = False, b""

    _require_callable(function)
    return Callback(write)


def wrap_ort_read_callback(
    function: Callable[[str, OrtEpContextDataBuffer], None], max_size: int
) -> Callback:
    """Adapts a read callback from onnxruntime's Python signature."""

    def read(_: None, name: str, allocate: object) -> bytearray | None:
        lent = OrtEpContextDataBuffer(max_size)
        try:
            function(name, lent)
            return lent._data
        finally:
            lent._is_valid, lent._data = False, None

    _require_callable(function)
    if not 0 < max_size < _NO_LIMIT:
        raise RuntimeError(f"max_data_size must be above 0 and below {_NO_LIMIT}, not {max_size}")
    return Callback(read)


def _require_callable(function: object) -> None:
    if not callable(function):
        raise RuntimeError(f"the callback must be callable, not {function!r}")
