"""Buffer bindings: where a run's inputs and outputs are, and which of them alias."""

import functools
from typing import NamedTuple, TypeAlias

ALIGNMENT = 16  # of the widest load in any kernel


class Span(NamedTuple):
    place: str  # "cpu", or a device such as "cuda:0"
    address: int
    nbytes: int

    def overlaps(self, other: "Span") -> bool:
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return self.place == other.place and max(self.address, other.address) < end


# A span; only a location, for a buffer that can overlap no other; or None, for an output not requested.
BufferRef: TypeAlias = Span | str | None


class Wiring(NamedTuple):
    """The locations, alignment and aliasing of a run's buffers. A plan is specialised to these."""

    inputs: tuple[str, ...]  # locations
    outputs: tuple[str | None, ...]
    device_types: frozenset[str]  # of all those locations
    unaligned_inputs: frozenset[int]
    unaligned_outputs: frozenset[int]
    bound: tuple[int, ...]  # the outputs that go to the caller's own buffers
    overlapping: frozenset[int]  # those that overlap any other buffer
    shared: tuple[tuple[int, int], ...]  # (output, input) pairs that are one buffer, and overlap no other

    def with_new_outputs(self, locations: tuple[str, ...]) -> "Wiring":
        """Returns bindings with the same inputs, and newly allocated outputs at `locations`."""
        none: frozenset[int] = frozenset()
        return self._replace(outputs=locations, unaligned_outputs=none, bound=(), overlapping=none, shared=())


@functools.lru_cache(maxsize=64)
def analyse_buffers(inputs: tuple[Span | str, ...], outputs: tuple[BufferRef, ...]) -> Wiring:
    """Works out the alignment and the aliasing of a run's buffers from their addresses."""
    buffers = (*inputs, *outputs)
    spans = sorted(
        (span, index) for index, span in enumerate(buffers) if isinstance(span, Span) and span.nbytes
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
    input_locations = tuple(each.place if isinstance(each, Span) else each for each in inputs)
    output_locations = tuple(each.place if isinstance(each, Span) else each for each in outputs)
    return Wiring(
        inputs=input_locations,
        outputs=output_locations,
        device_types=frozenset(x.partition(":")[0] for x in (*input_locations, *output_locations) if x),
        unaligned_inputs=_unaligned_indices(inputs),
        unaligned_outputs=_unaligned_indices(outputs),
        bound=tuple(index for index, each in enumerate(outputs) if isinstance(each, Span)),
        overlapping=frozenset(overlaps),
        shared=tuple(
            (output, others[0])
            for output, others in overlaps.items()
            if len(others) == 1 and others[0] < len(inputs) and inputs[others[0]] == outputs[output]
        ),
    )


def _unaligned_indices(buffers: tuple[BufferRef, ...]) -> frozenset[int]:
    return frozenset(
        index
        for index, each in enumerate(buffers)
        if isinstance(each, Span) and each.place != "cpu" and each.address % ALIGNMENT
    )
