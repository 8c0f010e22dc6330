"""Runs models that cannot be paged, with a whole-context slot of the KV cache for each sequence."""

import numpy as np
from numpy.typing import NDArray

import gpurt
from gpurt.llm.engine.decoder import DecoderSession
from gpurt.llm.engine.kv_cache import KvCacheBuffers
from gpurt.llm.engine.request import Request
from gpurt.llm.engine.runner import ModelRunner
from gpurt.llm.engine.slot_manager import SlotManager
from gpurt.llm.sampler import Sampler

_ALIGNMENT = 256  # of a slot's capacity, which keeps BNHS rows aligned
_MAX_BINDINGS = 256


class SlotRunner(ModelRunner):
    """Drives a graph that takes `input_ids [batch, length]` and an attention mask.

    A run's batch is a range of adjacent slots. Decoding sequences share one, in which free slots compute a
    dummy token. A prompt chunk runs alone: GroupQueryAttention takes a second chunk only in a batch of one.
    """

    blocks: SlotManager

    def __init__(self, decoder: DecoderSession, context_length: int, short_context: int | None) -> None:
        # A sliding-window cache must have room for a window. With room for every token, it drops none.
        capacity = max(context_length + -context_length % _ALIGNMENT, decoder.window)
        slots = SlotManager(capacity, decoder.has_states, short_context)
        super().__init__(decoder, slots, KvCacheBuffers(decoder, capacity))
        self.max_speculating = 0 if decoder.has_states or short_context else 1
        self._short_context = short_context or 0
        self._positions = decoder.inputs.get("position_ids")
        self._bindings: dict[tuple[int, int], tuple[gpurt.IOBinding, Sampler]] = {}  # by first slot and count

    def split(self, batch: list[Request]) -> list[list[Request]]:
        if len(batch) == 1:
            return [batch]
        groups: list[list[Request]] = []
        for request in sorted(batch, key=lambda request: request.blocks[0]):
            if groups and self._can_share_run(groups[-1][-1], request):
                groups[-1].append(request)
            else:
                groups.append([request])
        return groups

    def run(self, group: list[Request], options: gpurt.RunOptions | None) -> Sampler:
        first, count = group[0], group[0].scheduled
        slots = [request.blocks[0] - first.blocks[0] for request in group]
        ids, lengths = np.zeros((slots[-1] + 1, count), np.int64), np.ones((slots[-1] + 1, 1), np.int64)
        for slot, request in zip(slots, group, strict=True):
            ids[slot], lengths[slot] = request.scheduled_tokens(), request.computed + count
        binding, sampler = self._binding(first.blocks[0], len(ids), self._starts_states(first))
        binding.bind_cpu_input("input_ids", ids)
        self._bind_mask(binding, lengths, self.blocks.is_long(len(first.tokens)))
        if self._positions is not None:
            positions = lengths + np.arange(-count, 0)
            if len(self._positions.shape) == 3:  # time, height and width, which are alike for text
                positions = np.stack([positions] * 3)
            binding.bind_cpu_input("position_ids", positions)
        rows = slots if count == 1 else list(range(count - 1 - len(first.draft), count))
        sampler.prepare([request.sampling for request in group], rows, [first.draft] if first.draft else None)
        self.decoder.session.run_with_iobinding(binding, options)
        return sampler

    def drop_bindings(self) -> None:
        self._bindings.clear()

    def _can_share_run(self, left: Request, right: Request) -> bool:
        """Returns whether two requests, in order of their slots, can be in one batch."""
        return (
            left.scheduled == right.scheduled == 1
            and not (self._starts_states(left) or self._starts_states(right))
            and self.blocks.is_long(len(left.tokens)) == self.blocks.is_long(len(right.tokens))
            and all(map(self.blocks.is_free, range(left.blocks[0] + 1, right.blocks[0])))
        )

    def _starts_states(self, request: Request) -> bool:
        return self.decoder.has_states and not request.computed

    def _binding(self, first_slot: int, count: int, starts_states: bool) -> tuple[gpurt.IOBinding, Sampler]:
        """Returns a binding of a range of slots, and its sampler. A first chunk reads states of zero."""
        if not starts_states and (known := self._bindings.get((first_slot, count))):
            return known
        binding = self.buffers.bind(first_slot, count)
        bound = binding, Sampler(binding, self.sampler_tables)
        if starts_states:
            for tensor in self.decoder.carried:
                if tensor.is_state:
                    binding.bind_cpu_input(tensor.past, np.zeros(tensor.shape(1, 0), tensor.dtype))
            return bound
        if len(self._bindings) == _MAX_BINDINGS:
            del self._bindings[next(iter(self._bindings))]
        self._bindings[first_slot, count] = bound
        return bound

    def _bind_mask(self, binding: gpurt.IOBinding, lengths: NDArray[np.int64], is_long: bool) -> None:
        """Binds the mask, whose row sums give the graph the lengths, and whose width picks rotary tables."""
        width = max(int(lengths.max()), self._short_context + 1 if is_long else 0)
        binding.bind_cpu_input("attention_mask", (np.arange(width) < lengths).astype(np.int64))
