"""Allocates the blocks of a paged KV cache, and shares those that hold a common prefix."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from gpurt.llm.engine.sequence import SequenceState


class BlockManager:
    """A free list of KV cache blocks with reference counts, and a prefix cache.

    A full block is known by the SHA-256 of its tokens and of the block before it, so equal hashes mean equal
    prefixes. A freed block stays in the prefix cache until its memory is needed, least recently used first.
    Only full blocks are shared, and only a sequence's own last block is written, so none is ever copied.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.total_blocks = 0
        self.clear()

    def clear(self) -> None:
        """Frees every block, and forgets what they hold."""
        self._references = [0] * self.total_blocks
        self._empty = list(range(self.total_blocks))  # a heap, so that a lone sequence's blocks are adjacent
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but still cached, the oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    def resize(self, total_blocks: int) -> None:
        """Adds the blocks by which the KV cache has grown."""
        self._empty += range(self.total_blocks, total_blocks)
        self._references += [0] * (total_blocks - self.total_blocks)
        self.total_blocks = total_blocks

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    def is_free(self, block: int) -> bool:
        return not self._references[block]

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def admit(self, sequence: SequenceState) -> bool:
        """Gives a waiting sequence its cached prefix, if there is room for all of its other tokens."""
        cached = self._cached_prefix(sequence)
        shared = sum(self._references[block] > 0 for block in cached)
        if self.blocks_for(len(sequence.tokens)) - shared > self.free_blocks:
            return False
        for block in cached:
            self._evictable.pop(block, None)
            self._references[block] += 1
        sequence.blocks, sequence.computed = cached, len(cached) * self.block_size
        return True

    def extend(self, sequence: SequenceState, length: int) -> bool:
        """Adds blocks until the sequence has room for `length` tokens. Returns False if too few are free."""
        missing = self.blocks_for(length) - len(sequence.blocks)
        if missing > self.free_blocks:
            return False
        for _ in range(missing):
            block = heapq.heappop(self._empty) if self._empty else self._evictable.popitem(last=False)[0]
            self._uncache(block)
            self._references[block] = 1
            sequence.blocks.append(block)
        return True

    def commit(self, sequence: SequenceState, count: int) -> None:
        """Records `count` more computed tokens, and caches the blocks that they filled."""
        start = sequence.computed // self.block_size
        sequence.computed += count
        if (end := sequence.computed // self.block_size) > start:
            hashes = self._hashes(sequence, end)
            for block, digest in zip(sequence.blocks[start:end], hashes[start:], strict=True):
                if self._block_by_hash.setdefault(digest, block) == block:
                    self._hash_by_block[block] = digest

    def append(self, sequence: SequenceState, tokens: list[int]) -> None:
        """Adds the tokens that a step gave: the accepted part of its draft, and one that is not computed."""
        sequence.tokens += tokens
        self.commit(sequence, len(sequence.tokens) - 1 - sequence.computed)
        if sequence.draft:  # its rejected part may have started a block
            self.truncate(sequence, sequence.computed)
            sequence.draft = []

    def truncate(self, sequence: SequenceState, length: int) -> None:
        """Frees the blocks beyond `length` tokens, last first, so that a prefix is evicted from its end."""
        while len(sequence.blocks) > self.blocks_for(length):
            block = sequence.blocks.pop()
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                heapq.heappush(self._empty, block)
        sequence.computed = length

    def inherit(self, sequence: SequenceState, previous: SequenceState) -> None:
        """Moves to a conversation's new turn what it shares with the last, a partly filled block included."""
        length = sequence.reusable_length(previous)
        if length % self.block_size:
            last = previous.blocks[length // self.block_size]
            if self._references[last] > 1:
                length -= length % self.block_size
            else:
                self._uncache(last)
        self.truncate(previous, length)
        sequence.blocks, sequence.computed = previous.blocks, length
        previous.blocks, previous.computed = [], 0

    def will_be_cached(self, sequence: SequenceState, batch: Sequence[SequenceState]) -> bool:
        """Returns whether the step of `batch` computes the first block that a waiting sequence lacks."""
        index = len(self._cached_prefix(sequence))
        end = (index + 1) * self.block_size
        return end < len(sequence.tokens) and any(
            other.computed < end <= other.computed + other.scheduled
            and other.tokens[:end] == sequence.tokens[:end]
            for other in batch
        )

    def _cached_prefix(self, sequence: SequenceState) -> list[int]:
        """Returns the cached blocks that the sequence starts with, leaving one token to sample from."""
        blocks = []
        for digest in self._hashes(sequence, (len(sequence.tokens) - 1) // self.block_size):
            if digest not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[digest])
        return blocks

    def _hashes(self, sequence: SequenceState, count: int) -> list[bytes]:
        """Returns the hashes of the sequence's first `count` blocks."""
        hashes, size = sequence.block_hashes, self.block_size
        for start in range(len(hashes) * size, count * size, size):
            tokens = array("i", sequence.tokens[start : start + size]).tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else b"") + tokens).digest())
        return hashes[:count]

    def _uncache(self, block: int) -> None:
        if digest := self._hash_by_block.pop(block, None):
            del self._block_by_hash[digest]
