"""Replies, and how each token changes one."""

from dataclasses import dataclass, field
from typing import Literal

from gpurt.llm.sampler import TokenLogprobs
from gpurt.llm.settings import ReplySettings
from gpurt.llm.text import Detokenizer, StopFilter
from gpurt.llm.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "max_tokens", "context_full"]
_CONTEXT_TOKENS = 32  # of a prompt, which are ample to decode the tokens after it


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
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    """One for each of `tokens`, if they were asked for."""

    @property
    def tokens_per_second(self) -> float | None:
        """The speed after the first token; None if there was no second."""
        return (len(self.tokens) - 1) / self.decode_seconds if len(self.tokens) > 1 else None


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
        self.reply = Reply(prompt, logprobs=None if settings.logprobs is None else [])
        self.settings = settings
        self.max_length = min(context_length, len(prompt) + (settings.max_tokens or context_length))
        self.eos_ids = frozenset() if settings.ignore_eos else tokenizer.eos_ids
        self._continues, self._tokenizer, self._context_length = continues, tokenizer, context_length
        self._most_tokens = self.max_length - len(prompt)
        self._special_tokens = tokenizer.special_tokens
        context = prompt[-_CONTEXT_TOKENS:] if continues else ()
        self._detokenizer = Detokenizer(tokenizer.decode, context, tokenizer.known_texts)
        self._stops = StopFilter(settings.stop_strings)

    def restarted(self, settings: ReplySettings) -> "ReplyBuilder":
        """Returns a builder for another reply to the same prompt."""
        prompt = list(self.reply.prompt_tokens)
        return ReplyBuilder(prompt, self._continues, settings, self._tokenizer, self._context_length)

    def advance(self, token: int) -> str:
        """Adds a token, and returns the text that is now certain."""
        reply, stops = self.reply, self._stops
        reply.tokens.append(token)
        reason: FinishReason | None = None
        if token in self.eos_ids:
            text, reason = "", "eos"
        elif token in self._special_tokens:
            spelling = self._special_tokens[token]
            text = stops.push(spelling, shown=spelling in self.settings.keep_special_tokens)
            if stops.stopped:
                text += self._detokenizer.remainder()
        else:
            text = stops.push(self._detokenizer.push(token))
        if not reason and len(reply.tokens) == self._most_tokens:
            reason = "max_tokens" if self._most_tokens == self.settings.max_tokens else "context_full"
        if reason:
            text += stops.push(self._detokenizer.remainder()) + stops.flush()
        reply.text += text
        reply.finish_reason = "stop" if stops.stopped else reason
        return text
