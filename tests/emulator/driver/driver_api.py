"""The calls of `cupy_backends.cuda.api.driver` that the emulator models, under CuPy's names."""

from pathlib import Path

from .device import gpu
from .errors import DriverError, Status, Violation
from .kernels import Kernel
from .launches import launch
from .modules import Module

FIRST_CONTEXT = 0xC0DA  # each device has one
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _PREFERRED_SHARED_MEMORY_CARVEOUT = 8, 9


def ctxGetCurrent():
    return 0 if gpu.thread.context is None else FIRST_CONTEXT + gpu.thread.context


def ctxSetCurrent(ctx):
    gpu.thread.context = ctx - FIRST_CONTEXT if ctx else None


def ctxGetDevice():
    return gpu.thread.device


def streamGetCtx(stream):
    return FIRST_CONTEXT + gpu.stream(stream).device


def moduleLoad(filename):
    if not Path(filename).is_file():
        raise DriverError(Status.FILE_NOT_FOUND, filename)
    return moduleLoadData(Path(filename).read_bytes())


def moduleLoadData(image):
    module = Module(image, gpu.thread.device, gpu.hardware, gpu.memory)
    gpu.counters.count(module_loads=1)
    return gpu.new_handle(module)


def moduleUnload(module):
    gpu.streams.finish_all()
    module = gpu.release(module, Module)
    for handle in module.kernel_handles.values():
        gpu.release(handle, Kernel)
    module.unload()


def moduleGetFunction(module, name):
    module = gpu.resolve(module, Module)
    if name not in module.kernel_handles:
        module.kernel_handles[name] = gpu.new_handle(Kernel(module, name))
    return module.kernel_handles[name]


def moduleGetGlobal(module, name):
    variables = gpu.resolve(module, Module).variables
    if name not in variables:
        raise DriverError(Status.NOT_FOUND, f"no variable is called {name}")
    return variables[name].begin


def funcGetAttribute(attribute, f):
    kernel = gpu.resolve(f, Kernel)
    module = kernel.module
    by_number = (
        kernel.max_threads,
        kernel.static_shared_bytes,
        sum(variable.nbytes for variable in module.ptx.variables if variable.space == "const"),
        kernel.program.local_bytes,
        kernel.registers,
        module.ptx.capability,
        module.cubin.capability if module.cubin else module.hardware.capability,
        0,  # compiled to cache global loads in L1
        kernel.max_dynamic_shared_bytes,
        kernel.preferred_carveout,
    )
    if not 0 <= attribute < len(by_number):
        raise Violation(f"function attribute {attribute} is not modelled")
    return by_number[attribute]


def funcSetAttribute(f, attribute, value):
    kernel = gpu.resolve(f, Kernel)
    if attribute == _MAX_DYNAMIC_SHARED_SIZE_BYTES:
        kernel.allow_dynamic_shared(value)
    elif attribute == _PREFERRED_SHARED_MEMORY_CARVEOUT and -1 <= value <= 100:
        kernel.preferred_carveout = value
    else:
        raise DriverError(Status.INVALID_VALUE, f"function attribute {attribute} cannot be set to {value}")


def occupancyMaxActiveBlocksPerMultiprocessor(func, blockSize, dynamicSMemSize):
    return gpu.resolve(func, Kernel).blocks_per_multiprocessor(blockSize, dynamicSMemSize)


def launchKernel(f, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, pointers, extra):
    if extra:
        raise Violation("arguments packed in one buffer are not modelled")
    launch(f, (grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared_bytes, stream, pointers)
