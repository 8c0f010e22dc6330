"""Engram, a memory of n-gram embeddings: the hashes that address it, and the gate on what it returns."""

import math
from dataclasses import dataclass

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, INT32, INT64
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.varlen import VarlenBatch
from gpurt.prims import Tensor


@operator("EngramGate", domain=MICROSOFT)
def engram_gate(
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_norm_scale: Tensor,
    query_norm_scale: Tensor,
    conv_norm_scale: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Tensor, ...]:
    """Gates the value by each branch's match of key and query. Returns that, and optionally its RMS norm."""
    operands = key, query, value, key_norm_scale, query_norm_scale, conv_norm_scale
    dtype = p.common_type(each for each in operands if each is not None)
    p.expect_type("key", key, FLOAT32, dtypes.HALVES)
    p.expect_rank("key", key, 4)
    batch, length, branches, hidden = key.shape
    p.expect_shape("query", query, key.shape)
    p.expect_shape("value", value, (batch, length, hidden))

    def rms_norm(x: Tensor, name: str, scale: Tensor) -> Tensor:
        p.expect_shape(name, scale, (branches, hidden))
        return p.normalize(x, None, None, epsilon=epsilon, center=False, dtype=FLOAT32) * p.widen(scale)

    terms = rms_norm(key, "key_norm_scale", key_norm_scale) * rms_norm(
        query, "query_norm_scale", query_norm_scale
    )
    dot = p.reduce("sum", terms, [-1]) / math.sqrt(int(hidden))
    gate = p.sigmoid(p.elementwise("sign", dot) * p.sqrt(p.maximum(abs(dot), 1e-6)))
    gated = gate * p.unsqueeze(p.widen(value), 2)
    if conv_norm_scale is None:
        return (p.cast(gated, dtype),)
    return p.cast(gated, dtype), p.cast(rms_norm(gated, "conv_norm_scale", conv_norm_scale), dtype)


@dataclass(frozen=True)
class _NgramHasher:
    """The inputs and attributes that the two hash mapping operators share."""

    multipliers: Tensor
    vocab_sizes: Tensor
    head_offsets: Tensor | None
    eos_token_id: Tensor | None
    max_ngram_size: int
    n_head_per_ngram: int
    pad_id: int
    reset_on_eos: int

    def check(self, input_ids: Tensor) -> None:
        size, heads = self.max_ngram_size, self.n_head_per_ngram
        p.expect(size >= 2, f"max_ngram_size must be at least 2, not {size}")
        p.expect(heads >= 1, f"n_head_per_ngram must be at least 1, not {heads}")
        p.expect_type("input_ids", input_ids, INT32, INT64)
        operands = input_ids, self.multipliers, self.vocab_sizes, self.head_offsets, self.eos_token_id
        p.common_type(each for each in operands if each is not None)
        p.expect_rank("multipliers", self.multipliers, 1)
        p.expect(self.multipliers.size >= size, f"{size}-grams need {size} multipliers")
        for name, per_head in (("vocab_sizes", self.vocab_sizes), ("head_offsets", self.head_offsets)):
            if per_head is not None:
                p.expect_shape(name, per_head, ((size - 1) * heads,))
        if self.eos_token_id is not None:
            p.expect_shape("eos_token_id", self.eos_token_id, (), (1,))

    @property
    def padding(self) -> Tensor:
        """The id that stands for a token before the start of a sequence, or before a reset."""
        if self.eos_token_id is None:
            return p.scalar(self.pad_id, self.multipliers.dtype)
        return p.reshape(self.eos_token_id, ())

    def history(self, past_ids: Tensor | None, batch: Dim) -> Tensor:
        """Returns the checked `past_ids`, or padding in their shape."""
        shape = batch, self.max_ngram_size - 1
        if past_ids is None:
            return p.broadcast(self.padding, shape)
        p.expect_shape("past_ids", past_ids, shape)
        return past_ids

    def hash_ids(self, windows: Tensor, segments: Tensor | None) -> Tensor:
        """Hashes windows of ids [..., max_ngram_size], oldest first, into [..., heads of all orders]."""
        dtype, size = windows.dtype, self.max_ngram_size
        unsigned = np.dtype(f"u{dtype.itemsize}")  # in which overflow is defined

        def at_age(x: Tensor, age: int) -> Tensor:
            return p.narrow(x, -1, size - 1 - age, 1)

        def term(ids: Tensor, age: int) -> Tensor:
            return p.cast(ids, unsigned) * p.cast(p.select(self.multipliers, 0, age), unsigned)

        mixes, is_reset = [term(at_age(windows, 0), 0)], p.literal(False)
        for age in range(1, size):
            ids = at_age(windows, age)
            if self.reset_on_eos and self.eos_token_id is not None:
                is_reset = is_reset | p.equal(ids, self.padding)
            if segments is not None:
                is_reset = is_reset | ~p.equal(at_age(segments, age), at_age(segments, 0))
            mixes.append(p.elementwise("xor", mixes[-1], term(p.where(is_reset, self.padding, ids), age)))

        sizes = p.require(self.vocab_sizes, self.vocab_sizes > 0, "vocab_sizes must be positive")
        moduli = p.reshape(p.maximum(sizes, 1), (size - 1, self.n_head_per_ngram))
        by_order = p.unsqueeze(p.cast(p.concat(mixes[1:], -1), dtype), -1)
        hashes = p.reshape(p.elementwise("modulo", by_order, moduli), (*windows.shape[:-1], moduli.size))
        if self.head_offsets is None:
            return hashes
        return p.cast(p.cast(hashes, unsigned) + p.cast(self.head_offsets, unsigned), dtype)


