"""Buffer bindings: where a run's inputs and outputs are, and which of them alias."""

import functools
from typing import NamedTuple, TypeAlias

ALIGNMENT = 16  # of the widest load in any kernel


class MemorySpan(NamedTuple):
    location: str  # "cpu", or a device such as "cuda:0"
    address: int
    nbytes: int

    def overlaps(self, other: "MemorySpan") -> bool:
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return self.location == other.location and max(self.address, other.address) < end


# A span; only a location, for a buffer that can overlap no other; or None, for an output not requested.
BufferRef: TypeAlias = MemorySpan | str | None


class BufferBindings(NamedTuple):
    """The locations, alignment and aliasing of a run's buffers. A plan is specialised to these."""

    inputs: tuple[str, ...]  # locations
    outputs: tuple[str | None, ...]
    device_types: frozenset[str]  # of all those locations
    unaligned_inputs: frozenset[int]
    unaligned_outputs: frozenset[int]
    bound: tuple[int, ...]  # the outputs that go to the caller's own buffers
    overlapping: frozenset[int]  # those that overlap any other buffer
    aliased: tuple[tuple[int, int], ...]  # (output, input) pairs that are one buffer, and overlap no other

    def with_new_outputs(self, locations: tuple[str, ...]) -> "BufferBindings":
        """Returns bindings with the same inputs, and newly allocated outputs at `locations`."""
        none: frozenset[int] = frozenset()
        return self._replace(
            outputs=locations, unaligned_outputs=none, bound=(), overlapping=none, aliased=()
        )


@functools.lru_cache(maxsize=64)
def analyse_buffers(inputs: tuple[MemorySpan | str, ...], outputs: tuple[BufferRef, ...]) -> BufferBindings:
    """Works out the alignment and the aliasing of a run's buffers from their addresses."""
    buffers = (*inputs, *outputs)
    spans = sorted(
        (span, index) for index, span in enumerate(buffers) if isinstance(span, MemorySpan) and span.nbytes
    )
    neighbours: dict[int, list[int]] = {}
    for position, (span, index) in enumerate(spans):
        for other, other_index in map(spans.__getitem__, range(position + 1, len(spans))):
            if not span.overlaps(other):
                break
            neighbours.setdefault(index, []).append(other_index)
            neighbours.setdefault(other_index, []).append(index)
    overlaps = {
        index - len(inputs): others for index, others in sorted(neighbours.items()) if index >= len(inputs)
    }
    input_locations = tuple(each.location if isinstance(each, MemorySpan) else each for each in inputs)
    output_locations = tuple(each.location if isinstance(each, MemorySpan) else each for each in outputs)
    return BufferBindings(
        inputs=input_locations,
        outputs=output_locations,
        device_types=frozenset(x.partition(":")[0] for x in (*input_locations, *output_locations) if x),
        unaligned_inputs=_unaligned_indices(inputs),
        unaligned_outputs=_unaligned_indices(outputs),
        bound=tuple(index for index, each in enumerate(outputs) if isinstance(each, MemorySpan)),
        overlapping=frozenset(overlaps),
        aliased=tuple(
            (output, others[0])
            for output, others in overlaps.items()
            if len(others) == 1 and others[0] < len(inputs) and inputs[others[0]] == outputs[output]
        ),
    )


def _unaligned_indices(buffers: tuple[BufferRef, ...]) -> frozenset[int]:
    return frozenset(
        index
        for index, each in enumerate(buffers)
        if isinstance(each, MemorySpan) and each.location != "cpu" and each.address % ALIGNMENT
    )
