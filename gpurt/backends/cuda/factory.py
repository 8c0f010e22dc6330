"""The CUDA provider's factory. It must work without CuPy, so it imports CuPy only for a usable GPU."""

import functools
from collections.abc import Sequence

from gpurt import errors
from gpurt.backends.cuda import architectures, options, peaks
from gpurt.backends.cuda.aot import restoring
from gpurt.backends.cuda.driver import forks
from gpurt.backends.cuda.driver.availability import missing_compiler, problem_with
from gpurt.backends.cuda.driver.hardware import NVIDIA_ID, Gpu, cuda_report, driver_version, gpus
from gpurt.backends.cuda.target import CudaTarget
from gpurt.ep.compiled import Restored, StoredContext, Verdict
from gpurt.ep.devices import (
    CUDA,
    Incompatibility,
    OrtDeviceEpIncompatibilityReason,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
)
from gpurt.ep.provider import Ep, EpFactory, EpInfo
from gpurt.ep.resources import Allocator, DataTransfer, SyncStream
from gpurt.options import DRY_RUN
from gpurt.version import __version__

# The allocator of values that belong to no session is never freed, so it pools only small ones.
_SHARED_POOLED_BYTES = 1 << 20
_METADATA = {
    "gqa_preferred_value_layout": "BNHS",
    "weightless_support": "all",
    "weightless_supported_modes": "all_or_external_only",
}
_VIRTUAL_MULTIPROCESSORS = 132  # it sizes grids, and chooses no kernel


@functools.cache
def _gpus_by_device() -> tuple[tuple[OrtHardwareDevice, Gpu], ...]:
    def device(gpu: Gpu) -> OrtHardwareDevice:
        properties = {
            "name": gpu.name,
            "pci_bus_id": gpu.pci_bus_id,
            "Discrete": int(not gpu.is_integrated),
            "compute_capability": gpu.architecture and "{}.{}".format(*divmod(gpu.architecture, 10)),
            "memory_bytes": gpu.memory_bytes,
            "card_idx": gpu.ordinal,
            "os_driver_version": driver_version(),
        }
        metadata = {key: str(value) for key, value in properties.items() if value is not None}
        return OrtHardwareDevice(OrtHardwareDeviceType.GPU, NVIDIA_ID, "NVIDIA", gpu.product_id, metadata)

    return tuple((device(gpu), gpu) for gpu in gpus())


def gpu_devices() -> list[OrtHardwareDevice]:
    return [device for device, _ in _gpus_by_device()]


def virtual_device(name: str) -> OrtEpDevice:
    """Returns a device such as "sm_90" that models can be compiled for without the GPU."""
    architecture = architectures.parse(name)
    properties = {
        "name": f"virtual {name}",
        "is_virtual": "1",
        "Discrete": str(int(architecture not in architectures.INTEGRATED)),
        "compute_capability": "{}.{}".format(*divmod(architecture, 10)),
    }
    return OrtEpDevice(
        OrtHardwareDevice(OrtHardwareDeviceType.GPU, NVIDIA_ID, "NVIDIA", metadata=properties),
        _METADATA | {architectures.DRIVER_KEY: str(architectures.NEWEST_CUDA)},
    )


def _virtual_ep(architecture: int, info: EpInfo) -> Ep:
    """Returns the provider of a virtual device, which compiles or, in a dry run, only plans."""
    from gpurt.backends.cuda.aot.compiling import CompileOnlyCudaEp
    from gpurt.backends.cuda.aot.dry_run import DryRunCudaEp

    if info.config.get(DRY_RUN) == "1":
        multiprocessors = peaks.typical_gpu(architecture).multiprocessors
        shared_bytes = architectures.SHARED_KB[architecture] << 10
        return DryRunCudaEp(
            CudaTarget(f"sm_{architecture}", architecture, multiprocessors, shared_bytes), info
        )
    if problem := missing_compiler():
        raise errors.Fail(str(problem))
    return CompileOnlyCudaEp(architectures.most_limited_target(architecture, _VIRTUAL_MULTIPROCESSORS), info)


class CudaFactory(EpFactory):
    name = CUDA
    vendor = "NVIDIA"
    vendor_id = NVIDIA_ID
    version = __version__

    def __init__(self) -> None:
        self._usable = [(device, gpu) for device, gpu in _gpus_by_device() if problem_with(gpu) is None]

    def get_supported_devices(self, hardware: Sequence[OrtHardwareDevice]) -> list[OrtEpDevice]:
        metadata = _METADATA | {architectures.DRIVER_KEY: str(cuda_report().cuda_version)}
        if version := driver_version():
            metadata["os_driver_version"] = version
        devices = []
        for device, gpu in self._usable:
            devices.append(OrtEpDevice(device, metadata, {"device_id": str(gpu.ordinal)}))
            memory = OrtMemoryInfo("Cuda", device_id=gpu.ordinal or 0, device_vendor_id=NVIDIA_ID)
            devices[-1].add_allocator_info(memory)
        return devices

    def get_hardware_device_incompatibility_details(
        self, device: OrtHardwareDevice
    ) -> Incompatibility | None:
        gpu = next((gpu for known, gpu in _gpus_by_device() if known == device), None)
        if gpu is None:
            return Incompatibility(OrtDeviceEpIncompatibilityReason.DEVICE_INCOMPATIBLE)
        problem = problem_with(gpu)
        return None if problem is None else Incompatibility(problem.reason, str(problem))

    def create_ep(self, devices: Sequence[OrtEpDevice], info: EpInfo) -> Ep:
        options.warn_of_unknown(info.options)
        if devices[0].device.is_virtual:
            return _virtual_ep(architectures.of_device(devices[0]), info)
        forks.check()
        from gpurt.backends.cuda.provider import make_ep

        return make_ep(int(devices[0].ep_options["device_id"]), info)

    def validate_compiled_model_compatibility_info(
        self, devices: Sequence[OrtEpDevice], info: str
    ) -> Verdict:
        return architectures.judge(info, devices[0])  # the one that a session would use

    def restore_subgraph(self, devices: Sequence[OrtEpDevice], stored: StoredContext) -> Restored:
        return restoring.restore(stored, devices)

    def verify_payload(self, stored: StoredContext) -> None:
        restoring.checked_payload(stored, ())

    def create_allocator(self, info: OrtMemoryInfo) -> Allocator:
        from gpurt.backends.cuda.driver.memory import CudaAllocator

        return CudaAllocator(info.device_id, pooled_bytes=_SHARED_POOLED_BYTES)

    def create_data_transfer(self) -> DataTransfer | None:
        if not self._usable:
            return None
        from gpurt.backends.cuda.driver.transfers import CudaTransfer

        return CudaTransfer()

    def is_stream_aware(self) -> bool:
        return True

    def create_sync_stream_for_device(self, info: OrtMemoryInfo) -> SyncStream:
        from gpurt.backends.cuda.driver.transfers import CudaStream

        return CudaStream(info.device_id)
