"""Assigns every buffer of a lowered plan its memory, and lays out the parameter block.

A context's arena starts with the block, which each run fills in pinned memory and its first node uploads:

    addresses of the caller's buffers | sizes that change | counters | small host inputs | temporaries ...
    <------------------------------- the block ------------------------------------------>

In pinned memory the block is followed by room for small host outputs, which the run's last nodes download.
"""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.runtime import arena
from gpurt.backends.cuda.steps import (
    CountersBuffer,
    Launch,
    LibraryCall,
    Pointer,
    SizesBuffer,
    TensorMap,
    WeightBuffer,
    flatten,
    pointers,
)
from gpurt.dims import Dim, Sym
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import Buffer

# Host inputs up to this size go in the block. It is uploaded whole, so larger ones are copied separately.
_INLINE_BYTES = 32 * 1024
# Outputs are downloaded at their bounds. Those of a fixed size waste nothing, so they may fill all the room.
_OUTPUT_ROOM = 1 << 20
# Copying this much on the device takes less time than launching a plan's steps one by one.
_CHEAP_COPY_BYTES = 4 << 20
_SLOT = 8


class ArenaCopy(NamedTuple):
    """An input or output that is copied to or from the arena."""

    position: int  # among the inputs or the outputs
    offset: int  # in the arena


class InlineOutput(NamedTuple):
    """A small output that the graph itself copies to pinned memory."""

    position: int
    offset: int
    pinned_offset: int
    nbytes: int


