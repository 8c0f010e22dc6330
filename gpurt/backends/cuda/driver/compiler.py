"""Compiles kernels with NVRTC, which needs no GPU, and keeps the cubins on disk."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from gpurt import caches, errors
from gpurt.backends.cuda.kernel import included_texts, kernels_folder
from gpurt.backends.cuda.target import CudaTarget, Feature, features_of
from gpurt.concurrency import parallel_map

# No fast math: float32 means float32. Line information costs nothing at run time, and serves profilers.
_OPTIONS = ("-std=c++17", "-lineinfo")
_COMPILERS = min(os.cpu_count() or 1, 32)
_DIGEST_BYTES = hashlib.sha256().digest_size
_trim_cache_once = functools.cache(caches.KERNELS.trim)


@dataclass(frozen=True)
class CompiledKernel:
    cubin: bytes
    log: str  # holds each kernel's registers and spills


def load_library() -> None:
    """Loads NVRTC, or raises if it is missing. It makes no call into it, as compiled models require."""
    pathfinder.load_nvidia_dynamic_lib("nvrtc")


def supported_architectures() -> list[int]:
    return list(_checked(nvrtc.nvrtcGetSupportedArchs())[0])


@functools.cache
def header_folder() -> str:
    folder = pathfinder.find_nvidia_header_directory("cudart")
    if folder is None:
        raise RuntimeError("cuda_fp16.h, of the package nvidia-cuda-runtime, was not found")
    return str(folder)


def compile_source(source: str, architecture: int, *extra_options: str) -> CompiledKernel:
    """Compiles CUDA source to a cubin with NVRTC, bypassing every cache."""
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [*_OPTIONS, *extra_options, f"-arch={_arch_name(architecture)}", "--ptxas-options=-v"]
        # NVRTC's own cache starts CUDA, copies private kernels to the driver's folder, and empties the log.
        options += ["--no-cache"]
        options += [f"-I{kernels_folder()}", f"-I{header_folder()}"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise errors.EPFail(f"a kernel does not compile for sm_{architecture}:\n{log}")
        return CompiledKernel(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubins_for(sources: Collection[str], target: CudaTarget) -> dict[str, bytes]:
    """Returns each source's cubin, compiling them in parallel."""
    cubins = parallel_map(lambda source: cubin_for(source, target), sources, workers=_COMPILERS)
    return dict(zip(sources, cubins, strict=True))


def cubin_for(source: str, target: CudaTarget, refused: bytes | None = None) -> bytes:
    """Returns the source's cubin, through the disk cache unless the target is private."""
    if target.is_private:
        return compile_source(source, target.architecture).cubin
    return cached_cubin(source, target.architecture, refused)


def cached_cubin(source: str, architecture: int, refused: bytes | None = None) -> bytes:
    """Returns a cubin from the disk cache, and compiles it if that is missing, damaged or `refused`."""
    key = hashlib.sha256(_cache_key_text(source).encode()).hexdigest()
    path = caches.KERNELS.folder / f"sm_{architecture}" / key
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        cubin, digest = entry[:-_DIGEST_BYTES], entry[-_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest and cubin != refused:
            caches.mark_used(path)
            return cubin
    cubin = compile_source(source, architecture).cubin
    with contextlib.suppress(OSError):
        _trim_cache_once()
        caches.write_whole(path, cubin + hashlib.sha256(cubin).digest())
    return cubin


def _arch_name(architecture: int) -> str:
    """Returns NVRTC's name for an architecture: sm_90a for `wgmma`, though it runs on no later GPU."""
    return f"sm_{architecture}{'a' if Feature.WGMMA in features_of(architecture) else ''}"


def _cache_key_text(source: str) -> str:
    """Returns all that a cubin depends on besides its architecture."""
    return repr((_checked(nvrtc.nvrtcVersion()), _OPTIONS, included_texts(source)))


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    """Fetches a buffer from an NVRTC program, with a pair of size and data getters."""
    buffer = bytearray(_checked(get_size(program))[0])
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the outputs of an NVRTC call, or raises if its status is an error."""
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
