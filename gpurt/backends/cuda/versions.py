"""The versions of gpurt and NVIDIA's software that compiled kernels and tuning results are valid for."""

import functools
import hashlib
import importlib.metadata
from pathlib import Path

from gpurt.backends.cuda.driver import hardware
from gpurt.backends.cuda.kernel import kernels_folder

_LIBRARIES = ("nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12")


@functools.cache
def build_digest() -> str:
    """Hashes gpurt's Python and CUDA sources, which decide a graph's kernels and how they are called."""
    digest = hashlib.sha256()
    for folder, pattern in ((Path(__file__).parents[2], "*.py"), (kernels_folder(), "*.cu*")):
        for path in sorted(folder.rglob(pattern)):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def software_versions() -> tuple[object, ...]:
    """Returns the versions of the driver, NVRTC and cuBLASLt, without calling either library."""
    installed = (each for name in _LIBRARIES for each in importlib.metadata.distributions(name=name))
    libraries = (each.version for each in installed)
    return hardware.driver_version(), hardware.cuda_report().cuda_version, *libraries