@operator("NGramHashMapping", domain=MICROSOFT)
def ngram_hash_mapping(
    input_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    past_ids: Tensor | None = None,
    head_offsets: Tensor | None = None,
    eos_token_id: Tensor | None = None,
    segment_ids: Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> tuple[Tensor, Tensor]:
    """Hashes the n-grams that end at each token. Returns the hashes, and the next call's `past_ids`."""
    hasher = _NgramHasher(
        *(multipliers, vocab_sizes, head_offsets, eos_token_id),
        *(max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos),
    )
    hasher.check(input_ids)
    p.expect_rank("input_ids", input_ids, 2)
    (batch, length), held = input_ids.shape, max_ngram_size - 1
    ids = p.concat([hasher.history(past_ids, batch), input_ids], 1)
    positions, segments = p.iota(length, 0, 2) + p.iota(max_ngram_size), None
    if segment_ids is not None:  # the history counts as part of the first segment
        _check_segment_ids("segment_ids", segment_ids, input_ids)
        segments = p.gather(segment_ids, p.maximum(positions - held, 0), 1)
    return hasher.hash_ids(p.gather(ids, positions, 1), segments), p.narrow(ids, 1, length, held)


@operator("VarlenNGramHashMapping", domain=MICROSOFT)
def varlen_ngram_hash_mapping(
    input_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    cumulative_sequence_length: Tensor,
    past_ids: Tensor | None = None,
    head_offsets: Tensor | None = None,
    eos_token_id: Tensor | None = None,
    segment_ids: Tensor | None = None,
    past_segment_ids: Tensor | None = None,
    capture_count: Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
    state_update_capacity: int = 0,
) -> tuple[Tensor, ...]:
    """NGramHashMapping for a packed batch. Also returns the trailing segment ids, and captured histories."""
    hasher = _NgramHasher(
        *(multipliers, vocab_sizes, head_offsets, eos_token_id),
        *(max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos),
    )
    hasher.check(input_ids)
    p.expect_rank("input_ids", input_ids, 1)
    batch = VarlenBatch(cumulative_sequence_length, input_ids.size)
    history = hasher.history(past_ids, batch.size)

    segments, present_segments = None, p.full(history.shape, 0, INT32)
    if segment_ids is not None:
        _check_segment_ids("segment_ids", segment_ids, input_ids)
        if past_segment_ids is None:  # the history counts as part of the first segment
            first = p.gather(segment_ids, p.unsqueeze(batch.starts, 1))
            past_segment_ids = p.broadcast(first, history.shape)
        _check_segment_ids("past_segment_ids", past_segment_ids, history)
        segments = batch.token_windows(segment_ids, past_segment_ids)
        present_segments = batch.final_history(segment_ids, past_segment_ids)
    else:
        p.expect(past_segment_ids is None, "past_segment_ids needs segment_ids")

    positions = batch.captured_positions(capture_count, state_update_capacity)
    captured = batch.histories_after(input_ids, history, positions + 1)
    return (
        hasher.hash_ids(batch.token_windows(input_ids, history), segments),
        batch.final_history(input_ids, history),
        present_segments,
        p.where(p.unsqueeze(positions, 2) < 0, pad_id, captured),
    )


def _check_segment_ids(name: str, segment_ids: Tensor, token_ids: Tensor) -> None:
    p.expect_type(name, segment_ids, INT32)
    p.expect_shape(name, segment_ids, token_ids.shape)
