"""A stand-in for NVML's C library, beneath the unmodified `pynvml`. Numbers and layouts are `nvml.h`'s."""

import ctypes
import struct
from ctypes import c_uint, c_void_p
from types import ModuleType

from .. import played_machine
from ..hardware import MEMORY_BYTES, NVIDIA
from ..machine import Card, Machine

_SUCCESS, _UNINITIALIZED, _INVALID_ARGUMENT, _INSUFFICIENT_SIZE, _VERSION_MISMATCH = 0, 1, 2, 7, 18
_PCI_INFO = struct.Struct("16s 5I 32s")
_FIRST_HANDLE = 0x4E00


def redirect_library(pynvml: ModuleType) -> None:
    def load(name: str) -> Library:
        if not played_machine().driver.has_nvml:
            raise OSError(f"{name}: cannot open shared object file")
        return Library(played_machine())

    pynvml.CDLL = load


class _Failure(Exception):
    """An NVML error. Its argument is the status that the call returns."""


def _exported(*argument_types):
    """Makes a method a C function that returns a status."""

    def bind(method, library):
        def call(*arguments):
            try:
                method(library, *arguments)
            except _Failure as failure:
                return failure.args[0]
            return _SUCCESS

        return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(call)

    return lambda method: property(lambda library: bind(method, library))


class Library:
    """The emulated `libnvidia-ml`. To `pynvml`, a function that is not here is not exported."""

    def __init__(self, machine: Machine):
        self._machine, self._users = machine, 0

    @_exported(c_uint)
    def nvmlInitWithFlags(self, flags):
        if not self._machine.driver.starts:
            raise _Failure(_VERSION_MISMATCH)
        self._users += 1

    @_exported()
    def nvmlShutdown(self):
        self._check_started()
        self._users -= 1

    @_exported(c_void_p, c_uint)
    def nvmlSystemGetDriverVersion(self, out, size):
        self._check_started()
        _write_text(out, size, self._machine.driver.version)

    @_exported(c_void_p)
    def nvmlSystemGetCudaDriverVersion(self, out):
        self._check_started()
        _write(out, struct.pack("i", self._machine.driver.cuda_version))

    @_exported(c_void_p)
    def nvmlDeviceGetCount_v2(self, out):
        self._check_started()
        _write(out, struct.pack("I", self._machine.gpus))

    @_exported(c_uint, c_void_p)
    def nvmlDeviceGetHandleByIndex_v2(self, index, out):
        self._card(_FIRST_HANDLE + index)
        _write(out, struct.pack("P", _FIRST_HANDLE + index))

    @_exported(c_void_p, c_void_p, c_uint)
    def nvmlDeviceGetName(self, handle, out, size):
        _write_text(out, size, self._card(handle).hardware.name)

    @_exported(c_void_p, c_void_p, c_uint)
    def nvmlDeviceGetUUID(self, handle, out, size):
        _write_text(out, size, f"GPU-{self._card(handle).uuid}")

    @_exported(c_void_p, c_void_p)
    def nvmlDeviceGetPciInfo_v3(self, handle, out):
        bus = self._card(handle).bus
        legacy_id, bus_id = (f"{0:0{digits}}:{bus:02X}:00.0".encode() for digits in (4, 8))
        product = self._card(handle).hardware.product_id << 16 | NVIDIA
        _write(out, _PCI_INFO.pack(legacy_id, 0, bus, 0, product, NVIDIA, bus_id))

    @_exported(c_void_p, c_void_p, c_void_p)
    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        capability = self._card(handle).hardware.capability
        for out, number in zip((major, minor), divmod(capability, 10), strict=True):
            _write(out, struct.pack("i", number))

    @_exported(c_void_p, c_void_p)
    def nvmlDeviceGetMemoryInfo(self, handle, out):
        """All of it is always free here. CUDA's `memGetInfo` counts what is allocated."""
        self._card(handle)
        _write(out, struct.pack("3Q", MEMORY_BYTES, MEMORY_BYTES, 0))

    def _check_started(self) -> None:
        if not self._users:
            raise _Failure(_UNINITIALIZED)

    def _card(self, handle: int | None) -> Card:
        self._check_started()
        if not 0 <= (index := (handle or 0) - _FIRST_HANDLE) < self._machine.gpus:
            raise _Failure(_INVALID_ARGUMENT)
        return self._machine.cards[index]


def _write(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))


def _write_text(address: int, size: int, text: str) -> None:
    if len(text) >= size:
        raise _Failure(_INSUFFICIENT_SIZE)
    _write(address, text.encode() + b"\0")
