"""Logits processors: the penalties and masks that a search applies to scores [rows, vocabulary]."""

import functools
from dataclasses import dataclass

import numpy as np

from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import BOOL, INT64
from gpurt.ops.search.models import Tensors, beam_rows
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along
from gpurt.prims.scatter import scatter_rows

_BANNED = float(np.finfo(np.float32).min)
_MAX_INITIAL_TIMESTAMP = 50  # one second


@dataclass(frozen=True)
class TimestampRules:
    """Whisper's grammar of timestamps: they come in pairs between pieces of text, and never decrease."""

    first_timestamp: int
    end_of_text: int
    banned: tuple[int, ...]
    task_tokens: tuple[int, ...]  # banned once a token follows the first timestamp

    def apply(self, scores: Tensor, sequences: Tensor) -> Tensor:
        token, first = p.iota(scores.shape[1], 1, 2), self.first_timestamp
        sequences, length = p.cast(sequences, INT64), sequences.shape[1]
        position, is_timestamp = p.iota(length, 1, 2), sequences >= first
        latest_position = p.reduce("max", p.where(is_timestamp, position, -1), [1])
        has_begun = p.reduce("min", p.where(is_timestamp, position, length), [1]) < length - 1
        ends_in_timestamp = p.equal(latest_position, length - 1)
        before_last = p.gather(sequences, p.maximum(p.iota(1) + (length - 2), 0), 1)
        needs_pair = ends_in_timestamp & has_begun & (before_last < first)
        latest = gather_along(sequences, p.maximum(latest_position, 0))

        is_banned = _is_among(token, self.banned) | (has_begun & _is_among(token, self.task_tokens))
        is_banned |= needs_pair & (token < self.end_of_text)
        is_too_early = (latest_position >= 0) & (token < p.where(needs_pair, latest, latest + 1))
        is_too_late = ~has_begun & (token > first + _MAX_INITIAL_TIMESTAMP)
        is_banned |= (token >= first) & ((ends_in_timestamp & ~needs_pair) | is_too_early | is_too_late)
        scores = p.where(is_banned, _BANNED, scores)

        # If the timestamps together are likelier than any one other token, a timestamp comes next.
        p.expect(
            0 < first < scores.shape[1], f"beginning_timestamp_token_id {first} is not in the vocabulary"
        )
        timestamps = p.reduce("log_sum_exp", p.narrow(scores, 1, first, scores.shape[1] - first), [1])
        text = p.reduce("max", p.narrow(scores, 1, 0, first), [1])
        return p.where((timestamps > text) & (token < first), _BANNED, scores)


@dataclass(frozen=True)
class LogitsProcessors:
    """Applies each processor whose input is among a step's tensors, in onnxruntime's order."""

    eos_token: int
    no_repeat_ngram_size: int
    presence_penalty: float = 0.0
    timestamps: TimestampRules | None = None

    def apply(self, scores: Tensor, step: Tensors) -> Tensor:
        sequences, (batch, beams, length) = beam_rows(step["sequences"]), step["sequences"].shape
        vocabulary = scores.shape[1]
        token = p.iota(vocabulary, 1, 2)

        def for_each_beam(name: str, columns: Dim) -> Tensor:
            p.expect_shape(name, step[name], (batch, columns))
            return beam_rows(p.broadcast(p.unsqueeze(step[name], 1), (batch, beams, columns)))

        if (penalty := step.get("repetition_penalty")) is not None:
            penalised = p.where(scores < 0, scores * penalty, scores / penalty)
            scores = p.where(_token_set(sequences, vocabulary), penalised, scores)
        if self.no_repeat_ngram_size > 0:
            scores = ban_repeated_ngrams(scores, sequences, self.no_repeat_ngram_size, _BANNED)
        if (mask := step.get("vocab_mask")) is not None:
            p.expect_shape("vocab_mask", mask, (vocabulary,))
            scores = p.where(p.equal(mask, 0), _BANNED, scores)
        if "prefix_vocab_mask" in step:
            scores = p.where(p.equal(for_each_beam("prefix_vocab_mask", vocabulary), 0), _BANNED, scores)
        if (min_length := step.get("min_length")) is not None:
            scores = p.where((min_length > length) & p.equal(token, self.eos_token), _BANNED, scores)
        if (temperature := step.get("temperature")) is not None:
            scores = scores / temperature
        if "presence_mask" in step:
            scores -= p.cast(for_each_beam("presence_mask", vocabulary), scores.dtype) * self.presence_penalty
        if self.timestamps is not None and "logits_processor" in step:
            scores = self.timestamps.apply(scores, sequences)
        if "forced tokens" in step:
            forced = p.cast(for_each_beam("forced tokens", 1), INT64)
            scores = p.where(
                forced < 0, scores, p.where(p.equal(token, forced), p.scalar(0, scores.dtype), _BANNED)
            )
        return scores


def ban_repeated_ngrams(scores: Tensor, sequences: Tensor, size: int, banned_score: float) -> Tensor:
    """Gives `banned_score` to each token that would complete an n-gram that its sequence already has."""
    count = sequences.shape[1] - size + 1
    if count <= 0:
        return scores
    endings = p.narrow(sequences, 1, size - 1, count)
    for offset in range(size - 1):
        matches = p.equal(p.narrow(sequences, 1, offset, count), p.narrow(sequences, 1, count + offset, 1))
        endings = p.where(matches, endings, -1)
    return p.where(_token_set(endings, scores.shape[1]), banned_score, scores)


def _token_set(tokens: Tensor, vocabulary: Dim) -> Tensor:
    """Returns which of the vocabulary's tokens each row of `tokens` has, as bool [rows, vocabulary]."""
    tokens, rows = p.cast(tokens, INT64), tokens.shape[0]
    places = p.where((tokens >= 0) & (tokens < vocabulary), p.iota(rows, 0, 2) * vocabulary + tokens, -1)
    empty = p.full((rows, vocabulary), False, BOOL)
    return scatter_rows(empty, places, p.full(places.shape, True, BOOL), leading=2)


def _is_among(token: Tensor, choices: tuple[int, ...]) -> Tensor:
    return functools.reduce(Tensor.__or__, (p.equal(token, choice) for choice in choices))
