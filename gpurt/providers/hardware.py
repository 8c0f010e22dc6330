"""This machine's hardware, as providers are offered it."""

import contextlib
import functools
import platform
from pathlib import Path

from gpurt.backends.cuda import gpu_devices
from gpurt.ep.devices import OrtHardwareDevice, OrtHardwareDeviceType

_CPU_VENDORS = {"GenuineIntel": (0x8086, "Intel"), "AuthenticAMD": (0x1022, "AMD"), "0x41": (0x13B5, "ARM")}


@functools.cache
def cpu_device() -> OrtHardwareDevice:
    cpuinfo: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            cpuinfo.setdefault(key.strip(), value.strip())
    maker = cpuinfo.get("vendor_id") or cpuinfo.get("CPU implementer")
    vendor_id, vendor = _CPU_VENDORS.get(maker or platform.processor().rpartition(" ")[2], (0, ""))
    name = cpuinfo.get("model name") or platform.machine()
    return OrtHardwareDevice(OrtHardwareDeviceType.CPU, vendor_id, vendor, metadata={"name": name})


def hardware_devices() -> list[OrtHardwareDevice]:
    """Returns the CPU, then every NVIDIA GPU, usable or not."""
    return [cpu_device(), *gpu_devices()]
