"""Enqueues a step, with its arguments as a kernel or a library call takes them."""

import struct
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from gpurt import dims
from gpurt.backends.cuda.driver import tensor_maps
from gpurt.backends.cuda.driver.launch import launch
from gpurt.backends.cuda.kernel import Kernel
from gpurt.backends.cuda.runtime.context import Context
from gpurt.backends.cuda.runtime.weights import Weight
from gpurt.backends.cuda.steps import (
    Argument,
    Check,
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


class BufferPlaces(Protocol):
    """As `Layout` has them."""

    offsets: dict[Buffer, int]
    address_slots: dict[Buffer, int]

    def slot_offset(self, dim: Dim, buffer: Buffer | None = None) -> int: ...


class Arguments:
    def __init__(self, layout: BufferPlaces, weights: Mapping[WeightBuffer, Weight]) -> None:
        self._layout, self._weights = layout, weights

    def enqueue(
        self,
        step: Step,
        functions: Mapping[Kernel, int],
        context: Context,
        stream: int,
        addresses: Sequence[int],
        atoms: Sequence[int],
    ) -> None:
        if isinstance(step, LibraryCall):
            step.function(
                stream, *(self._resolve(each, context, addresses, atoms) for each in step.arguments)
            )
            return
        launch(
            *(functions[step.kernel], step.grid, step.block),
            [self._pack(argument, context) for argument in step.arguments],
            stream=stream,
            shared_bytes=step.shared_bytes,
            is_dependent=step.is_dependent,
        )

    def _resolve(
        self, argument: Argument, context: Context, addresses: Sequence[int], atoms: Sequence[int]
    ) -> object:
        if isinstance(argument, tuple):
            return tuple(self._resolve(member, context, addresses, atoms) for member in argument)
        if isinstance(argument, Pointer):
            slot = self._layout.address_slots.get(argument.buffer)
            base = self._address(argument, context) if slot is None else addresses[slot]
            return base + dims.evaluate(argument.offset, atoms)
        return dims.substitute(argument, atoms)

    def _pack(self, argument: Argument, context: Context) -> bytes:
        if isinstance(argument, np.generic):
            return argument.tobytes()
        return b"".join(self._cell(member, context) for member in flatten(argument))

    def _cell(self, member: Argument, context: Context) -> bytes:
        """A constant, and the address of a slot whose content is added to it. Or else a tensor map."""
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
        if isinstance(member, Check):
            return _CELL.pack(member.index + 1, context.failure_address)
        if isinstance(member, np.generic):
            return member.tobytes().ljust(_CELL.size, b"\0")
        return _CELL.pack(member or 0, 0)

    def _address(self, pointer: Pointer, context: Context) -> int:
        if isinstance(pointer.buffer, WeightBuffer):
            return self._weights[pointer.buffer].address
        return context.arena + self._layout.offsets[pointer.buffer]
