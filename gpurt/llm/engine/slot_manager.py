"""Allocates whole-context slots of the KV cache, for models that cannot be paged."""

from gpurt.llm.engine.block_manager import BlockManager
from gpurt.llm.engine.sequence import SequenceState


class SlotManager(BlockManager):
    """A block manager whose one block a sequence, its slot, holds the whole context.

    A slot is never full, so none is shared. Only a conversation's next turn reuses what one holds.
    """

    def __init__(self, context_length: int, has_states: bool, short_context: int | None) -> None:
        """`short_context` is the most tokens that use LongRoPE's first rotary tables."""
        super().__init__(context_length)
        self._has_states = has_states
        self._short_context = short_context

    def is_long(self, length: int) -> bool:
        """Returns whether a sequence of this length uses LongRoPE's second rotary tables."""
        return self._short_context is not None and length > self._short_context

    def append(self, sequence: SequenceState, tokens: list[int]) -> None:
        super().append(sequence, tokens)
        if len(sequence.tokens) - 1 == self._short_context:
            sequence.computed = 0  # its keys must be computed again, with the second tables

    def inherit(self, sequence: SequenceState, previous: SequenceState) -> None:
        switches_tables = self.is_long(len(sequence.tokens)) != self.is_long(len(previous.tokens))
        rewinds_states = self._has_states and sequence.reusable_length(previous) < previous.computed
        if not (switches_tables or rewinds_states):
            super().inherit(sequence, previous)
