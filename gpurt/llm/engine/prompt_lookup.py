"""Speculation by prompt lookup: guesses that the text goes on as it did where it last ended alike."""

NGRAM = 3  # the tokens by which an earlier place is found
LONGEST_MATCH = 32  # beyond this, a longer match is no surer
# The shortest match and the longest draft. A GPU verifies a few tokens almost for free, and a CPU does not.
_LIMITS = {"cuda": (3, 7), "cpu": (6, 15)}


class PromptLookup:
    """Proposes drafts for one sequence, and backs off when they are rejected.

    The more tokens an earlier place shares with the end of the text, the likelier it is being quoted. So a
    draft needs a match of some length, grows with that length, and needs a longer one after each failure.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._min_match, self._max_draft = _LIMITS[device]
        self._required_match = self._min_match
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = NGRAM

    def restarted(self) -> "PromptLookup":
        return PromptLookup(self._device)

    def propose(self, tokens: list[int], room: int) -> list[int]:
        """Returns up to `room` guesses at what follows `tokens`, which continue those of the last call."""
        length = len(tokens)
        for end in range(self._indexed, length):
            self._ends[tuple(tokens[end - NGRAM : end])] = end
        self._indexed = max(length, NGRAM)
        end = self._ends.get(tuple(tokens[-NGRAM:]), 0)
        match, longest = 0, min(end, LONGEST_MATCH)
        while match < longest and tokens[end - match - 1] == tokens[length - match - 1]:
            match += 1
        if match < self._required_match:
            return []
        return tokens[end : end + min(match, self._max_draft, room)]

    def record(self, proposed: int, accepted: int) -> None:
        if 2 * accepted >= proposed:
            self._required_match = max(self._required_match - 1, self._min_match)
        else:
            self._required_match = min(self._required_match + 2, LONGEST_MATCH)
