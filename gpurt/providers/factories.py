"""The runtime's wrapper around a provider's `EpFactory`."""

import copy
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from gpurt import errors
from gpurt.ep.compiled import OrtCompiledModelCompatibility, Verdict
from gpurt.ep.devices import Incompatibility, OrtEpDevice, OrtHardwareDevice, OrtMemoryInfo
from gpurt.ep.provider import EpFactory
from gpurt.ep.resources import Allocator, DataTransfer, SyncStream
from gpurt.finalizers import ReleaseStage, when_dropped
from gpurt.providers.hooks import PluginHooks
from gpurt.providers.memory import Lease, OrtSyncStream, PluginMemory

MAX_DEVICES = 8  # of a plugin; CUDA has one for each GPU


class RegisteredFactory:
    """A registered factory, with its devices, and the memories and streams that belong to no session."""

    def __init__(self, factory: Any, library: str, releases: ExitStack) -> None:
        self.hooks = PluginHooks(factory, EpFactory, library)
        releases.callback(self.hooks.release, "release")
        self.devices: list[OrtEpDevice] = []
        self.users: Counter[str] = Counter()  # what keeps it from being unregistered
        self._transfer: PluginHooks | None = None
        self._shared: dict[OrtMemoryInfo, PluginMemory] = {}

    @functools.cached_property
    def name(self) -> str:
        name: str = self.hooks.attribute("name", str)
        self.hooks.plugin = name
        return name

    @property
    def memory_names(self) -> set[str]:
        return {info.name.lower() for device in self.devices for info in device._memories.values()}

    def start(
        self,
        hardware: Sequence[OrtHardwareDevice],
        path: str | None,
        allows_virtual: bool,
        releases: ExitStack,
    ) -> None:
        """Asks the plugin for its devices and its data transfer, and registers them."""
        hook = "get_supported_devices"
        offered = self.hooks.call_for_list(hook, OrtEpDevice, hardware)
        self.hooks.expect(hook, path is None or len(offered) <= MAX_DEVICES, "returned over 8 devices")
        added = {} if path is None else {"library_path": path}
        releases.callback(self._withdraw_devices)
        for original in offered:
            if "version" in original.ep_metadata:
                culprit = self.hooks.culprit(hook)
                raise errors.InvalidArgument(
                    f"{culprit} sets the metadata key 'version', which is the runtime's"
                )
            if allows_virtual or not original.device.is_virtual:
                self.devices.append(self.adopt(original, added))
        self._transfer = self.create_transfer(releases)

    def adopt(self, original: OrtEpDevice, metadata: Mapping[str, str]) -> OrtEpDevice:
        """Returns a copy of a plugin's device, with the provider's name, vendor and version filled in."""
        device = copy.deepcopy(original, {id(original.device): original.device})
        device.ep_name, device.ep_vendor = self.name, self.hooks.attribute("vendor", str)
        device.ep_metadata |= {"version": self.hooks.attribute("version", str), **metadata}
        device._open_stream = self._open_stream
        return device

    def owns(self, device: OrtEpDevice) -> bool:
        return device._open_stream == self._open_stream

    def hold(self, user: str, releases: ExitStack) -> None:
        """Keeps the factory from being unregistered until `releases` is closed."""
        self.users[user] += 1
        releases.callback(self.users.subtract, [user])

    def incompatibility(self, device: OrtHardwareDevice) -> Incompatibility | None:
        """Returns the plugin's reason for not supporting a hardware device, if it has one."""
        hook = "get_hardware_device_incompatibility_details"
        details: Incompatibility | None = self.hooks.call_for(hook, Incompatibility | None, device)
        return details

    def check_compatibility(self, devices: Sequence[OrtEpDevice], info: str) -> Verdict:
        """Asks the plugin whether a model with the compatibility string `info` runs on these devices."""
        hook = "validate_compiled_model_compatibility_info"
        answer = self.hooks.call(hook, list(devices), info)
        compatibility, reason = answer if isinstance(answer, Verdict) else (answer, "")
        self.hooks.expect(hook, compatibility in list(OrtCompiledModelCompatibility), f"returned {answer!r}")
        compatibility = OrtCompiledModelCompatibility(compatibility)
        return Verdict(compatibility, reason or f"{self.name} judges {info!r} {compatibility.name}")

    def create_transfer(self, releases: ExitStack) -> PluginHooks | None:
        made = self.hooks.call("create_data_transfer")
        if made is None:
            return None
        transfer = self.hooks.child(made, DataTransfer)
        releases.callback(transfer.release, "release")
        return transfer

    def create_memory(
        self, info: OrtMemoryInfo, transfer: PluginHooks | None, lease: Lease, ep: PluginHooks | None
    ) -> PluginMemory:
        needed = f"is needed for the memory {info.name!r}"
        self.hooks.expect("create_data_transfer", transfer is not None, needed)
        allocator = self._prefer_ep(ep, "create_allocator", info)
        self.hooks.expect("create_allocator", allocator is not None, needed)
        lease.releases.callback(self.hooks.release, "release_allocator", allocator)
        assert transfer is not None
        return PluginMemory(info, self.hooks.child(allocator, Allocator), transfer, lease)

    def create_stream(
        self, info: OrtMemoryInfo, releases: ExitStack, ep: PluginHooks | None
    ) -> OrtSyncStream | None:
        if not self.hooks.call("is_stream_aware"):
            return None
        stream = self._prefer_ep(ep, "create_sync_stream_for_device", info)
        return None if stream is None else OrtSyncStream(self.hooks.child(stream, SyncStream), releases)

    def shared_memory(self, info: OrtMemoryInfo) -> PluginMemory:
        """Returns the memory for values that belong to no session, creating it on first use."""
        if info not in self._shared:
            lease = Lease()
            self._shared[info] = self.create_memory(info, self._transfer, lease, None)
            self.hold("values", lease.releases)
        return self._shared[info]

    def close_shared_memories(self) -> None:
        """Releases each shared memory, now or when the last value or binding in it is dropped."""
        self._shared.clear()

    @functools.cached_property
    def vendor_id(self) -> int:
        vendor_id: int = self.hooks.attribute("vendor_id", int)
        return vendor_id

    def _prefer_ep(self, ep: PluginHooks | None, hook: str, info: OrtMemoryInfo) -> Any:
        """Calls a creation hook on the session's provider, and on the factory if that returns None."""
        made = None if ep is None else ep.call(hook, info)
        return self.hooks.call(hook, info) if made is None else made

    def _open_stream(self, device: OrtEpDevice) -> OrtSyncStream:
        """Creates a stream that belongs to no session, and is released when it is dropped."""
        info = device.memory_info()
        if info is None:
            raise RuntimeError(f"{device!r} has no device memory of its own, and so no streams")
        with ExitStack() as releases:
            self.hold("streams", releases)
            stream = self.create_stream(info, releases, None)
            if stream is None:
                raise RuntimeError(f"{self.name} does not use streams")
            when_dropped(stream, ReleaseStage.USERS, releases.pop_all().close)
        return stream

    def _withdraw_devices(self) -> None:
        while self.devices:
            self.devices.pop()._open_stream = None
