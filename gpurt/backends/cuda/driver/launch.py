"""Kernel launches and timing events, through cuda-bindings. CuPy's own take no attributes or flags."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver
from cupy.cuda import driver as cupy_driver

_DEPENDENT = driver.CUlaunchAttribute()
_DEPENDENT.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_DEPENDENT.value.programmaticStreamSerializationAllowed = 1


def launch(
    function: int,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[bytes],
    *,
    stream: int,
    shared_bytes: int = 0,
    is_dependent: bool = False,
) -> None:
    """Enqueues a kernel on the current device. A dependent one may start before the previous one ends."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*block, 1, 1)[:3]
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    if is_dependent:
        config.attrs, config.numAttrs = [_DEPENDENT], 1
    pointers = (ctypes.c_char_p * len(arguments))(*arguments)
    checked(*driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def record_event(event: Any, stream: Any) -> None:
    """Records a timing event. In a capture it becomes a graph node, so that it times each replay."""
    flags = driver.CUevent_record_flags
    flag = flags.CU_EVENT_RECORD_EXTERNAL if stream.is_capturing() else flags.CU_EVENT_RECORD_DEFAULT
    checked(*driver.cuEventRecordWithFlags(event.ptr, stream.ptr, flag.value))


def checked(status: Any, *results: Any) -> tuple[Any, ...]:
    """Returns the outputs of a cuda-bindings call, or raises its failure as CuPy's error."""
    if status != driver.CUresult.CUDA_SUCCESS:
        raise cupy_driver.CUDADriverError(int(status))
    return results
