"""Loaded modules."""

import ctypes
import functools
import re

from .. import hardware
from ..ptx import parser
from ..ptx.cubin import Cubin
from .errors import DriverError, Status, Violation
from .memory import Allocation, Memory


class Module:
    """A loaded cubin or PTX text with its global variables: a `CUmodule`."""

    def __init__(self, image: bytes, device: int, kind: hardware.Hardware, memory: Memory):
        self.device, self.hardware, self.memory, self.loaded = device, kind, memory, True
        self.kernel_handles: dict[str, int] = {}
        self.variables: dict[str, Allocation] = {}
        is_ptx = re.match(rb"(\s|//[^\n]*)*+\.version", image)
        self.cubin = None if is_ptx else self._read_cubin(image)
        try:
            self.ptx = parser.parse(image.decode() if is_ptx else self.cubin.ptx)
            if self.ptx.capability > kind.capability:
                raise DriverError(Status.INVALID_PTX, f"PTX for sm_{self.ptx.capability}")
            if self.ptx.is_arch_specific and self.ptx.capability != kind.capability:
                status = Status.INVALID_PTX if is_ptx else Status.NO_BINARY_FOR_GPU
                raise DriverError(status, f"code for sm_{self.ptx.capability}a")
            self._create_variables()
        except parser.Unmodelled as reason:
            raise Violation(f"loading a module: {reason}") from None

    def unload(self) -> None:
        self.loaded = False
        for allocation in self.variables.values():
            self.memory.free(allocation)

    def locate(self, statement: parser.Statement) -> str:
        """Returns a statement's source line, its PTX, and the calls that it was inlined at."""
        lines = self.cubin and self.cubin.source_lines(statement.line)
        source, *callers = lines or [f"PTX line {statement.line}"]
        words = re.sub(r"(\{[^,}]+,)(?:[^,}]+,){7,}", r"\1...,", str(statement))  # a wgmma's accumulators
        return " from ".join([f"{source} (`{words}`)", *callers])

    @functools.cached_property
    def register_counts(self) -> dict[str, int]:
        return self.cubin.registers_per_thread() if self.cubin else {}

    def _read_cubin(self, image: bytes) -> Cubin:
        try:
            cubin = Cubin(image + b"\0")  # CuPy drops the last byte, and the driver reads the terminator
        except ValueError as error:
            raise DriverError(Status.INVALID_IMAGE, str(error)) from None
        if not self.hardware.runs_cubin_for(cubin.capability):
            raise DriverError(Status.NO_BINARY_FOR_GPU, f"a cubin for sm_{cubin.capability}")
        if not cubin.ptx:
            raise Violation("loading a module: the cubin carries no PTX; compile it with -lineinfo")
        return cubin

    def _create_variables(self) -> None:
        declared = [variable for variable in self.ptx.variables if variable.space != "shared"]
        self.variables = {
            each.name: self.memory.allocate(max(each.nbytes, 1), self.device) for each in declared
        }
        for variable in declared:
            width = parser.bit_width(variable.type) // 8
            values = (self._initial_value(text, variable.type) for text in variable.values)
            data = b"".join(value.to_bytes(width, "little") for value in values)
            ctypes.memmove(
                self.variables[variable.name].host, data.ljust(variable.nbytes, b"\0"), variable.nbytes
            )

    def _initial_value(self, text: str, type_name: str) -> int:
        name, _, displacement = text.removeprefix("generic(").replace(")", "").partition("+")
        if name in self.variables:
            return self.variables[name].begin + int(displacement or 0)
        return parser.literal_bits(text, type_name)
