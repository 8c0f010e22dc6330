"""The sparse table of token counts and biases from which the device computes a request's penalties."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gpurt.llm.settings import ReplySettings

_TOKEN, _COUNT, _BIAS = range(3)
_IN_PROMPT, _UNSEEN = 0, -1  # the counts of tokens that the reply does not have


class TokenAdjustments:
    """A request's rows of the input `token_adjustments`: a token, its count in the reply, and its bias."""

    def __init__(self, prompt: Iterable[int], biases: Mapping[int, float], counts_reply: bool) -> None:
        counts = dict.fromkeys(biases, _UNSEEN) | dict.fromkeys(prompt, _IN_PROMPT)
        self._counts_reply = counts_reply
        self._row_of = {token: row for row, token in enumerate(counts)}
        self._table = np.zeros((2 * len(counts) + 64, 3), np.float32)
        self._table[: len(counts), :_BIAS] = np.transpose([list(counts), list(counts.values())])
        self._table[: len(biases), _BIAS] = list(biases.values())

    @classmethod
    def for_request(cls, settings: ReplySettings, prompt: Sequence[int]) -> Self | None:
        """Returns the adjustments at the start of a reply, or None if its settings need none."""
        counts_prompt = settings.repetition_penalty != 1
        counts_reply = bool(counts_prompt or settings.presence_penalty or settings.frequency_penalty)
        if not (counts_reply or settings.logit_bias):
            return None
        return cls(prompt if counts_prompt else (), settings.logit_bias or {}, counts_reply)

    def count(self, tokens: Sequence[int]) -> None:
        """Counts new tokens of the reply."""
        for token in tokens if self._counts_reply else ():
            row = self._row_of.setdefault(token, len(self._row_of))
            if row == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
            _increment(self._table, row, token)

    def table(self, drafts: Sequence[int] = ()) -> NDArray[np.float32]:
        """Returns the rows as they would be after `drafts`, which are not counted."""
        table = self._table[: len(self._row_of)]
        if not (drafts and self._counts_reply):
            return table
        added = [token for token in dict.fromkeys(drafts) if token not in self._row_of]
        table = np.concatenate([table, np.zeros((len(added), 3), np.float32)])
        for token in drafts:
            row = self._row_of[token] if token in self._row_of else len(self._row_of) + added.index(token)
            _increment(table, row, token)
        return table


def _increment(table: NDArray[np.float32], row: int, token: int) -> None:
    table[row, _TOKEN], table[row, _COUNT] = token, max(table.item(row, _COUNT), _IN_PROMPT) + 1
