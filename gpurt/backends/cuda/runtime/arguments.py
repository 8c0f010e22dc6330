"""Enqueues a step, after turning its symbolic arguments into addresses and bytes."""

import struct
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.driver import tensor_maps
from gpurt.backends.cuda.driver.launch import launch
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.runtime.context import ExecutionContext
from gpurt.backends.cuda.runtime.weights import DeviceWeight
from gpurt.backends.cuda.steps import (
    Argument,
    DeviceCheck,
    LibraryCall,
    Pointer,
    Step,
    TensorMap,
    WeightBuffer,
    flatten,
)
from gpurt.dims import Dim, Sym
from gpurt.plan.views import Buffer

_CELL = struct.Struct("<qq")  # every argument but a plain scalar is made of these


class BufferOffsets(Protocol):
    """Where buffers and changing sizes are stored. `BufferLayout` and the tuner's sandbox provide it."""

    offsets: dict[Buffer, int]
    address_slots: dict[Buffer, int]

    def slot_offset(self, dim: Dim, buffer: Buffer | None = None) -> int: ...


class StepLauncher:
    """Resolves the arguments of one plan's steps, and launches them."""

    def __init__(
        self, layout: BufferOffsets, weights: Mapping[WeightBuffer, DeviceWeight], first_check_id: int = 1
    ) -> None:
        self._layout, self._weights, self._first_check_id = layout, weights, first_check_id

    def enqueue(
        self,
        step: Step,
        functions: Mapping[CudaKernel, int],
        context: ExecutionContext,
        stream: int,
        addresses: Sequence[int],
        symbol_values: Sequence[int],
    ) -> None:
        if isinstance(step, LibraryCall):
            step.function(
                stream, *(self._resolve(each, context, addresses, symbol_values) for each in step.arguments)
            )
            return
        packed = [self._pack_argument(argument, context) for argument in step.arguments]
        for index in [None] if step.repeats is None else range(dims.evaluate(step.repeats, symbol_values)):
            launch(
                *(functions[step.kernel], step.grid, step.block),
                packed if index is None else [*packed, np.int32(index).tobytes()],
                stream=stream,
                shared_bytes=step.shared_bytes,
                is_dependent=step.is_dependent,
            )

    def _resolve(
        self,
        argument: Argument,
        context: ExecutionContext,
        addresses: Sequence[int],
        symbol_values: Sequence[int],
    ) -> object:
        """Returns a library call's argument as plain integers, for this run."""
        if isinstance(argument, tuple):
            return tuple(self._resolve(member, context, addresses, symbol_values) for member in argument)
        if isinstance(argument, Pointer):
            slot = self._layout.address_slots.get(argument.buffer)
            base = self._address(argument, context) if slot is None else addresses[slot]
            return base + dims.evaluate(argument.offset, symbol_values)
        return dims.substitute(argument, symbol_values)

    def _pack_argument(self, argument: Argument, context: ExecutionContext) -> bytes:
        """Returns the bytes of a kernel parameter."""
        if isinstance(argument, np.generic):
            return argument.tobytes()
        return b"".join(self._pack_member(member, context) for member in flatten(argument))

    def _pack_member(self, member: Argument, context: ExecutionContext) -> bytes:
        """Encodes one member as a tensor map, or as a constant and the address of a slot to add to it."""
        layout = self._layout
        if isinstance(member, TensorMap):
            return tensor_maps.encode(member, self._address(member, context) + int(member.offset))
        if isinstance(member, Pointer):
            is_callers = member.buffer in layout.address_slots
            constant = 0 if is_callers else self._address(member, context)
            if isinstance(member.offset, Sym):
                return _CELL.pack(constant, context.arena + layout.slot_offset(member.offset, member.buffer))
            slot = context.arena + layout.slot_offset(0, member.buffer) if is_callers else 0
            return _CELL.pack(constant + member.offset, slot)
        if isinstance(member, Sym):
            return _CELL.pack(0, context.arena + layout.slot_offset(member))
        if isinstance(member, DeviceCheck):
            return _CELL.pack(self._first_check_id + member.index, context.failure_address)
        if isinstance(member, np.generic):
            return member.tobytes().ljust(_CELL.size, b"\0")
        return _CELL.pack(member or 0, 0)

    def _address(self, pointer: Pointer, context: ExecutionContext) -> int:
        if isinstance(pointer.buffer, WeightBuffer):
            return self._weights[pointer.buffer].address
        return context.arena + self._layout.offsets[pointer.buffer]
