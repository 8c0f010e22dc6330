"""A provider's allocator, data transfer and stream, as the runtime uses them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from gpurt.dtypes import DType
from gpurt.ep.arrays import Array, DeviceArray, DeviceMemory
from gpurt.ep.devices import OrtMemoryInfo
from gpurt.ep.resources import SyncNotification
from gpurt.finalizers import ReleaseStage, release_all, when_dropped
from gpurt.providers.hooks import PluginHooks

# Buffers with no address get one far from every other, so that none seems to overlap another.
_made_up_addresses = itertools.count(1 << 48, 1 << 48)


class _Share:
    """A token that can be weakly referenced."""


class Lease:
    """Shared ownership of cleanup: `releases` closes once the owner and all holders of `share` let go."""

    def __init__(self) -> None:
        self.releases = ExitStack()
        self.share: object = _Share()
        when_dropped(self.share, ReleaseStage.ALLOCATORS, self.releases.close)

    def let_go(self) -> None:
        self.share = None


class PluginMemory(DeviceMemory):
    """A plugin's device memory. Each array holds a share of `lease`, so the allocator outlasts it."""

    def __init__(
        self, info: OrtMemoryInfo, allocator: PluginHooks, transfer: PluginHooks, lease: Lease
    ) -> None:
        super().__init__(info)
        self._alloc, self._copy_tensors = allocator.bound("alloc"), transfer.bound("copy_tensors")
        self._allocator, self._transfer = allocator, transfer
        self._frees = allocator.offers("free")
        self._scoped: dict[object, Any] = {}
        self.lease = lease

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self._allocate(shape, dtype, self.lease.share, None)

    def allocate_scoped(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """Allocates an array for the provider's own use, which `free_scoped` frees whoever holds it."""
        return self._allocate(shape, dtype, None, self._scoped)

    def free_scoped(self) -> None:
        release_all(self._scoped)

    def _allocate(self, shape: tuple[int, ...], dtype: DType, share: object, listed_in: Any) -> DeviceArray:
        """Allocates through the plugin. The array holds `share`, and its finalizer joins `listed_in`."""
        buffer = self._alloc(math.prod(shape) * dtype.itemsize)
        self._allocator.expect("alloc", buffer is not None, "returned None")
        address = getattr(buffer, "ptr", None)
        address = next(_made_up_addresses) if address is None else address
        array = DeviceArray(self, address, shape, dtype, buffer, share)
        if self._frees:
            free = functools.partial(_free, self._allocator, buffer, share)
            when_dropped(array, ReleaseStage.ARRAYS, free, listed_in)
        return array

    def can_copy(self, source: OrtMemoryInfo, target: OrtMemoryInfo) -> bool:
        return bool(self._transfer.call("can_copy", source, target))

    def copy(self, targets: Sequence[Array], sources: Sequence[Array], stream: Any = None) -> None:
        self._copy_tensors(sources, targets, stream)


def _free(allocator: PluginHooks, buffer: Any, share: object) -> None:
    """Frees a buffer. `share` is passed only to keep the allocator alive until then."""
    allocator.release("free", buffer)


class OrtSyncStream:
    """A provider's stream, which lasts until `releases` is closed."""

    def __init__(self, hooks: PluginHooks, releases: ExitStack) -> None:
        self.hooks = hooks
        releases.callback(hooks.release, "release")

    def get_handle(self) -> int:
        handle: int = self.hooks.call("get_handle")
        return handle

    def synchronize(self) -> None:
        """Returns when the work queued so far is done."""
        self._after_queued_work(lambda notification: notification.call("wait_on_host"))

    def wait_for(self, other: "OrtSyncStream") -> None:
        """Makes later work on this stream follow the work queued on `other` so far."""
        if other.hooks.plugin != self.hooks.plugin:
            other.synchronize()
        else:
            other._after_queued_work(
                lambda notification: notification.call("wait_on_device", self.hooks.target)
            )

    def _after_queued_work(self, wait: Callable[[PluginHooks], None]) -> None:
        """Records an event after the queued work, and passes it to `wait`."""
        notification = self.hooks.child(self.hooks.call("create_notification"), SyncNotification)
        try:
            notification.call("activate")
            self.hooks.call("flush")
            wait(notification)
        finally:
            notification.release("release")
