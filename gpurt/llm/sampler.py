"""The host's side of sampling: what each request asks for, as the inputs of `session.sampled_rows_output`."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

import gpurt
from gpurt.llm.errors import ModelError
from gpurt.llm.penalties import TokenAdjustments
from gpurt.llm.settings import ReplySettings

SESSION_CONFIG = {"session.sampled_rows_output": "logits"}
SAMPLER_INPUTS = frozenset({"sampled_rows", "sampling", "token_adjustments", "token_masks"})

_PLAIN_ROW = struct.Struct("5d")  # temperature, top_k, top_p, draw, min_p
_EXTRA_COLUMNS = struct.Struct("7d")  # three penalties, a range of adjustments, a mask, a count of logprobs
_NO_EXTRAS = _EXTRA_COLUMNS.pack(1, 0, 0, 0, 0, -1, -1)
_LOGPROB_COLUMNS = 21  # the chosen token, and the likeliest
_DRAWS_AT_ONCE = 32
_ADJUSTMENT_CAPACITY, _MASK_CAPACITY = 1 << 19, 1 << 8


class TokenLogprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens with theirs, before any sampling setting."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class TokenConstraint(Protocol):
    """Decides which tokens may come next in a reply. `grammar.Grammar` is one."""

    @property
    def error(self) -> str | None: ...
    def advance(self, tokens: Sequence[int]) -> None: ...
    def count_allowed(self, tokens: Sequence[int]) -> int: ...
    def masks(self, drafts: Sequence[int]) -> list[NDArray[np.int32]]: ...


class SamplingState:
    """One request's sampling settings, draws, token counts and grammar.

    The caller appends the reply to the list `tokens`, which holds the prompt, and the state follows it. The
    draw for a reply's n-th token depends only on the seed and n, so steps may be repeated or speculated.
    """

    def __init__(
        self,
        settings: ReplySettings,
        tokens: list[int],
        grammar: TokenConstraint | None = None,
        prompt_length: int | None = None,
    ) -> None:
        """`prompt_length` is needed if `tokens` has some of the reply already."""
        self.settings, self.grammar, self._tokens = settings, grammar, tokens
        self._prompt_length = self._followed = prompt_length or len(tokens)
        self.adjustments = TokenAdjustments.for_request(settings, tokens[: self._prompt_length])
        self.is_plain = grammar is None and self.adjustments is None and settings.logprobs is None
        self._greedy_row = None if settings.temperature else bytes(_PLAIN_ROW.size)
        self._random = np.random.default_rng(settings.seed) if settings.temperature else None
        self._rows: list[bytes] = []  # by position in the reply

    def plain_row(self, ahead: int = 0) -> bytes:
        """Returns the first columns of `sampling` for the next token, or for the one `ahead` after it."""
        if self._greedy_row:
            return self._greedy_row
        position = len(self._tokens) - self._prompt_length + ahead
        while position >= len(self._rows):
            self._draw_more()
        return self._rows[position]

    def catch_up(self) -> None:
        """Shows the counts and the grammar the tokens that have been appended since the last call."""
        new, self._followed = self._tokens[self._followed :], len(self._tokens)
        if self.adjustments:
            self.adjustments.count(new)
        if self.grammar:
            self.grammar.advance(new)

    def allowed_drafts(self, drafts: list[int]) -> list[int]:
        """Returns the speculated tokens up to the first that the grammar forbids."""
        if self.grammar is None:
            return drafts
        self.catch_up()
        return drafts[: self.grammar.count_allowed(drafts)]

    def failure(self) -> Exception:
        """Returns the reason why this request was given the token -1."""
        self.catch_up()
        if self.grammar and not self.grammar.masks(())[0].any():
            reason = self.grammar.error or "it allows none of the model's tokens"
            return ValueError(f"the grammar cannot continue: {reason}")
        cure = "if it overflows float16, choose bfloat16"
        if self.adjustments:
            cure += ", and if the penalties or biases overflow float32, make them milder"
        return ModelError(f"the model gave a logit that is not finite; {cure}")

    def _draw_more(self) -> None:
        assert self._random is not None
        settings = self.settings
        first = settings.temperature, min(settings.top_k or 0, 1 << 53), settings.top_p
        draws = self._random.random(_DRAWS_AT_ONCE).tolist()
        self._rows += [_PLAIN_ROW.pack(*first, draw, settings.min_p) for draw in draws]


IDLE = SamplingState(ReplySettings(), [])
"""The state for a row whose token nobody reads."""


class SamplerTables:
    """The inputs `token_adjustments` and `token_masks`, which the samplers of one session share.

    The number of their rows changes from step to step. Roomy device buffers keep that out of their shapes,
    where it would need new plans.
    """

    def __init__(self, vocab_size: int, device: str) -> None:
        self._device = device
        self.buffers: dict[str, gpurt.OrtValue] = {}
        """Replaced by another dict when a buffer grows."""
        self._allocate("token_adjustments", (_ADJUSTMENT_CAPACITY, 3), np.float32)
        self._allocate("token_masks", (_MASK_CAPACITY, -(-vocab_size // 32)), np.int32)

    def upload(self, adjustments: Sequence[NDArray[np.float32]], masks: Sequence[NDArray[np.int32]]) -> None:
        """Writes the parts of each table one after another, from its first row on."""
        for name, parts in zip(self.buffers, (adjustments, masks), strict=True):
            if parts:
                rows = np.concatenate(parts)
                if len(rows) > self.buffers[name].shape()[0]:
                    self._allocate(name, (4 * len(rows), rows.shape[1]), rows.dtype)
                self.buffers[name].update_inplace(rows, prefix=True)

    def _allocate(self, name: str, shape: tuple[int, int], dtype: DTypeLike) -> None:
        buffer = gpurt.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self._device)
        self.buffers = self.buffers | {name: buffer}


class Sampler:
    """Binds the sampling inputs and outputs of one `IOBinding`, and reads a run's tokens.

    A step is plain, or has extras for some of its rows: penalties, biases, a grammar or logprobs. Each kind
    has its own plans. A step of the same size and kind as the last one binds nothing anew.
    """

    def __init__(self, binding: gpurt.IOBinding, tables: SamplerTables) -> None:
        self._binding, self._tables = binding, tables
        self._bind_tables()
        self._bind(0, is_plain=True)

    def prepare(
        self,
        states: Sequence[SamplingState],
        rows: Sequence[int],
        drafts: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Sets up the next run to sample at `rows`, which are ascending positions among its tokens.

        Each state owns one row, and then one more for each of its `drafts`.
        """
        is_plain = all([state.is_plain for state in states])  # noqa: C419 (quicker than a generator)
        if len(rows) != len(self._rows) or is_plain != self._is_plain:
            self._bind(len(rows), is_plain)
        if not rows:
            return
        if not is_plain:
            settings = self._prepare_extras(states, drafts or [()] * len(states))
        elif drafts:
            pairs = zip(states, drafts, strict=True)
            settings = [state.plain_row(ahead) for state, own in pairs for ahead in range(1 + len(own))]
        else:
            settings = [state.plain_row() for state in states]
        self._settings_bytes[:] = b"".join(settings)
        self._rows[:] = rows

    def tokens(self) -> list[int]:
        """Returns the last run's token for each row. It is -1 where `SamplingState.failure` says why."""
        tokens: list[int] = self._tokens.tolist()
        return tokens

    def logprobs(self, row: int, count: int) -> TokenLogprobs:
        """Returns the last run's logprobs for a row whose settings asked for `count` alternatives."""
        tokens, values = (each[row, : 1 + count].tolist() for each in (self._logprob_tokens, self._logprobs))
        top = [(token, value) for token, value in zip(tokens[1:], values[1:], strict=True) if token >= 0]
        return TokenLogprobs(int(self._tokens[row]), values[0], top)

    def _prepare_extras(
        self, states: Sequence[SamplingState], drafts: Sequence[Sequence[int]]
    ) -> list[bytes]:
        """Uploads the rows' adjustments and masks, and returns the pieces of their settings."""
        pieces: list[bytes] = []
        tables: list[NDArray[np.float32]] = []
        masks: list[NDArray[np.int32]] = []
        end = 0
        for state, own in zip(states, drafts, strict=True):
            if state.is_plain:
                pieces += [state.plain_row(ahead) + _NO_EXTRAS for ahead in range(1 + len(own))]
                continue
            state.catch_up()
            settings, first_mask = state.settings, len(masks)
            penalties = settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty
            logprobs = -1 if settings.logprobs is None else settings.logprobs
            if state.grammar:
                masks += state.grammar.masks(own)
            for ahead in range(1 + len(own)):
                start, mask = end, first_mask + ahead if state.grammar else -1
                if state.adjustments:
                    tables.append(state.adjustments.table(own[:ahead]))
                    end += len(tables[-1])
                pieces += state.plain_row(ahead), _EXTRA_COLUMNS.pack(*penalties, start, end, mask, logprobs)
        self._tables.upload(tables, masks)
        if self._bound_tables is not self._tables.buffers:
            self._bind_tables()
        return pieces

    def _bind(self, count: int, is_plain: bool) -> None:
        """Binds new host arrays for `count` rows."""
        self._is_plain = is_plain
        row_bytes = _PLAIN_ROW.size + (0 if is_plain else _EXTRA_COLUMNS.size)
        self._settings_bytes = memoryview(bytearray(count * row_bytes))
        self._rows, self._tokens = np.zeros(count, np.int64), np.zeros(count, np.int64)
        shape = (0, 0) if is_plain else (count, _LOGPROB_COLUMNS)
        self._logprobs, self._logprob_tokens = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
        binding, wrap = self._binding, gpurt.OrtValue.ortvalue_from_numpy
        binding.bind_cpu_input("sampled_rows", self._rows)
        binding.bind_cpu_input("sampling", np.ndarray((count, row_bytes // 8), float, self._settings_bytes))
        binding.bind_ortvalue_output("next_tokens", wrap(self._tokens))
        binding.bind_ortvalue_output("logprobs", wrap(self._logprobs))
        binding.bind_ortvalue_output("logprob_tokens", wrap(self._logprob_tokens))

    def _bind_tables(self) -> None:
        self._bound_tables = self._tables.buffers
        for name, buffer in self._bound_tables.items():
            self._binding.bind_ortvalue_input(name, buffer)
