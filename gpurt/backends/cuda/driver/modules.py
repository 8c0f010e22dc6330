"""Loads cubins as CUDA modules, once for each device.

They are never unloaded: CuPy would unload a collected module even while a graph still launches it.
"""

import threading
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from cupy.cuda import driver, function

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.target import CudaTarget, Feature, target_of_device

_DEFAULT_SHARED_BYTES = 48 * 1024
_MAX_DYNAMIC_SHARED = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PREFERRED_CARVEOUT = driver.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
_REFUSED_IMAGE = (200, 209, 300)  # CUDA_ERROR_INVALID_IMAGE, NO_BINARY_FOR_GPU and INVALID_SOURCE

_loading, _configuring = threading.Lock(), threading.Lock()
_modules: dict[Hashable, Any] = {}
_shared_bytes: dict[tuple[Hashable, str], int] = {}


def load(
    kernels: Mapping[CudaKernel, int],
    device_id: int,
    target: CudaTarget,
    built: Mapping[str, bytes] | None = None,
) -> dict[CudaKernel, int]:
    """Compiles and loads kernels on the current device, and returns their function handles.

    `kernels` has the dynamic shared memory that each needs, and `built` any cubins that are ready.
    """
    precompiled = target.precompiled or {}
    # A payload's cubin is known by its content, so that it never stands in for another session's.
    keys = {
        each.source: (device_id, target.architecture, precompiled.get(each.source, each.source))
        for each in kernels
    }
    if any(key not in _modules for key in keys.values()):  # a plan that has its kernels waits for no compiler
        with _loading:
            missing = [source for source, key in keys.items() if key not in _modules]
            cubins = {**precompiled, **(built or {})}
            cubins |= compiler.cubins_for([source for source in missing if source not in cubins], target)
            for source in missing:
                _modules[keys[source]] = _load_module(source, cubins[source], device_id, target)

    with _configuring:
        functions = {
            kernel: _modules[keys[kernel.source]].get_function(kernel.name).ptr for kernel in kernels
        }
        for kernel, nbytes in kernels.items():
            handle = functions[kernel]
            # Static shared memory counts toward the default limit too, so opt in well below it.
            if nbytes > _shared_bytes.get((keys[kernel.source], kernel.name), _DEFAULT_SHARED_BYTES // 2):
                driver.funcSetAttribute(handle, _MAX_DYNAMIC_SHARED, nbytes)
                if target.has(Feature.DEPENDENT_LAUNCH):
                    # The carve-out changes only on an idle multiprocessor, and the next kernel needs room.
                    driver.funcSetAttribute(handle, _PREFERRED_CARVEOUT, 100)
                _shared_bytes[keys[kernel.source], kernel.name] = nbytes
        return functions


def _load_module(source: str, cubin: bytes, device_id: int, target: CudaTarget) -> Any:
    """Loads a cubin, and recompiles its source if the driver refuses it."""
    module = function.Module()
    try:
        module.load(cubin)
    except driver.CUDADriverError as error:
        if error.status not in _REFUSED_IMAGE:
            raise
        native = replace(target, architecture=target_of_device(device_id).architecture)
        module.load(compiler.cubin_for(source, native, refused=cubin))
    return module
