"""Speculation by prompt lookup: guesses that the text goes on as it did where it last ended alike."""

from itertools import cycle, islice

DRAFT_LENGTH = 7  # always the same, so that one plan verifies them, and with 8 rows GEMV still serves
_MIN_MATCH, _MAX_MATCH = 5, 32


class PromptLookup:
    """Proposes drafts for one sequence, and backs off when they are rejected.

    The more tokens an earlier place shares with the end of the text, the likelier it is being quoted. So a
    draft needs a match of some length, and a longer one after each failure.
    """

    def __init__(self) -> None:
        self._required_match = _MIN_MATCH
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram of the least length last ended
        self._indexed = _MIN_MATCH

    def propose(self, tokens: list[int]) -> list[int]:
        """Returns guesses at what follows `tokens`, or none. `tokens` continues that of the last call."""
        while self._indexed < len(tokens):
            self._ends[tuple(tokens[self._indexed - _MIN_MATCH : self._indexed])] = self._indexed
            self._indexed += 1
        end, match = self._ends.get(tuple(tokens[-_MIN_MATCH:]), 0), self._required_match
        if end < match or tokens[end - match : end] != tokens[-match:]:
            return []
        # A match that runs into the end of the text is a repeating pattern.
        return list(islice(cycle(tokens[end : end + DRAFT_LENGTH]), DRAFT_LENGTH))

    def record(self, accepted: int) -> None:
        """Adapts to how many tokens of the last draft were right. It takes two to pay for the check."""
        change = -1 if accepted >= 2 else 4
        self._required_match = min(max(self._required_match + change, _MIN_MATCH), _MAX_MATCH)
