"""A request to the engine, and the updates that it produces."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from gpurt.llm.engine.prompt_lookup import DRAFT_LENGTH, PromptLookup
from gpurt.llm.engine.sequence import SequenceState
from gpurt.llm.reply import FinishReason, ReplyBuilder
from gpurt.llm.sampler import Sampler, SamplingState, TokenLogprobs

if TYPE_CHECKING:
    from gpurt.llm.grammar import Grammar


class Update(NamedTuple):
    """What a step added to a reply. The last update has a `finish_reason` or an `error`."""

    request: "Request"
    text: str
    """The text that is now certain. It may be empty."""
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    error: Exception | None


class Request(SequenceState):
    """One prompt with its settings, from `Model.prepare`. Callers use `reply`, `settings` and `fork`."""

    def __init__(self, builder: ReplyBuilder, grammar: "Grammar | None", speculates: bool) -> None:
        self.reply, self.settings = builder.reply, builder.settings
        self.prompt_length = self.published = len(self.reply.prompt_tokens)
        super().__init__(list(self.reply.prompt_tokens), self.prompt_length)
        self.max_length, self.eos_ids = builder.max_length, builder.eos_ids
        if self.settings.max_tokens:
            self.expected_length = self.max_length
        self.logprobs: list[TokenLogprobs] | None = None if self.settings.logprobs is None else []
        self.on_update: Callable[[Update], object] = lambda update: None
        self.is_submitted = self.has_started = self.is_done = False
        self.keeps_cache = False  # for its conversation's next turn
        self.previous: Request | None = None  # the last turn, whose cache it takes over
        self.clock = 0.0  # since when it has been waiting for its next token
        self._builder, self._grammar = builder, grammar
        self._lookup = PromptLookup() if speculates else None
        self.reset_sampling()

    def reset_sampling(self) -> None:
        """Builds the draws, token counts and grammar position anew from the tokens."""
        grammar = self._grammar and self._grammar.copy()
        self.sampling = SamplingState(self.settings, self.tokens, grammar, self.prompt_length)

    def fork(self, index: int) -> "Request":
        """Returns a new request for the same prompt, whose seed is `index` more than this one's."""
        seed = None if self.settings.seed is None else self.settings.seed + index
        builder = self._builder.restarted(replace(self.settings, seed=seed))
        return Request(builder, self._grammar, speculates=self._lookup is not None)

    def propose_draft(self) -> list[int]:
        """Returns guesses at the tokens after the one that this step computes."""
        length = len(self.tokens)
        is_decoding = self.prompt_length < length == self.computed + 1
        if self._lookup is None or not is_decoding or length + DRAFT_LENGTH >= self.max_length:
            return []
        draft = self._lookup.propose(self.tokens)
        return draft and self.sampling.allowed_drafts(draft)

    def verify_draft(self, sampled: list[int]) -> list[int]:
        """Returns the sampled tokens that are valid: each is, as long as the draft agreed before it."""
        assert self._lookup is not None
        accepted = 0
        for guess, token in zip(self.draft, sampled, strict=False):
            if guess != token or token in self.eos_ids:
                break
            accepted += 1
        self._lookup.record(accepted)
        return sampled[: accepted + 1]

    def record_logprobs(self, sampler: Sampler, rows: range) -> None:
        """Keeps the log-probabilities of the tokens that are about to be appended."""
        assert self.logprobs is not None and self.settings.logprobs is not None
        new = [sampler.logprobs(row, self.settings.logprobs) for row in rows]
        self.logprobs[len(self.tokens) - self.prompt_length :] = new

    def record_time(self, now: float, is_first_token: bool) -> None:
        if is_first_token:
            self.reply.prompt_seconds = now - self.clock
        else:
            self.reply.decode_seconds += now - self.clock
        self.clock = now

    def take_update(self) -> Update:
        """Adds the unpublished tokens to the reply, as far as it goes on, and returns what that changed."""
        reply, start, text = self.reply, len(self.reply.tokens), ""
        for token in self.tokens[self.published :]:
            text += self._builder.advance(token)
            if reply.finish_reason:
                break
        self.published = len(self.tokens)
        logprobs = None
        if self.logprobs is not None and reply.logprobs is not None:
            logprobs = self.logprobs[start : len(reply.tokens)]
            reply.logprobs += logprobs
        return Update(self, text, reply.tokens[start:], logprobs, reply.finish_reason, None)
