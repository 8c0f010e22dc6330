"""The decoding loop, and the replies that it produces."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

from gpurt.llm.decoder import BatchKvCache, SamplingParams
from gpurt.llm.settings import ReplySettings
from gpurt.llm.text import Detokenizer, StopFilter
from gpurt.llm.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "max_tokens", "context_full"]


@dataclass
class Reply:
    """What a model has written so far. `finish_reason` is None until it is done."""

    prompt_tokens: list[int] = field(repr=False)
    text: str = ""
    tokens: list[int] = field(default_factory=list, repr=False)
    """Every token chosen, including one that ended the reply."""
    finish_reason: FinishReason | None = None
    reused_tokens: int = 0
    """How many of the prompt's tokens were in the cache already."""
    prompt_seconds: float = 0.0
    """The time until the first token."""
    decode_seconds: float = 0.0
    """The time for the other tokens, less any that the reader of a stream took."""

    @property
    def tokens_per_second(self) -> float | None:
        """The speed after the first token; None if there was no second."""
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else None


class ReplyBuilder:
    """Grows one `Reply` token by token, and decides when it is finished."""

    def __init__(
        self,
        prompt: list[int],
        continues: bool,
        settings: ReplySettings,
        tokenizer: Tokenizer,
        context_length: int,
    ) -> None:
        """`continues` says that the reply carries on the prompt's text, and is not a message of its own."""
        self.reply = Reply(prompt)
        self._room = context_length - len(prompt)
        self._max_tokens = settings.max_tokens
        self.most_tokens = len(prompt) + min(self._room, settings.max_tokens or self._room)
        self._eos_ids = tokenizer.eos_ids
        self._special_tokens = tokenizer.special_tokens
        self._settings = settings
        self._random = np.random.default_rng(settings.seed)
        self._detokenizer = Detokenizer(tokenizer.decode, prompt if continues else ())
        self._stops = StopFilter(settings.stop_strings)

    @property
    def next_input(self) -> int | None:
        reply = self.reply
        return None if reply.finish_reason else (reply.tokens or reply.prompt_tokens)[-1]

    def next_sampling(self) -> SamplingParams:
        settings = self._settings
        return SamplingParams(
            settings.temperature, settings.top_k or 0, settings.top_p, self._random.random()
        )

    def advance(self, token: int) -> str:
        """Adds a token, and returns the text that is now certain."""
        reply = self.reply
        reply.tokens.append(token)
        reason = self._limit_reached(token)
        if reason == "eos":
            text = ""
        elif token in self._special_tokens:
            text = self._stops.push(self._special_tokens[token], shown=False)
            if self._stops.stopped:
                text += self._detokenizer.remainder()
        else:
            text = self._stops.push(self._detokenizer.push(token))
        if reason:
            text += self._stops.push(self._detokenizer.remainder()) + self._stops.flush()
        reply.text += text
        reply.finish_reason = "stop" if self._stops.stopped else reason
        return text

    def _limit_reached(self, token: int) -> FinishReason | None:
        if token in self._eos_ids:
            return "eos"
        if len(self.reply.tokens) == self._max_tokens:
            return "max_tokens"
        return "context_full" if len(self.reply.tokens) == self._room else None


def decode(cache: BatchKvCache, builders: Sequence[ReplyBuilder]) -> Generator[str]:
    """Runs one reply for each sequence of the cache to its end, and yields their text as it comes."""
    started = time.perf_counter()
    for row, builder in enumerate(builders):
        # The prompt's last token is left to the first step, which chooses the next.
        builder.reply.reused_tokens = cache.fill(row, builder.reply.prompt_tokens[:-1])
    while running := [row for row, builder in enumerate(builders) if not builder.reply.finish_reason]:
        samplings = [builder.next_sampling() for builder in builders]
        tokens = cache.step([builder.next_input for builder in builders], samplings)
        pieces = [builders[row].advance(tokens[row]) for row in running]
        elapsed = time.perf_counter() - started
        for reply in (builders[row].reply for row in running):
            if len(reply.tokens) == 1:
                reply.prompt_seconds = elapsed
            else:
                reply.decode_seconds += elapsed
        yield from filter(None, pieces)
        started = time.perf_counter()


class Stream(Iterator[str]):
    """A reply's text, piece by piece. The model runs only while the stream is being read."""

    def __init__(self, cache: BatchKvCache, builder: ReplyBuilder) -> None:
        self.reply = builder.reply
        self._pieces = decode(cache, [builder])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def finish(self) -> Reply:
        """Reads the rest, and returns the whole reply."""
        for _ in self._pieces:
            pass
        return self.reply

    def close(self) -> None:
        """Ends the stream where it is. `reply` keeps what was read."""
        self._pieces.close()
