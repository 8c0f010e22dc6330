"""The interfaces of a provider's device resources: allocators, copies and streams.

A member's body is its default, and one that only raises is required.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from gpurt.dtypes import DType, NDArray
from gpurt.ep.arrays import Array
from gpurt.ep.devices import OrtMemoryInfo
from gpurt.ep.versioning import Versioned


class Allocator(Versioned, Protocol):
    def alloc(self, nbytes: int) -> Any:
        """Allocates memory, and returns any object that stands for it, as a `DeviceArray`'s `buffer`.

        If it has an integer `ptr`, that is its address.
        """
        raise NotImplementedError

    def free(self, buffer: Any) -> None:
        """Frees a buffer. It is called once for each, when nothing uses it any more."""
        return None


class DataTransfer(Versioned, Protocol):
    def can_copy(self, source: OrtMemoryInfo, target: OrtMemoryInfo) -> bool:
        """Whether it can copy directly between two device memories. Host copies must always work."""
        return source.name == target.name

    def copy_tensors(
        self, sources: Sequence[Array], targets: Sequence[Array], stream: SyncStream | None
    ) -> None:
        """Copies each pair, in order on `stream`. With no stream, it returns when the data has arrived."""
        raise NotImplementedError

    def release(self) -> None:
        return None


class SyncNotification(Versioned, Protocol):
    """An event on a stream, as a CUDA event is."""

    def activate(self) -> None:
        """Records the event after the work that its stream holds now."""
        return None

    def wait_on_host(self) -> None:
        """Returns when the marked work is done."""
        raise NotImplementedError

    def wait_on_device(self, stream: SyncStream) -> None:
        """Makes later work on `stream` follow the marked work."""
        self.wait_on_host()

    def release(self) -> None:
        return None


class SyncStream(Versioned, Protocol):
    def get_handle(self) -> int:
        return 0

    def create_notification(self) -> SyncNotification:
        raise NotImplementedError

    def flush(self) -> None:
        """Starts whatever work is only queued."""
        return None

    def on_session_run_end(self) -> None:
        return None

    def release(self) -> None:
        return None


class ComputeContext(Protocol):
    """The provider's resources in one session."""

    stream: SyncStream | None

    def allocate(self, shape: Sequence[int], dtype: DType) -> Array:
        """Returns a new array in the provider's default memory. It never outlasts the session."""

    def upload(self, weight: NDArray) -> Array:
        """Copies a weight to the provider's read-only memory, narrowing 64-bit integers if need be."""
