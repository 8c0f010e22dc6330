"""Attention over keys and values that are given whole, with no cache to update.

    query    [B, S, N, H]
    key      [B, T, G, H]; G divides N, and neighbouring query heads share a key head
    value    [B, T, G, V]
    bias     [B or 1, N or 1, S or 1, T] in any float type, added after the soft cap; -inf hides a key
    lengths  int32 [B], each from 0 to T: the real keys. The rest may hold anything, NaN included
    fill     like the bias, and applied after it. It replaces the score wherever it is not NaN

Query row s is at position `offset` + s or, with `lengths`, ends where the real keys do. A row at position p
sees the keys from p - `behind` to p + `ahead`. A row that sees no key outputs `unseen`.

Strict attention stands for a graph of MatMul, Add, Where and Softmax, and matches that graph for any
numbers. Nothing is hidden from it: a bias of -inf is added like any other, the keys past `ahead` get
`future_bias` and `future_fill`, and a weight of 0 passes on a NaN in its value. If `unseen` is 0, the weights
of a row whose softmax is NaN become zeros. It has no `lengths` and no `behind`.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.dtypes import INT64, NDArray
from gpurt.prims import buffers
from gpurt.prims.checks import common_type, expect, expect_shape, expect_type
from gpurt.prims.gemm import matmul
from gpurt.prims.generic import iota, reduce
from gpurt.prims.normalization_reference import row_sums
from gpurt.prims.parallel import Box, even_slices, for_each, split_evenly, threads_for
from gpurt.prims.parallel_gemm import gemm_microseconds
from gpurt.prims.pointwise import cast, equal, exp, full, maximum, tanh, where, widen
from gpurt.prims.tape import record
from gpurt.prims.tensor import Node, Primitive, Tensor
from gpurt.prims.views import permute, reshape, swap_axes

_ROWS_AT_ONCE = 256  # of the query, which keeps the scores linear in the length
_SMALL_ENTRY = 1 << 16  # scores, keys and values; with fewer, the time goes on making calls
_LARGEST_SCORE = 1e37  # of those that cannot overflow on their way
_VANISHES = 750  # the exponential of minus this is 0, even in float64


@dataclass(frozen=True)
class DenseAttentionSettings:
    """How dense attention scales, caps and masks its scores. The module's docstring defines the fields."""

    scale: float
    softcap: float = 0.0  # 0 for none
    behind: int | None = None  # the left window; None for no limit
    ahead: int | None = None  # the right window; 0 is causal
    unseen: float = 0.0  # the output of a fully masked row: 0, or NaN as from a plain softmax
    is_strict: bool = False
    future_bias: float = 0.0
    future_fill: float = math.nan

    @property
    def zeroes_nan_rows(self) -> bool:
        return self.is_strict and self.unseen == 0

    @property
    def skipping_limit(self) -> float:
        """The score bound below which strict attention weighs future keys 0, so that they can be skipped."""
        mask = self.future_bias if math.isnan(self.future_fill) else self.future_fill
        return min((-mask - _VANISHES) / 2, _LARGEST_SCORE)


