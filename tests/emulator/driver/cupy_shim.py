"""Redirects CuPy's CUDA calls to the emulator.

CuPy's Cython modules reach CUDA through `cupy_backends.cuda.api.runtime` and `.driver`, which export their
functions as capsules named by C signature. Swapping the capsules before anything imports them redirects
every call.
"""

import ctypes
import functools
import re
import sys
from types import ModuleType

from .. import faults
from ..core import abi
from . import pools
from .device import gpu
from .errors import DriverError, Status, Violation

# These need no driver.
_KEPT = re.compile(r"check_status|get_build_version|_getCUDAMajorVersion|make_\w+")
# The runtime binds a context for every call but these, and the driver for none.
_NEEDS_NO_CONTEXT = re.compile(r"\w+GetVersion|[gs]etDevice\w*|deviceGet\w+|deviceCanAccessPeer")
_KINDS = {"int": "i", "CUdevice": "i", "cudaMemcpyKind": "i", "unsigned int": "u", "float": "f"}
_SIGNATURE = re.compile(r"(.*?) ?\((.*)\)")

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def rebind_driver(driver: ModuleType) -> None:
    from . import driver_api

    driver.CUDADriverError.__init__ = _describe_driver_error
    _rebind(driver, driver_api, driver.CUDADriverError)


def rebind_runtime(runtime: ModuleType) -> None:
    from . import runtime_api

    _rebind(runtime, runtime_api, runtime.CUDARuntimeError)


def adapt_cupy(cupy: ModuleType) -> None:
    """Makes CuPy keep PTX in its cubins, avoid CUB, and report its pools' allocations."""
    compile_module = cupy.cuda.compiler._compile_with_cache_cuda

    def compile_with_ptx(source, options, *args, **kwargs):
        return compile_module(source, (*options, "-lineinfo"), *args, **kwargs)

    cupy.cuda.compiler._compile_with_cache_cuda = compile_with_ptx
    # CUB's precompiled kernels go to a statically linked runtime, out of the emulator's reach.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    pools.start_watching(cupy)


def _describe_driver_error(error: RuntimeError, status: int) -> None:
    """Replaces the constructor of `CUDADriverError`, which asks libcuda for the message."""
    from cuda.bindings.driver import CUresult

    error.status, name = status, CUresult(status).name
    RuntimeError.__init__(error, f"{name}: {name.removeprefix('CUDA_ERROR_').replace('_', ' ').lower()}")


def _rebind(module: ModuleType, api: ModuleType, error_type: type[Exception]) -> None:
    """Points each function that the Cython `module` exports at its namesake in `api`."""
    capsules = module.__pyx_capi__
    for name, capsule in capsules.items():
        signature = ctypes.string_at(_capsule_name(capsule)).decode()
        if _KEPT.fullmatch(name) or "(" not in signature or signature.startswith("cuda"):
            continue
        function = _entry_point(getattr(api, name, None) or _unmodelled(name), error_type)
        entry = abi.make_trampoline(function, *_calling_convention(name, signature))
        capsules[name] = _new_capsule(entry, _capsule_name(capsule), None)
        if hasattr(module, name):
            setattr(module, name, function)


def _calling_convention(name: str, signature: str) -> tuple[str, int]:
    """The kinds of the result and the arguments, and the result that tells Cython of an exception."""
    result, arguments = _SIGNATURE.fullmatch(signature).groups()
    types = [
        result,
        *(each for each in arguments.split(", ") if each != "void" and "skip_dispatch" not in each),
    ]
    kinds = "".join(
        "?" if "opt_args" in each else "O" if "*" in each else _KINDS.get(each, "l") for each in types
    )
    return kinds, -2 if name == "funcGetAttribute" else -1 if kinds[0] == "i" else 0


def _unmodelled(name: str):
    def refuse(*_):
        raise Violation(f"the call {name} is not modelled")

    return refuse


def _entry_point(function, error_type: type[Exception]):
    """Wraps a function to take the device lock and raise CuPy's errors."""
    is_finalizing = sys.is_finalizing
    is_runtime = function.__module__.endswith("runtime_api")
    binds_context = is_runtime and not _NEEDS_NO_CONTEXT.fullmatch(function.__name__)

    @functools.wraps(function)
    def call(*args, **kwargs):
        if is_finalizing():  # destructors still call, but the emulator's modules are being torn down
            return 0
        try:
            if gpu.is_inherited and function.__name__ != "driverGetVersion":
                raise DriverError(
                    Status.INITIALIZATION_ERROR, "CUDA had started before this process was forked"
                )
            with gpu:
                if binds_context:
                    gpu.bind_context()
                return function(*args, **kwargs)
        except DriverError as cause:
            error = error_type(int(cause.status))
            error.add_note(f"emulated GPU: {cause}")
            raise error from None
        except Violation as violation:
            raise faults.record(str(violation)) from None

    return call
