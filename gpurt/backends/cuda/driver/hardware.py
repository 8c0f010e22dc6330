"""Finds this machine's NVIDIA GPUs and their driver.

No one source knows them all. CUDA alone numbers them, but leaves out the hidden ones and needs CuPy. NVML
knows each GPU that the driver serves. Linux's PCI folder also knows a card that has no driver.
"""

import contextlib
import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpurt.backends.cuda.driver import forks

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
PCI_FOLDER = Path("/sys/bus/pci/devices")

NVIDIA_ID = 0x10DE
_DISPLAY_CLASS = 0x03  # NVIDIA's audio functions and NVLink switches are of other classes
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # CUDA's error numbers


@dataclass(frozen=True)
class Gpu:
    name: str
    pci_bus_id: str  # as Linux spells it: 0000:3b:00.0
    product_id: int  # the PCI product number; 0 if only CUDA knows the GPU
    architecture: int | None  # 90 for sm_90
    memory_bytes: int | None
    ordinal: int | None  # CUDA's device_id; None if CUDA does not see the GPU
    is_integrated: bool = False  # only CUDA says


@dataclass(frozen=True)
class DriverReport:
    """The GPUs and versions that CUDA or NVML reports. It is empty if that library is not installed."""

    gpus: tuple[Gpu, ...] = ()
    cuda_version: int = 0  # the newest that the driver supports: 13000 for 13.0
    driver_version: str | None = None
    failure: str | None = None  # why an installed library does not start


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """Returns every NVIDIA GPU: CUDA's in the order of their ordinals, then the others by bus address."""
    numbered, served = cuda_report().gpus, nvml_report().gpus
    known = {gpu.pci_bus_id: gpu for gpu in (*_gpus_on_pci_bus(), *served)}
    products = {address: gpu.product_id for address, gpu in known.items()}
    for gpu in numbered:
        known.pop(gpu.pci_bus_id, None)
    if served or (numbered and VISIBLE_DEVICES not in os.environ):
        # The driver has listed all that is ours. A container or a batch job still sees its host's whole bus.
        known = {address: gpu for address, gpu in known.items() if gpu in served or not _has_driver(gpu)}
    return (
        *(dataclasses.replace(gpu, product_id=products.get(gpu.pci_bus_id, 0)) for gpu in numbered),
        *(known[address] for address in sorted(known)),
    )


def driver_version() -> str | None:
    """Returns the driver's version as four dotted numbers: 580.65.06 is 580.65.6.0."""
    if (version := nvml_report().driver_version) is None:
        return None
    numbers = [int(part) for part in version.split(".") if part.isdecimal()]
    return ".".join(map(str, [*numbers, 0, 0, 0, 0][:4]))


@functools.cache
def cuda_report() -> DriverReport:
    try:
        from cupy.cuda import runtime
    except ImportError:
        return DriverReport()
    version = 0
    try:
        version = runtime.driverGetVersion()
        ordinals = range(runtime.getDeviceCount() if version else 0)
        if ordinals:
            forks.note_cuda_started()
        return DriverReport(tuple(_describe_with_cuda(runtime, ordinal) for ordinal in ordinals), version)
    except runtime.CUDARuntimeError as error:
        if error.status == _STUB_LIBRARY:  # what the toolkit offers to link against, in place of a driver
            return DriverReport()
        return DriverReport(cuda_version=version, failure=None if error.status == _NO_DEVICE else str(error))


@functools.cache
def nvml_report() -> DriverReport:
    try:
        import pynvml as nvml
    except ImportError:
        return DriverReport()
    try:
        nvml.nvmlInit()
        try:
            found = []
            for index in range(nvml.nvmlDeviceGetCount()):
                with contextlib.suppress(nvml.NVMLError):  # forbidden to this process, or fallen off the bus
                    found.append(_describe_with_nvml(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
            cuda_version = nvml.nvmlSystemGetCudaDriverVersion()
            return DriverReport(tuple(found), cuda_version, nvml.nvmlSystemGetDriverVersion())
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError_LibraryNotFound:
        return DriverReport()
    except nvml.NVMLError as error:
        return DriverReport(failure=str(error))


def used_memory() -> int:
    """Returns the bytes in use on all GPUs by all processes, without creating a CUDA context."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        try:
            handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            return sum(nvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError:
        return 0


def _describe_with_cuda(runtime: Any, ordinal: int) -> Gpu:
    properties = runtime.getDeviceProperties(ordinal)
    return Gpu(
        name=properties["name"].decode(),
        pci_bus_id=_bus_address(runtime.deviceGetPCIBusId(ordinal)),
        product_id=0,
        architecture=properties["major"] * 10 + properties["minor"],
        memory_bytes=properties["totalGlobalMem"],
        ordinal=ordinal,
        is_integrated=bool(properties["integrated"]),
    )


def _describe_with_nvml(nvml: Any, handle: Any) -> Gpu:
    pci = nvml.nvmlDeviceGetPciInfo(handle)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    try:
        memory_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
    except nvml.NVMLError:  # the GPU shares the host's memory, or is partitioned
        memory_bytes = None
    return Gpu(
        name=nvml.nvmlDeviceGetName(handle),
        pci_bus_id=_bus_address(pci.busId),
        product_id=pci.pciDeviceId >> 16,  # the vendor is the lower half
        architecture=major * 10 + minor,
        memory_bytes=memory_bytes,
        ordinal=None,
    )


def _gpus_on_pci_bus() -> list[Gpu]:
    cards = []
    for folder in PCI_FOLDER.glob("*"):
        with contextlib.suppress(OSError, ValueError):  # a sandbox may list a device and withhold its files
            is_nvidias = _read_hex(folder / "vendor") == NVIDIA_ID
            if is_nvidias and _read_hex(folder / "class") >> 16 == _DISPLAY_CLASS:
                product = _read_hex(folder / "device")
                cards.append(Gpu(f"NVIDIA device {product:04x}", folder.name, product, None, None, None))
    return cards


def _has_driver(card: Gpu) -> bool:
    return (PCI_FOLDER / card.pci_bus_id / "driver").exists()


def _read_hex(path: Path) -> int:
    return int(path.read_text(), 16)


def _bus_address(bus_id: str) -> str:
    """Normalises a PCI bus id to Linux's spelling: lower case, with a four-digit domain."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
