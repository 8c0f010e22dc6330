"""Chooses the tokens of each step: continuous batching, with chunked prompts and preemption."""

from collections.abc import Callable
from typing import Generic, TypeVar

from gpurt.llm.engine.block_manager import BlockManager
from gpurt.llm.engine.sequence import SequenceState

State = TypeVar("State", bound=SequenceState)


class Scheduler(Generic[State]):
    """Serves sequences first come, first served.

    A step takes every running sequence's next token, and fills the rest of its token budget with chunks of
    prompts. When blocks run out, the KV cache grows if it can. Otherwise a sequence is preempted: it gives
    up its blocks, and is recomputed when its turn comes again.
    """

    def __init__(
        self,
        blocks: BlockManager,
        max_batch_size: int,
        token_budget: int,
        grow_cache: Callable[[int], bool] = lambda wanted_blocks: False,
    ) -> None:
        """`grow_cache` takes the number of blocks that the sequences need, and says whether it added any."""
        self.blocks = blocks
        self.max_batch_size = max_batch_size
        self.token_budget = max(token_budget, max_batch_size)
        self._grow_cache = grow_cache
        self.sequences: dict[State, None] = {}  # all unfinished ones, in order of arrival
        self.running: list[State] = []  # the oldest first
        self.waiting: list[State] = []
        self._parked: dict[State, None] = {}  # finished, but keeping their blocks for a next turn
        self.preemptions = 0

    def add(self, sequence: State, previous: State | None = None) -> None:
        """Queues a sequence. It replaces `previous`, the last turn of its conversation."""
        self.sequences[sequence] = None
        if previous is not None:
            self.blocks.inherit(sequence, previous)
            self.remove(previous)
        (self.running if sequence.blocks else self.waiting).append(sequence)

    def remove(self, sequence: State, keep_blocks: bool = False) -> None:
        """Ends a sequence, in whatever state. Blocks that it keeps are the first to be taken back."""
        if sequence in self.sequences:
            (self.running if sequence in self.running else self.waiting).remove(sequence)
        if keep_blocks and sequence.blocks:
            self._parked[sequence] = None
        else:
            self.blocks.truncate(sequence, 0)
            self._parked.pop(sequence, None)
        self.sequences.pop(sequence, None)

    def schedule(self) -> list[State]:
        """Returns the sequences of the next step, each with `scheduled` set and with room for as many."""
        batch = []
        active = [each for each in self.running if not each.is_paused][: self.max_batch_size]
        spare_tokens = self.token_budget - len(active)  # beyond the one that each is sure of
        block_size, preemptions = self.blocks.block_size, self.preemptions
        for sequence in active:
            if self.preemptions > preemptions and sequence not in self.running:
                continue
            count = len(sequence.tokens) - sequence.computed
            if count > 1:
                count = min(count, 1 + spare_tokens)
                spare_tokens -= count - 1
            length = sequence.computed + count
            if length <= len(sequence.blocks) * block_size or self._extend(sequence, length):
                sequence.scheduled = count
                batch.append(sequence)
        if self.waiting:
            self._admit(batch, spare_tokens)
        return batch

    def first_waiting(self) -> State | None:
        return next((each for each in self.waiting if not each.is_paused), None)

    def add_draft(self, sequence: State, draft: list[int]) -> None:
        """Adds guesses to a scheduled sequence's step, if free blocks can hold them."""
        if self.blocks.extend(sequence, len(sequence.tokens) + len(draft)):
            sequence.draft = draft
            sequence.scheduled += len(draft)

    def preempt(self, sequence: State) -> None:
        """Frees a running sequence's blocks, and puts it first in the queue."""
        self.blocks.truncate(sequence, 0)
        self.running.remove(sequence)
        self.waiting.insert(0, sequence)
        self.preemptions += 1

    def restart(self) -> None:
        """Empties the KV cache and queues every sequence again, whatever an interrupted step has left."""
        for sequence in (*self.sequences, *self._parked):
            sequence.blocks, sequence.computed, sequence.draft = [], 0, []
        self.running, self.waiting, self._parked = [], list(self.sequences), {}
        self.blocks.clear()

    def _extend(self, sequence: State, length: int) -> bool:
        """Makes room for `length` tokens by preempting the youngest. Returns False if that was itself."""
        while not self.blocks.extend(sequence, length):
            if not self._find_blocks():
                self.preempt(youngest := self.running[-1])
                if youngest is sequence:
                    return False
        return True

    def _admit(self, batch: list[State], spare_tokens: int) -> None:
        """Adds waiting sequences to the batch, in order, until one does not fit."""
        while spare_tokens and len(batch) < self.max_batch_size:
            sequence = self.first_waiting()
            # Requests that arrive together share their prefix too: the later ones wait a step for it.
            if sequence is None or self.blocks.will_be_cached(sequence, batch):
                return
            while not self.blocks.admit(sequence):
                if not self._find_blocks():
                    return
            sequence.scheduled = min(len(sequence.tokens) - sequence.computed, spare_tokens)
            self.blocks.extend(sequence, sequence.computed + sequence.scheduled)
            spare_tokens -= sequence.scheduled
            self.waiting.remove(sequence)
            self.running.append(sequence)
            batch.append(sequence)

    def _find_blocks(self) -> bool:
        """Grows the KV cache, or else takes the blocks of an idle sequence. Returns whether it could."""
        next_ones = (self.running + self.waiting)[: self.max_batch_size]
        if self._grow_cache(sum(self.blocks.blocks_for(each.expected_length) for each in next_ones)):
            return True
        if self._parked:
            self.remove(next(iter(self._parked)))
            return True
        if paused := [each for each in self.running if each.is_paused]:
            self.preempt(paused[-1])
        return bool(paused)
