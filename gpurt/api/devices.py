"""The queries about providers and devices, and the registration of plugins."""

from typing import Any

from gpurt import errors
from gpurt.backends.cuda import architectures, peaks
from gpurt.backends.cuda.autotune import self_test
from gpurt.backends.cuda.autotune.settings import wants_self_test
from gpurt.backends.cuda.driver.hardware import used_memory
from gpurt.backends.cuda.target import target_of_device
from gpurt.ep.devices import CUDA, Incompatibility, OrtEpDevice, OrtHardwareDevice
from gpurt.providers import libraries, registry, selection
from gpurt.providers.hardware import hardware_devices
from gpurt.roofline import DevicePeaks


def get_all_providers() -> list[str]:
    return registry.provider_names()


def get_available_providers() -> list[str]:
    """The providers that really work on this machine: CUDA, the CPU, and then the plugins."""
    return selection.available_names()


def get_device() -> str:
    return "GPU" if CUDA in selection.available_names() else "CPU"


def get_used_gpu_memory() -> int:
    """The bytes in use on this machine's GPUs, by any process, or 0 if the driver does not say."""
    return used_memory()


def get_free_gpu_memory(device_id: int = 0) -> int:
    """The bytes that could be allocated now on a GPU, which is named by CUDA's ordinal."""
    registry.memory_of("cuda", device_id)  # raises if there is no such GPU
    from gpurt.backends.cuda.driver.memory import free_bytes  # needs CuPy

    return free_bytes(device_id)


def get_hardware_devices() -> list[OrtHardwareDevice]:
    """The CPU, then every NVIDIA GPU, usable or not."""
    return hardware_devices()


def get_ep_devices() -> list[OrtEpDevice]:
    """Each pairing of a provider with hardware that it can use: the CPU's, CUDA's, then the plugins'."""
    return registry.ep_devices()


def get_virtual_device(architecture: str) -> OrtEpDevice:
    """Returns a compile-only CUDA device for an architecture such as `sm_90`. It needs no GPU."""
    return registry.virtual_cuda_device(architecture)


def get_gpu_peaks(device: OrtEpDevice) -> DevicePeaks:
    """Returns a CUDA device's peak bandwidth and arithmetic rates. A virtual one has a typical card's."""
    if device.ep_name != CUDA:
        raise errors.InvalidArgument(f"only a CUDA device reports its peaks, not {device!r}")
    architecture = architectures.of_device(device)
    if device.device.is_virtual:
        return peaks.typical_peaks(architecture)
    return peaks.device_peaks(
        device.device.metadata["name"], architecture, int(device.ep_options["device_id"])
    )


def run_self_test(device: OrtEpDevice) -> str:
    """Tries the newest kernels on a CUDA device in a child process, and keeps the verdict for sessions.

    The answer is "passed", "not needed", "switched off", or why it failed or could not run.
    """
    if device.ep_name != CUDA or device.device.is_virtual:
        raise errors.InvalidArgument(f"only a real CUDA device has a self-test, not {device!r}")
    if not wants_self_test():
        return "switched off"
    device_id = int(device.ep_options["device_id"])
    target = target_of_device(device_id)
    if not self_test.is_needed(target):
        return "not needed"
    return self_test.run_again(target, device_id) or "passed"


def get_hardware_device_ep_incompatibility_details(ep_name: str, device: OrtHardwareDevice) -> dict[str, Any]:
    factory = registry.find(ep_name)
    if factory is None:
        raise errors.InvalidArgument(f"there is no provider {ep_name!r}")
    details = factory.incompatibility(device) or Incompatibility(reasons=0)
    return {"reasons_bitmask": int(details.reasons), "notes": details.notes, "error_code": details.error_code}


def register_execution_provider_library(name: str, library: libraries.Source = None) -> None:
    """Registers a plugin under `name`, which is only a handle.

    `library` is a Python file, a module, or a module's name. With none, `name` is an entry point in the
    group `gpurt.providers`.
    """
    registry.register(name, library)


def unregister_execution_provider_library(name: str) -> None:
    """Removes a plugin. It raises while a session, a value or a stream still uses it."""
    registry.unregister(name)
