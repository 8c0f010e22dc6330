"""Hardware, the pairing of a provider with it, and its kinds of memory, under onnxruntime's names."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpurt import errors

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class OrtHardwareDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(enum.IntEnum):
    """PCI vendor numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1  # reserved for the runtime
    ORT_READ_ONLY_ALLOCATOR = 2  # for weights


class OrtDeviceEpIncompatibilityReason(enum.IntFlag):
    NONE = 0
    DRIVER_INCOMPATIBLE = 1
    DEVICE_INCOMPATIBLE = 2
    MISSING_DEPENDENCY = 4
    UNKNOWN = 1 << 31


@dataclass(frozen=True)
class Incompatibility:
    """Why a provider cannot use a piece of hardware."""

    reasons: int = OrtDeviceEpIncompatibilityReason.UNKNOWN
    notes: str | None = None
    error_code: int = 0


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor_id: int = 0  # the PCI vendor number
    vendor: str = ""
    device_id: int = 0  # the PCI product number, and not an ordinal
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def is_virtual(self) -> bool:
        return self.metadata.get("is_virtual") == "1"


@dataclass(frozen=True)
class OrtMemoryInfo:
    """A kind of memory. Its `name`, in lower case, is the `device_type` that `OrtValue` and bindings take."""

    name: str
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = field(default=OrtMemType.DEFAULT, compare=False)
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = field(default=OrtDeviceVendorId.NONE, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.allocator_type, OrtAllocatorType):
            raise TypeError(
                f"a memory's name is followed by an OrtAllocatorType, not {self.allocator_type!r}"
            )

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,  # the name settles it
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,  # allocators choose their own
        allocator_type: OrtAllocatorType,
    ) -> "OrtMemoryInfo":
        return cls(name, allocator_type, device_id, OrtMemType.DEFAULT, device_mem_type, vendor_id)


HOST_INFO = OrtMemoryInfo("Cpu")


class OrtEpDevice:
    """One provider paired with one piece of hardware. A factory makes these; the runtime completes them."""

    def __init__(
        self,
        device: OrtHardwareDevice,
        ep_metadata: Mapping[str, str] | None = None,
        ep_options: Mapping[str, str] | None = None,
    ) -> None:
        self.device = device
        self.ep_metadata = dict(ep_metadata or {})
        self.ep_options = dict(ep_options or {})
        self.ep_name = self.ep_vendor = ""
        self._memories: dict[str, OrtMemoryInfo] = {}
        self._open_stream: Callable[[OrtEpDevice], Any] | None = None  # set while it is registered

    def add_allocator_info(self, info: OrtMemoryInfo) -> None:
        """Declares default, host-accessible or read-only memory, replacing any other of that kind."""
        if info.allocator_type == OrtAllocatorType.ORT_ARENA_ALLOCATOR:
            raise errors.InvalidArgument("the arena allocator type is reserved for the runtime")
        is_read_only = info.allocator_type == OrtAllocatorType.ORT_READ_ONLY_ALLOCATOR
        self._memories["READ_ONLY" if is_read_only else info.device_mem_type.name] = info

    def memory_info(self, kind: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT) -> OrtMemoryInfo | None:
        return self._memories.get(OrtDeviceMemoryType(kind).name)

    @property
    def read_only_memory_info(self) -> OrtMemoryInfo | None:
        return self._memories.get("READ_ONLY")

    def create_sync_stream(self) -> Any:
        """Returns a new `OrtSyncStream` on this device."""
        if self._open_stream is None:
            raise errors.InvalidArgument(f"{self!r} is not registered")
        return self._open_stream(self)

    def __repr__(self) -> str:
        return f"OrtEpDevice({self.ep_name} on {self.device.metadata.get('name', self.device.type.name)})"
