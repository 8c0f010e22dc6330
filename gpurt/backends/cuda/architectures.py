"""The GPU architectures that gpurt compiles for ahead of time, and which GPUs a payload runs on."""

import functools
import importlib.metadata
import re
from dataclasses import dataclass, field

from gpurt import errors
from gpurt.backends.cuda.target import CudaTarget
from gpurt.ep.compiled import OrtCompiledModelCompatibility as Compatibility
from gpurt.ep.compiled import Verdict
from gpurt.ep.devices import OrtEpDevice

FORMAT_VERSION = 1  # of a payload
NEWEST_CUDA = 13000
DRIVER_KEY = "cuda_driver_version"  # in a device's `ep_metadata`

# The shared memory of one block, in KB, from the table of compute capabilities in NVIDIA's programming guide.
SHARED_KB = {
    75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99,
}  # fmt: skip
_UNLISTED_SHARED_KB = 99
_NEW_IN_CUDA_13 = (88, 110)
_TEGRA = (87, 101, 110)  # Orin, and Thor as CUDA 12 and 13 number it
INTEGRATED = (*_TEGRA, 121)  # they share the host's memory, and so does GB10
_NEEDS = re.compile(r"format=(\d{1,9});arch=sm_(\d{2,4});cuda=(\d{1,9})(;.*)?", re.ASCII)


@functools.cache
def installed_cuda() -> int:
    """Returns the installed libraries' CUDA version: 12000 with the `cuda12` extra, or else 13000."""
    found = importlib.metadata.distributions(name="cuda-bindings")
    return next((1000 * int(each.version.partition(".")[0]) for each in found), NEWEST_CUDA)


def dotted_version(cuda_version: int) -> str:
    return f"{cuda_version // 1000}.{cuda_version % 1000 // 10}"


def is_known_to_nvrtc(architecture: int) -> bool:
    """Whether the installed NVRTC surely supports the architecture. A later release may know more."""
    return architecture in SHARED_KB and (installed_cuda() >= 13000 or architecture not in _NEW_IN_CUDA_13)


def parse(name: str) -> int:
    """Returns 90 for "sm_90"."""
    for architecture in SHARED_KB:
        if name == f"sm_{architecture}":
            return architecture
    known = ", ".join(f"sm_{architecture}" for architecture in SHARED_KB)
    raise errors.InvalidArgument(
        f"{name!r} is not an architecture that gpurt knows: {known}. Write a GPU's compute capability, as in "
        "sm_75 for a T4, sm_80 for an A100, sm_86 for an A10, sm_89 for an L4 and sm_90 for an H100"
    )


def of_device(device: OrtEpDevice) -> int:
    return int(device.device.metadata["compute_capability"].replace(".", ""))


def can_run(architecture: int, built_for: int) -> bool:
    """Whether a GPU runs cubins built for another: those of earlier minor versions, except on Tegra."""
    if architecture in _TEGRA or built_for in _TEGRA:
        return architecture == built_for
    return architecture // 10 == built_for // 10 and architecture >= built_for


def most_limited_target(architecture: int, multiprocessors: int) -> CudaTarget:
    """Returns a target with the smallest limits of all the GPUs that run this architecture's cubins."""
    limits = (size for other, size in SHARED_KB.items() if can_run(other, architecture))
    shared_bytes = min(limits, default=_UNLISTED_SHARED_KB) << 10
    return CudaTarget(f"sm_{architecture}", architecture, multiprocessors, shared_bytes)


@dataclass(frozen=True)
class PayloadRequirements:
    """What a payload requires of the GPU and the driver. Its text is the compatibility string."""

    architecture: int
    cuda_version: int = field(default_factory=installed_cuda)
    format_version: int = FORMAT_VERSION

    def __str__(self) -> str:
        return f"format={self.format_version};arch=sm_{self.architecture};cuda={self.cuda_version}"

    def judge(self, device: OrtEpDevice) -> Verdict:
        """Returns whether the payload runs on the device, and why."""
        present, driver = of_device(device), int(device.ep_metadata[DRIVER_KEY])
        fit = f"it is for sm_{self.architecture}, and the GPU is sm_{present}"
        if self.format_version > FORMAT_VERSION:
            return Verdict(Compatibility.EP_UNSUPPORTED, newer_format_message(self.format_version))
        if not can_run(present, self.architecture):
            return Verdict(Compatibility.EP_UNSUPPORTED, fit)
        if driver < self.cuda_version:
            versions = map(dotted_version, (self.cuda_version, driver))
            reason = "it needs a driver for CUDA {}, and this one is for {}".format(*versions)
            return Verdict(Compatibility.EP_UNSUPPORTED, reason)
        if present > self.architecture:
            return Verdict(Compatibility.EP_SUPPORTED_PREFER_RECOMPILATION, fit)
        return Verdict(Compatibility.EP_SUPPORTED_OPTIMAL, f"it is for this GPU's sm_{present}")


def judge(info: str, device: OrtEpDevice) -> Verdict:
    """Parses a compatibility string, and returns whether its payload runs on the device."""
    if match := _NEEDS.fullmatch(info):
        version, architecture, cuda_version = map(int, match.groups()[:3])
        return PayloadRequirements(architecture, cuda_version, version).judge(device)
    return Verdict(Compatibility.EP_UNSUPPORTED, f"this gpurt does not understand what it needs: {info!r}")


def newer_format_message(version: int) -> str:
    return f"it is in format {version}, and this gpurt reads up to {FORMAT_VERSION}; upgrade gpurt"
