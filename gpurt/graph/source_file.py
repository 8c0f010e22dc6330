"""Reads a model's files into private memory, so that nothing done to them later reaches a session.

A mapping would follow the file: `cp` over it changes the weights, and a shorter file ends in SIGBUS.
"""

import contextlib
import hashlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpurt import errors, wrong_files
from gpurt.concurrency import parallel_map
from gpurt.dtypes import NDArray
from gpurt.options import SessionSettings

MAP_WEIGHTS = "session.map_weight_files"
ALIGNMENT = 64  # of a weight, so that it starts on a cache line
_CHUNK_BYTES = 4 << 20  # that one thread reads at a time


def wants_mapping(options: SessionSettings) -> bool:
    return options.config.get(MAP_WEIGHTS) == "1"


class SourceFile:
    """A file pinned to the version that was first seen. Reading raises once it has changed."""

    def __init__(self, path: Path, *, is_mapped: bool = False) -> None:
        self.path = path
        status = path.stat()
        self.size, self._version = status.st_size, _version_stamp(status)
        self._mapping: NDArray | None = None
        self._digest = ""
        if is_mapped and self.size:
            with self.open() as file:
                self._mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def require_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _version_stamp(self.path.stat()) == self._version:
                return
        raise errors.Fail(f"{self.path} changed while the model was being read; load the model again")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except Exception:
            self.require_unchanged()  # which would be the real cause
            raise
        self.require_unchanged()

    def read(self, offset: int, length: int) -> NDArray:
        """Reads a byte range, which must lie inside the file, into an aligned read-only uint8 array."""
        if self._mapping is not None:
            return self._mapping[offset : offset + length]
        try:
            block = np.empty(length + ALIGNMENT, np.uint8)
        except MemoryError:
            raise errors.Fail(
                f"out of host memory for {length:,} bytes of {self.path}; see the config key {MAP_WEIGHTS}"
            ) from None
        data = block[-block.ctypes.data % ALIGNMENT :][:length]

        def fill(start: int) -> None:
            chunk = data[start : start + _CHUNK_BYTES]
            with self.open() as file:
                file.seek(offset + start)
                if file.readinto(chunk.data) < len(chunk):  # type: ignore[attr-defined]
                    raise errors.Fail(f"{self.path} is truncated: it ends before byte {offset + length}")

        parallel_map(fill, range(0, length, _CHUNK_BYTES))
        data.flags.writeable = False
        return data

    def why_too_short(self) -> str:
        """Returns why the file lacks bytes that its model refers to, and what to do."""
        truncated = "the file is truncated, or belongs to another model. Copy or download it again"
        return wrong_files.explain_file(self.path) or truncated

    def digest(self) -> str:
        """Returns a hash of the contents, computed once. A copy on another machine has the same."""

        def hash_chunk(start: int) -> bytes:
            return hashlib.sha256(self.read(start, min(_CHUNK_BYTES, self.size - start)).data).digest()

        if not self._digest:
            chunks = parallel_map(hash_chunk, range(0, self.size, _CHUNK_BYTES))
            self._digest = hashlib.sha256(b"".join(chunks)).hexdigest()
        return self._digest


def _version_stamp(status: os.stat_result) -> tuple[int, ...]:
    """Returns numbers that change whenever the file does. Unlike mtime, ctime cannot be set back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
