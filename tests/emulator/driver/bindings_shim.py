"""The calls of `cuda.bindings.driver` that gpurt makes, because CuPy has none for them."""

import ctypes
import functools
import struct
from types import ModuleType

from .. import faults
from .device import gpu
from .driver_api import FIRST_CONTEXT
from .errors import DriverError, Status, Violation
from .launches import launch
from .streams import Event
from .tensor_maps import cuTensorMapEncodeIm2col, cuTensorMapEncodeTiled

_EXTERNAL = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_CONFIG = struct.Struct("3I 3I I P P I")  # CUlaunchConfig
_ATTRIBUTE = struct.Struct("i 4x i 60x")  # CUlaunchAttribute, where its value is an int


def cuDeviceGet(ordinal):
    gpu.card(ordinal)
    return ordinal


def cuDevicePrimaryCtxRetain(dev):
    gpu.contexts.add(dev)
    return FIRST_CONTEXT + dev


def cuEventRecordWithFlags(event, stream, flags):
    call = gpu.streams.record_in_graph if flags == _EXTERNAL else gpu.streams.record
    call(gpu.resolve(event, Event), gpu.stream(stream))


def cuLaunchKernelEx(config, f, kernelParams, extra):
    if extra or not isinstance(kernelParams, int):
        raise Violation("arguments are modelled only as the address of an array of pointers")
    fields = _CONFIG.unpack(ctypes.string_at(config.getPtr(), _CONFIG.size))
    shared_bytes, stream, attributes, count = fields[6:]
    dependent = False
    for name, value in _ATTRIBUTE.iter_unpack(ctypes.string_at(attributes, count * _ATTRIBUTE.size)):
        if name != _PROGRAMMATIC_STREAM_SERIALIZATION:
            raise Violation(f"launch attribute {name} is not modelled")
        dependent = bool(value)
    launch(int(f), fields[:3], fields[3:6], shared_bytes, stream, kernelParams, dependent)


def rebind(driver: ModuleType) -> None:
    """Replaces the functions of `cuda.bindings.driver` with these."""
    for function in (cuDeviceGet, cuDevicePrimaryCtxRetain, cuEventRecordWithFlags, cuLaunchKernelEx):
        setattr(driver, function.__name__, _entry_point(function, driver.CUresult))
    for function in (cuTensorMapEncodeIm2col, cuTensorMapEncodeTiled):
        setattr(driver, function.__name__, _entry_point(function, driver.CUresult, results=1))


def _entry_point(function, result_type, results=0):
    """Wraps a function to take the device lock and return `(status, *results)`."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        try:
            if gpu.is_inherited:
                raise DriverError(
                    Status.INITIALIZATION_ERROR, "CUDA had started before this process was forked"
                )
            with gpu:
                result = function(*args, **kwargs)
        except DriverError as error:
            return (result_type(error.status), *[None] * results)
        except Violation as violation:
            raise faults.record(str(violation)) from None
        return (result_type.CUDA_SUCCESS,) if result is None else (result_type.CUDA_SUCCESS, result)

    return call
