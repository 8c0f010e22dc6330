"""The state of one sequence, as the scheduler, the cache managers and the runners share it."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class SequenceState:
    """A prompt and the tokens generated so far, with their place in the KV cache."""

    tokens: list[int]
    expected_length: int = 0
    """The length that the KV cache should plan for when it grows."""
    computed: int = 0
    """How many of the tokens are in the KV cache. A step that computes the rest samples the next."""
    scheduled: int = 0
    """How many tokens the current step computes, including the draft."""
    draft: list[int] = field(default_factory=list)
    """Guesses at the next tokens, which the current step verifies."""
    blocks: list[int] = field(default_factory=list)
    """The block table: the KV cache blocks that hold the tokens, in order."""
    block_hashes: list[bytes] = field(default_factory=list)
    """The hashes of the full blocks of `tokens`, as far as they have been needed."""
    is_paused: bool = False
    """Whether nobody is waiting for its next token. It keeps its blocks until others need them."""

    def scheduled_tokens(self) -> list[int]:
        return self.tokens[self.computed : self.computed + self.scheduled] + self.draft

    def reusable_length(self, previous: "SequenceState") -> int:
        """Returns how many leading tokens `previous` has computed too, leaving one to sample from."""
        limit = min(previous.computed, len(self.tokens) - 1)
        return next((i for i in range(limit) if self.tokens[i] != previous.tokens[i]), limit)