@dataclass(frozen=True)
class DenseAttention:
    """One attention call. `output` traces it fused; the other methods trace its steps, as [B, N, S, T]."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    scoring: DenseAttentionSettings
    offset: Dim = 0
    fill: Tensor | None = None

    def __post_init__(self) -> None:
        expect_type("the query", self.query, dtypes.FLOATS)
        common_type([self.query, self.key, self.value])
        batch, width, heads, size = self.query.shape
        _, total, groups, _ = self.key.shape
        counts = dims.show([heads, groups])
        expect(groups > 0 and heads % groups == 0, f"the query and key heads {counts} do not form groups")
        expect_shape("the key, as [batch, rows, heads, size],", self.key, (batch, total, groups, size))
        expect_shape("the value, as the key,", self.value, (batch, total, groups, self.value.shape[3]))
        for mask in (each for each in (self.bias, self.fill) if each is not None):
            whole = (batch, heads, width, total)
            fits = mask.rank == 4 and mask.shape[3] == total
            expect(
                fits and all(dim in (each, 1) for dim, each in zip(mask.shape, whole, strict=True)),
                f"a mask or bias {dims.show(mask.shape)} does not fit the scores {dims.show(whole)}",
            )

    def output(self) -> Tensor:
        """Traces the fused primitive, and returns its output [B, S, N, V]."""
        dtype, shape = self.query.dtype, (*self.query.shape[:3], self.value.shape[3])
        if self.key.shape[1] == 0 or dims.product(shape) == 0:
            return full(shape, 0, dtype)
        inputs = self.query, self.key, self.value, self.bias, self.lengths, self.fill
        return record(DENSE_ATTENTION, inputs, [(dtype, shape)], scoring=self.scoring, offset=self.offset)[0]

    def raw_scores(self) -> Tensor:
        query, key = swap_axes(widen(self.query), 1, 2), permute(widen(self.key), (0, 2, 3, 1))
        return _grouped_matmul(query, key) * self.scoring.scale

    def capped_scores(self) -> Tensor:
        cap = self.scoring.softcap
        return tanh(self.raw_scores() / cap) * cap if cap else self.raw_scores()

    def masked_scores(self) -> Tensor:
        scores, scoring = self.capped_scores(), self.scoring
        _, _, width, total = scores.shape
        if self.bias is not None:
            bias = cast(self.bias, scores.dtype)
            scores = scores + bias if scoring.is_strict else where(equal(bias, -np.inf), bias, scores + bias)
        if self.fill is not None:
            scores = where(equal(self.fill, self.fill), cast(self.fill, scores.dtype), scores)
        position, column = iota(width, 2, 4), iota(total, 3, 4)
        if self.lengths is None:
            position = position + self.offset
        else:
            position = position + (_per_batch_entry(self.lengths) - width)
            scores = where(column < _per_batch_entry(self.lengths), scores, -np.inf)
        if scoring.behind is not None:
            scores = where(position - column <= scoring.behind, scores, -np.inf)
        if scoring.ahead is not None:
            fill = scoring.future_fill if scoring.is_strict else -np.inf
            future = scores + scoring.future_bias if math.isnan(fill) else fill
            scores = where(column - position <= scoring.ahead, scores, future)
        return scores

    def weights(self) -> Tensor:
        """Returns the softmax of the masked scores."""
        scores = self.masked_scores()
        weights = exp(scores - maximum(reduce("max", scores, [3]), float(np.finfo(scores.dtype).min)))
        total = reduce("sum", weights, [3])
        # The total is at least 1, from the peak, unless every key is hidden.
        weights = weights / (maximum(total, 1) if self.scoring.unseen == 0 else total)
        return where(equal(total, total), weights, 0) if self.scoring.zeroes_nan_rows else weights

    def weighted_values(self, weights: Tensor) -> Tensor:
        value = swap_axes(cast(self.value, weights.dtype), 1, 2)
        if self.lengths is not None:
            value = where(iota(value.shape[2], 2, 4) < _per_batch_entry(self.lengths), value, 0)
        return cast(swap_axes(_grouped_matmul(weights, value), 1, 2), self.query.dtype)


def dense_attention_masks(node: Node) -> list[Tensor]:
    """Returns whichever of the bias and the fill a dense attention node has."""
    return [mask for mask in (node.inputs[3], node.inputs[5]) if mask is not None]


def _per_batch_entry(lengths: Tensor) -> Tensor:
    return cast(reshape(lengths, (lengths.size, 1, 1, 1)), INT64)


def _grouped_matmul(per_head: Tensor, per_group: Tensor) -> Tensor:
    """Multiplies each query head's matrix by its key/value head's, stacking a group's heads as rows."""
    batch, heads, width, k = per_head.shape
    _, groups, _, columns = per_group.shape
    stacked = reshape(per_head, (batch, groups, heads // groups * width, k))
    return reshape(matmul(stacked, per_group), (batch, heads, width, columns))


def _decompose_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    fill: Tensor | None,
    *,
    scoring: DenseAttentionSettings,
    offset: Dim,
) -> Tensor:
    steps = DenseAttention(query, key, value, bias, lengths, scoring, offset, fill)
    return steps.weighted_values(steps.weights())


def _attention_reference(
    query: NDArray,
    key: NDArray,
    value: NDArray,
    bias: NDArray | None,
    lengths: NDArray | None,
    fill: NDArray | None,
    *,
    scoring: DenseAttentionSettings,
    offset: int,
) -> NDArray:
    (batch, width, heads, size), (_, total, groups, value_size) = query.shape, value.shape
    output = buffers.empty((batch, width, heads, value_size), query.dtype)

    def attend(box: Box) -> None:
        entries, own_groups, rows = box
        own_heads = slice(own_groups.start * heads // groups, own_groups.stop * heads // groups)
        for entry in range(entries.start, entries.stop):
            end = total if lengths is None else int(lengths[entry])
            start = (offset if lengths is None else end - width) + rows.start
            masks = [
                None if x is None else _mask_block(x[entry % len(x)], own_heads, rows) for x in (bias, fill)
            ]
            own, seen = (entry, rows, own_heads), (entry, slice(end), own_groups)
            _attend_sequence(query[own], key[seen], value[seen], masks, start, scoring, output[own])

    def attend_together(entries: slice) -> None:
        """Attends for several small entries in one set of numpy calls, as the heads of one entry."""
        count = entries.stop - entries.start
        q, k, v = (x[entries].swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[3]) for x in (query, key, value))
        masks = [None if x is None else _mask_of_entries(x, entries, heads) for x in (bias, fill)]
        mixed = np.empty((width, count * heads, value_size), output.dtype)
        _attend_sequence(q, k, v, masks, offset, scoring, mixed)
        output[entries] = mixed.reshape(width, count, heads, value_size).swapaxes(0, 1)

    threads = threads_for(gemm_microseconds(batch * heads, width, total, size + value_size))
    entry_size = heads * width * total + groups * total * (size + value_size)
    if batch == 1 or entry_size > _SMALL_ENTRY:
        # Twice the threads, since a causal mask or unequal lengths make some boxes much quicker.
        for_each(attend, split_evenly((batch, groups, width), 2 * threads if threads > 1 else 1), threads)
    elif lengths is None and size:
        parts = min(dims.round_up(dims.ceil_div(batch * entry_size, 4 * _SMALL_ENTRY), threads), batch)
        for_each(attend_together, even_slices(batch, parts), threads)
    else:
        attend((slice(0, batch), slice(0, groups), slice(0, width)))
    return output


def _mask_of_entries(mask: NDArray, entries: slice, heads: int) -> NDArray:
    """Returns the masks of several batch entries, as one entry's with their heads in turn."""
    if mask.shape[:2] == (1, 1):
        return mask.reshape(mask.shape[1:])
    shape = (entries.stop - entries.start, heads, *mask.shape[2:])
    return np.broadcast_to(mask[entries] if len(mask) > 1 else mask, shape).reshape(-1, *shape[2:])


def _attend_sequence(
    query: NDArray,
    key: NDArray,
    value: NDArray,
    masks: list[NDArray | None],
    start: int,
    scoring: DenseAttentionSettings,
    output: NDArray,
) -> None:
    """Attends from the rows [S, N, H] of one batch entry, the first at `start`. `masks` are bias and fill."""
    width, end, wide, (bias, fill) = len(query), len(key), dtypes.widened(query.dtype), masks
    everything = end + width + abs(start)
    behind, ahead = (everything if x is None else min(x, everything) for x in (scoring.behind, scoring.ahead))
    keys, values = (x.swapaxes(0, 1).astype(wide, copy=False) for x in (key, value))
    has_keys_to_skip = start + min(width, _ROWS_AT_ONCE) + ahead < end
    skips = not scoring.is_strict or (
        has_keys_to_skip and _can_skip_future_keys(query, keys, values, scoring)
    )
    for first in range(0, width, _ROWS_AT_ONCE):
        rows = slice(first, min(first + _ROWS_AT_ONCE, width))
        earliest, latest = start + rows.start, start + rows.stop - 1
        seen = slice(max(earliest - behind, 0), min(latest + ahead + 1, end) if skips else end)
        if seen.start >= seen.stop:
            output[rows] = scoring.unseen
            continue
        scores = _capped_scores_array(query[rows].swapaxes(0, 1), keys[:, seen], scoring)
        if bias is not None:
            _add_bias(scores, _mask_block(bias, slice(None), rows)[..., seen], scoring)
        if fill is not None:
            part = _mask_block(fill, slice(None), rows)[..., seen].astype(wide, copy=False)
            np.copyto(scores, part, where=~np.isnan(part))
        if seen.start < latest - behind or seen.stop > earliest + ahead + 1:
            age = np.arange(earliest, latest + 1)[:, None] - np.arange(seen.start, seen.stop)
            _mask_window(scores, (age > behind) | (age < -ahead), scoring)
        output[rows] = _softmax_times_values(scores, values[:, seen], scoring).swapaxes(0, 1)


def _can_skip_future_keys(
    query: NDArray, keys: NDArray, values: NDArray, scoring: DenseAttentionSettings
) -> bool:
    """Whether the keys past `ahead` can have no effect, bounding each score by its operands' norms."""
    norms = (np.sqrt(np.vecdot(x, x).max()) for x in (query.astype(keys.dtype, copy=False), keys))
    largest = math.prod(map(float, norms)) * max(abs(scoring.scale), 1)
    return largest < scoring.skipping_limit and bool(np.isfinite(values).all())


def _mask_block(mask: NDArray, heads: slice, rows: slice) -> NDArray:
    """Slices one entry's mask [N or 1, S or 1, T] along the axes that it does not broadcast."""
    return mask[heads if len(mask) > 1 else slice(1), rows if mask.shape[1] > 1 else slice(1)]


def _capped_scores_array(query: NDArray, keys: NDArray, scoring: DenseAttentionSettings) -> NDArray:
    heads, count, size = query.shape
    groups, length, _ = keys.shape
    is_scaled_first = abs(scoring.scale) <= 1  # so that nothing overflows before the scores do
    scaled = np.multiply(query, scoring.scale if is_scaled_first else 1, dtype=keys.dtype, order="C")
    scores = buffers.empty((groups, heads // groups * count, length), keys.dtype)
    np.matmul(scaled.reshape(*scores.shape[:2], size), keys.swapaxes(1, 2), out=scores)
    if not is_scaled_first:
        scores *= scoring.scale
    if scoring.softcap:
        scores = np.tanh(scores / scoring.softcap) * scoring.softcap
    return scores.reshape(heads, count, length)


def _add_bias(scores: NDArray, bias: NDArray, scoring: DenseAttentionSettings) -> None:
    if bias.any():  # most masks hide nothing from most entries
        scores += bias.astype(scores.dtype, copy=False)
        if not scoring.is_strict and (hidden := bias == -np.inf).any():
            np.copyto(scores, -np.inf, where=hidden)


def _mask_window(scores: NDArray, is_outside: NDArray, scoring: DenseAttentionSettings) -> None:
    """Masks, in place, the scores of the keys outside each row's window."""
    fill = scoring.future_fill if scoring.is_strict else -np.inf
    if math.isnan(fill):
        scores += np.where(is_outside, scores.dtype.type(scoring.future_bias), 0)
    else:
        np.copyto(scores, fill, where=is_outside)


def _softmax_times_values(scores: NDArray, values: NDArray, scoring: DenseAttentionSettings) -> NDArray:
    groups, length, size = values.shape
    scores -= scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
    np.exp(scores, out=scores)
    totals = row_sums(scores)
    if scoring.zeroes_nan_rows and (is_nan := np.isnan(totals[..., 0])).any():
        scores[is_nan] = totals[is_nan] = 0
    mixed: NDArray = (scores.reshape(groups, -1, length) @ values).reshape(*scores.shape[:2], size)
    mixed /= np.maximum(totals, 1 if scoring.unseen == 0 else 0)
    return mixed


DENSE_ATTENTION = Primitive("dense_attention", _attention_reference, decomposition=_decompose_attention)
