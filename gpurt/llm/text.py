"""Streaming detokenization and stop strings: only text that later tokens cannot change is released."""

import itertools
from collections.abc import Callable, Sequence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_WINDOW = 8  # how many earlier tokens are decoded again. A character spans at most four


class Detokenizer:
    """Decodes tokens incrementally, holding back a character until all its bytes have come.

    Tokens are decoded together with those before them, because a token's text can depend on its place:
    SentencePiece drops the first space of whatever it decodes. `context` is what the text continues.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        context: Sequence[int] = (),
        known_texts: dict[int, str] | None = None,
    ) -> None:
        """`known_texts` memoizes the text that a token adds to whole characters, if that never varies."""
        self._decode = decode
        self._known_texts = known_texts
        size = _WINDOW
        while size < len(context) and not decode(list(context[-size:])):  # special tokens have no text
            size *= 2
        self._released = list(context[-size:])
        self._pending: list[int] = []
        self._is_mid_text = False  # whether whole characters come before the pending tokens
        self._shown = 0  # how many characters of the pending tokens have been returned

    def push(self, token: int) -> str:
        """Adds a token, and returns the text that is now complete."""
        if self._is_mid_text and not self._pending and self._known_texts and token in self._known_texts:
            self._released = [token]
            return self._known_texts[token]
        self._pending.append(token)
        text = self.remainder()
        certain = text.removesuffix(_REPLACEMENT)
        if not text or certain != text:
            self._shown += len(certain)
            self._trim_pending(held=len(text) - len(certain))
            return certain
        is_plain = self._is_mid_text and len(self._pending) == 1 and _REPLACEMENT not in text
        if is_plain and self._known_texts is not None:
            self._known_texts[token] = text
        self._released, self._pending, self._shown = self._pending, [], 0
        self._is_mid_text = True
        return text

    def remainder(self) -> str:
        """Returns the text held back, with U+FFFD for an unfinished character."""
        start = len(self._decode(self._released)) + self._shown
        return self._decode(self._released + self._pending)[start:]

    def _trim_pending(self, held: int) -> None:
        """Bounds the tokens that each push decodes, when a reply goes on without ending a character."""
        if not self._decode(self._pending[-1:] * 2):  # twice, since a lone space may be dropped
            self._pending.pop()
        elif len(self._pending) > 2 * _WINDOW:
            self._released, self._pending = [], self._pending[-_WINDOW:]
            self._shown = len(self._decode(self._pending)) - held


class StopFilter:
    """Passes text on up to the first stop string, holding back any ending that may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self._is_shown: list[bool] = []  # for each character held
        self.stopped = False

    def push(self, text: str, *, shown: bool = True) -> str:
        """Adds text and returns what is safe to show. Text not `shown` can only match a stop string."""
        if self.stopped or not self._stops:
            return text if shown and not self.stopped else ""
        self._is_shown += [shown] * len(text)
        self._held = text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return self._release(min(found))
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        return self._release(cut)

    def flush(self) -> str:
        """Returns what is still held back when the text ends."""
        return "" if self.stopped else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(itertools.compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text
