"""The core's entry points, and the structures of `machine.h` as Python sees them."""

import ctypes
import enum
import functools
import struct
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from .build import library_path

LANES = 32
WINDOW_BYTES = 1 << 40
MAX_WARPS = 32
MAX_OPERANDS = 14
UNGUARDED, NO_TARGET = (0, 0), 0xFFFFFFFF
SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    "%dynamic_smem_size",
]
ROUNDINGS = ["rn", "rz", "rm", "rp"]
BLOCK_ORDERS = ["backward", "forward", "scattered"]
COUNTS = [
    "bytes_read",
    "bytes_loaded",
    "bytes_written",
    "mma_instructions",
    "bank_conflicts",
    "wgmma_instructions",
]

INSTRUCTION = struct.Struct(f"<QII{MAX_OPERANDS}I IIq IIq IBBBx")
CONSTANT = struct.Struct("<IIQ")
SPAN = struct.Struct("<QQ")


class Space(enum.IntEnum):
    GENERIC = 0
    GLOBAL = 1
    SHARED = 2
    LOCAL = 3
    PARAM = 4


class Flag(enum.IntFlag):
    COHERENT = 1
    READ_ONLY_PATH = 2
    ACQUIRE = 4
    RELEASE = 8


class Window(ctypes.Structure):
    """A range of global memory that a launch may access, and its host address."""

    _fields_ = (
        *((name, c_uint64) for name in ("begin", "end", "host")),
        *((name, c_bool) for name in ("writable", "on_device")),
    )


FindWindow = ctypes.CFUNCTYPE(c_bool, c_uint64, c_uint32, c_bool, POINTER(Window))


class Footprint(ctypes.Structure):
    """The spans of device memory that a kernel read and wrote."""

    _fields_ = (
        *((name, c_char_p) for name in ("kernel", "read", "written")),
        *((name, c_uint64) for name in ("read_count", "written_count")),
    )


class Stall(ctypes.Structure):
    """What one warp of a deadlocked block waits for."""

    _fields_ = (("pc", c_uint32), ("awaited", c_char * 124))


class Launch(ctypes.Structure):
    _fields_ = (
        *(
            (name, c_char_p)
            for name in ("code", "register_lists", "constants", "shared_variables", "parameters")
        ),
        ("find_window", FindWindow),
        ("conflicts_at", POINTER(c_uint64)),
        ("earlier", c_char_p),
        *((name, c_uint32) for name in ("earlier_count", "outlasting_count")),
        *(
            (name, c_uint32)
            for name in ("code_count", "constant_count", "shared_variable_count", "parameter_bytes")
        ),
        *(
            (name, c_uint32)
            for name in ("register_bytes", "local_bytes", "dynamic_shared_base", "dynamic_shared_bytes")
        ),
        *((name, c_uint32) for name in ("capability", "registers_per_thread", "waits_expire")),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("order", c_uint32),
        *((name, c_uint64) for name in COUNTS),
        *((name, POINTER(c_char)) for name in ("read_spans", "written_spans")),
        *((name, c_uint64) for name in ("read_count", "written_count")),
        *((name, c_uint32) for name in ("has_waited", "has_signalled_early")),
        ("fault_pc", c_uint32),
        ("fault_block", c_uint32 * 3),
        ("fault_thread", c_uint32),
        ("fault", c_char * 256),
        ("stalls", Stall * MAX_WARPS),
    )


class _FormEntry(ctypes.Structure):
    _fields_ = (("name", c_char * 64), ("operands", c_char * 128), ("run", c_void_p))


class Form(NamedTuple):
    """An instruction form: one opcode with its modifiers and types, and the C++ function that runs it."""

    handler: int
    operands: tuple[str, ...]  # a type for each; `=` marks a result and `@` an address


@functools.cache
def library() -> ctypes.CDLL:
    core = ctypes.CDLL(str(library_path()))
    core.list_forms.restype = POINTER(_FormEntry)
    core.run_kernel.argtypes = (POINTER(Launch),)
    core.run_kernel.restype = None
    return core


@functools.cache
def forms() -> dict[str, Form]:
    count = c_size_t()
    entries = library().list_forms(ctypes.byref(count))[: count.value]
    return {entry.name.decode(): Form(entry.run, tuple(entry.operands.decode().split())) for entry in entries}


def make_trampoline(function, kinds: str, on_error: int) -> int:
    """The address of a C function that calls `function`; `trampolines.cpp` explains `kinds`."""
    prototype = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p, c_int64)
    return prototype(("make_trampoline", library()))(function, kinds.encode(), on_error)