class BufferLayout:
    """Where each buffer of a plan lives: the caller's memory, the parameter block or the arena."""

    def __init__(self, builder: StepBuilder, location: str, *, addresses_vary: bool = False) -> None:
        """`addresses_vary` says that the caller's buffers are seldom the same twice, as in a loop."""
        bindings = builder.plan.bindings
        used = [[pointer.buffer for pointer in pointers(step)] for step in builder.steps]
        outputs = {index: view.buffer for index, view in enumerate(builder.outputs) if view is not None}
        touched = {buffer for step in used for buffer in step} | set(outputs.values())
        inputs = {index: view.buffer for index, view in enumerate(builder.inputs) if view.buffer in touched}
        in_place = set(inputs.values()) & set(outputs.values())

        # Kernels use the caller's memory itself, unless it is elsewhere, unaligned, unsafe to write yet, or
        # read through a tensor map.
        staged = {each.buffer for step in builder.steps for each in pointers(step) if type(each) is TensorMap}
        if addresses_vary:  # a library call freezes its addresses, so each new one would need a new graph
            calls = (step for step in builder.steps if isinstance(step, LibraryCall))
            frozen = (each.buffer for step in calls for each in pointers(step))
            staged |= {each for each in frozen if dims.upper_bound(each.nbytes) <= _CHEAP_COPY_BYTES}
        unfit = bindings.unaligned_inputs | {i for i in inputs if inputs[i] in staged}
        self.direct_inputs = [i for i in inputs if bindings.inputs[i] == location and i not in unfit]
        staged_outputs = {i for i in outputs if outputs[i] in staged}
        unsafe = bindings.unaligned_outputs | bindings.overlapping | staged_outputs
        self.direct_outputs = [i for i in outputs if bindings.outputs[i] == location and i not in unsafe]
        direct = [*(inputs[i] for i in self.direct_inputs), *(outputs[i] for i in self.direct_outputs)]
        self.address_slots = {buffer: slot for slot, buffer in enumerate(direct)}

        self.offsets: dict[Buffer, int] = {}
        self._expressions: list[tuple[Dim, int | None]] = []  # each with the address slot that it is added to
        self._expression_slots: dict[tuple[dims.Polynomial, int | None], int] = {}
        for step in builder.steps:
            for argument in flatten(step.arguments):
                if isinstance(argument, Sym):
                    self._add_slot(argument, None)
                elif isinstance(argument, Pointer):
                    self._add_pointer(argument)
        slots = len(direct) + len(self._expressions)
        self.slot_bytes = slots * _SLOT

        counters = [buffer for buffer in touched if isinstance(buffer, CountersBuffer)]
        counters_start = dims.round_up(self.slot_bytes, ALIGNMENT)
        self.offsets.update(dict.fromkeys(counters, counters_start))
        end = counters_start + max((dims.upper_bound(buffer.nbytes) for buffer in counters), default=0)
        self._header = struct.Struct(f"<{len(self._expressions)}q{end - self.slot_bytes}x")

        self.inline_inputs: list[ArenaCopy] = []
        for index, buffer in inputs.items():
            bound = dims.upper_bound(buffer.nbytes)
            if bindings.inputs[index] == "cpu" and bound <= _INLINE_BYTES and buffer not in in_place:
                self.offsets[buffer] = dims.round_up(end, ALIGNMENT)
                self.inline_inputs.append(ArenaCopy(index, self.offsets[buffer]))
                end = self.offsets[buffer] + bound
        self.block_bytes = end

        def is_temporary(buffer: Buffer) -> bool:
            is_placed = buffer in self.offsets or buffer in self.address_slots
            return not is_placed and not isinstance(buffer, WeightBuffer)

        copied_in = {index: buffer for index, buffer in inputs.items() if is_temporary(buffer)}
        copied_out = {index: buffer for index, buffer in outputs.items() if is_temporary(buffer)}
        uses = [list(filter(is_temporary, step)) for step in (copied_in.values(), *used, copied_out.values())]
        launches = (step for step in builder.steps if isinstance(step, Launch))
        overwriting = dict(step.in_place for step in launches if step.in_place)
        offsets, self.arena_bytes = arena.assign_offsets(uses, start=end, in_place=overwriting)
        self.offsets.update(offsets)
        self.copied_inputs = [ArenaCopy(index, offsets[buffer]) for index, buffer in copied_in.items()]

        self.inline_outputs: list[InlineOutput] = []
        self.copied_outputs: list[ArenaCopy] = []
        for index, buffer in copied_out.items():
            bound, pinned_offset = dims.upper_bound(buffer.nbytes), dims.round_up(end, ALIGNMENT)
            is_small = bound <= _INLINE_BYTES or not isinstance(buffer.nbytes, Sym)
            fits = pinned_offset + bound <= self.block_bytes + _OUTPUT_ROOM
            if bindings.outputs[index] == "cpu" and is_small and fits:
                self.inline_outputs.append(InlineOutput(index, offsets[buffer], pinned_offset, bound))
                end = pinned_offset + bound
            else:
                self.copied_outputs.append(ArenaCopy(index, offsets[buffer]))
        self.pinned_bytes = end

    def fill_header(self, block: memoryview, addresses: "array[int]", symbol_values: Sequence[int]) -> None:
        """Writes a run's addresses (inputs, then outputs) and sizes into the block, and zeroes counters."""
        values = [
            dims.evaluate(dim, symbol_values) + (0 if base is None else addresses[base])
            for dim, base in self._expressions
        ]
        start = len(addresses) * _SLOT
        block[:start] = addresses.tobytes()
        self._header.pack_into(block, start, *values)

    def slot_offset(self, dim: Dim, buffer: Buffer | None = None) -> int:
        """Returns where the block holds a changing `dim`, plus the address of a caller's `buffer`."""
        base = None if buffer is None else self.address_slots.get(buffer)
        if isinstance(dim, Sym):
            return self._expression_slots[dim.terms, base] * _SLOT
        assert base is not None
        return base * _SLOT

    def _add_pointer(self, pointer: Pointer) -> None:
        """Reserves the slots that a pointer's changing offset or host value needs."""
        buffer = pointer.buffer
        if isinstance(pointer.offset, Sym):
            self._add_slot(pointer.offset, self.address_slots.get(buffer))
        if isinstance(buffer, SizesBuffer) and buffer not in self.offsets:
            if (len(self.address_slots) + len(self._expressions)) * _SLOT % ALIGNMENT:
                self._expressions.append((0, None))
            self.offsets[buffer] = (len(self.address_slots) + len(self._expressions)) * _SLOT
            self._expressions += [(value, None) for value in buffer.values]

    def _add_slot(self, sym: Sym, base: int | None) -> None:
        """Reserves a slot for a symbolic size plus the address in slot `base`, unless it has one."""
        if (sym.terms, base) not in self._expression_slots:
            self._expression_slots[sym.terms, base] = len(self.address_slots) + len(self._expressions)
            self._expressions.append((sym, base))
