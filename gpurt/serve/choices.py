"""One choice of a response: an engine request, and what it has produced that the client has yet to get."""

from abc import ABC, abstractmethod
from typing import Any

from gpurt.llm import Request, TokenLogprobs, Update

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "max_tokens": "length", "context_full": "length"}
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(ABC):
    """Gathers a request's updates until they are sent, so a slow client gets fewer and larger chunks."""

    def __init__(self, index: int, request: Request) -> None:
        self.index = index
        self.request = request
        self.token_count = 0
        self.first_token_time = 0.0
        self.finish_reason: str | None = None
        self.has_news = False
        self._text = ""
        self._logprobs: list[TokenLogprobs] = []

    def add(self, update: Update) -> None:
        self._text += update.text
        self._logprobs += update.logprobs or ()
        self.token_count += len(update.tokens)
        self.finish_reason = _FINISH_REASONS[update.finish_reason] if update.finish_reason else None
        self.has_news = True

    def take(self, *, as_chunk: bool) -> dict[str, Any] | None:
        """Returns the API's choice object for all that has not been sent, or None if that is nothing."""
        text, logprobs = self._text, self._logprobs
        self._text, self._logprobs, self.has_news = "", [], False
        return self._format(text, logprobs, as_chunk)

    @abstractmethod
    def _format(self, text: str, logprobs: list[TokenLogprobs], as_chunk: bool) -> dict[str, Any] | None: ...


def finite_logprob(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, float(logprob))


def token_text(token: bytes) -> str:
    """Returns a token's text, with `\\xNN` for the bytes of a character that it splits."""
    return token.decode(errors="backslashreplace")
