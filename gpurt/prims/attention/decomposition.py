"""Attention in simpler primitives: the fallback for the fused kernels, and the source of `output_qk`."""

from typing import Any

import numpy as np

from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, INT64
from gpurt.prims.attention.definition import BAD_COUNTS, BAD_LENGTHS, AttentionInputs, AttentionSettings
from gpurt.prims.attention.kv_quantization import dequantize_kv, quantize_kv
from gpurt.prims.gemm import matmul
from gpurt.prims.generic import concat, gather_at, iota, reduce
from gpurt.prims.normalization import normalize
from gpurt.prims.pointwise import cast, clip, exp, full, maximum, minimum, require, tanh, where, widen
from gpurt.prims.rotary import look_up_angles, rotate
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import narrow, permute, reshape, swap_axes, unsqueeze


class UnfusedAttention:
    """The steps of attention over a KV cache, traced as simple primitives.

    Lengths are int64 [B, 1, 1, 1], to broadcast against the scores. A sliding cache is staged in one with
    room for every new row. Rows count from the past's first, which is at position `origin`.
    """

    def __init__(
        self,
        inputs: AttentionInputs[Tensor],
        settings: AttentionSettings,
        rows: Dim,
        shortest: Dim,
        longest: Dim,
    ) -> None:
        self.x, self.settings = inputs, settings
        self.batch, self.width, self.heads, self.head_size = inputs.query.shape
        self.groups = inputs.past_key.shape[1]
        last = self._per_batch_entry(inputs.last)
        self.end = require(last, (last >= shortest - 1) & (last < longest), BAD_LENGTHS) + 1
        self.count = minimum(self.end, self.width)
        if inputs.counts is not None:
            count = self._per_batch_entry(inputs.counts)
            fits = (count >= 0) & (count <= self.count)
            fits = fits if settings.slides else fits & (self.end - count + self.width <= rows)
            self.count = require(count, fits, BAD_COUNTS)
        self.position = self.start = self.end - self.count
        self.rows, self.columns = rows, longest
        if settings.slides:
            self.rows = self.columns = rows + self.width
            self.origin = self._oldest_position(self.start)
            self.evicted = self._oldest_position(self.end) - self.origin
            self.start, self.end = self.start - self.origin, self.end - self.origin

    def present(self) -> tuple[Tensor, Tensor]:
        """Returns both caches [B, G, rows, H] with the new rows appended, before any eviction."""
        x, settings = self.x, self.settings
        key = None if x.key is None else self._normalize_and_rotate(x.key, x.key_weight, settings.key_epsilon)
        past_value = swap_axes(x.past_value) if settings.transposed_values else x.past_value
        present_key = self._append_to_cache(x.past_key, key, x.key_scales)
        return present_key, self._append_to_cache(past_value, x.value, x.value_scales)

    def evict(self, staged: Tensor) -> Tensor:
        """Drops the oldest rows of a staged sliding cache. Any other cache is returned unchanged."""
        if not self.settings.slides:
            return staged
        source = minimum(iota(self.x.past_key.shape[2], 2, 4) + self.evicted, self.rows - 1)
        return self._take_rows(swap_axes(staged, 1, 2), source)

    def scores(self, present_key: Tensor, columns: Dim) -> tuple[Tensor, Tensor]:
        """Returns the float32 scores [B, N, S, columns], and the mask of those that are visible."""
        x, settings = self.x, self.settings
        query = swap_axes(self._normalize_and_rotate(x.query, x.query_weight, settings.query_epsilon), 1, 2)
        keys = swap_axes(dequantize_kv(narrow(present_key, 2, 0, columns), x.key_scales))
        scores = self._grouped_matmul(query, keys) * settings.scale
        if settings.softcap:
            scores = tanh(scores / settings.softcap) * settings.softcap
        if x.bias is not None and settings.slides:
            source = minimum(iota(columns, 2, 4) + self.origin, x.bias.shape[3] - 1)
            scores = scores + widen(swap_axes(self._take_rows(permute(x.bias, (0, 3, 1, 2)), source)))
        elif x.bias is not None:
            scores = scores + widen(narrow(x.bias, 3, 0, columns))
        row, column = iota(self.width, 2, 4), iota(columns, 3, 4)
        visible = (row < self.count) & (column < self.end)
        if settings.causal:
            visible = visible & (column <= self.start + row)
        if settings.window:
            visible = visible & (column > self.start + row - settings.window)
        return scores, visible

    def weights(self, scores: Tensor, visible: Tensor) -> Tensor:
        """Returns the softmax of the visible scores, with the attention sinks in its denominator."""
        scores = where(visible, scores, -np.inf)
        peak = maximum(reduce("max", scores, [3]), float(np.finfo(np.float32).min))
        sinks = None if self.x.sinks is None else reshape(widen(self.x.sinks), (self.heads, 1, 1))
        peak = peak if sinks is None else maximum(peak, sinks)
        weights = exp(scores - peak)
        total = reduce("sum", weights, [3])
        return weights / maximum(total if sinks is None else total + exp(sinks - peak), 1)

    def weighted_values(self, weights: Tensor, present_value: Tensor) -> Tensor:
        values = dequantize_kv(narrow(present_value, 2, 0, weights.shape[3]), self.x.value_scales)
        return cast(swap_axes(self._grouped_matmul(weights, values), 1, 2), self.x.query.dtype)

    def _per_batch_entry(self, lengths: Tensor) -> Tensor:
        return cast(reshape(lengths, (self.batch, 1, 1, 1)), INT64)

    def _oldest_position(self, tokens: Tensor) -> Tensor:
        capacity = self.x.past_key.shape[2]
        batch = capacity - self.settings.window + 1
        return (maximum(tokens - capacity, 0) + (batch - 1)) / batch * batch

    def _take_rows(self, x: Tensor, source: Tensor) -> Tensor:
        """Gathers rows `source` [B, 1, rows, 1] of `x` [B or 1, rows, heads, H], as [B, heads, rows, H]."""
        source = reshape(source, (self.batch, source.shape[2]))
        return swap_axes(gather_at(x, [iota(x.shape[0], 0, 2), source]), 1, 2)

    def _grouped_matmul(self, per_head: Tensor, per_group: Tensor) -> Tensor:
        """Multiplies each query head's matrix by that of its key/value head."""
        stacked = (self.batch, self.groups, self.heads // self.groups * self.width, per_head.shape[3])
        product = matmul(reshape(per_head, stacked), per_group)
        return reshape(product, (self.batch, self.heads, self.width, per_group.shape[3]))

    def _normalize_and_rotate(self, heads: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        """Applies the optional RMS norm and RoPE to heads [B, S, heads, H], in float32."""
        x, heads = self.x, widen(heads)
        if weight is not None:
            heads = normalize(heads, weight, None, epsilon=epsilon, center=False, dtype=FLOAT32)
        if x.cos is None or x.sin is None:
            return heads
        positions = x.positions
        if positions is None:  # padding rows may run past the tables
            positions = minimum(
                reshape(self.position, (self.batch, 1)) + iota(self.width), x.cos.shape[0] - 1
            )
        cos, sin = look_up_angles(x.cos, x.sin, unsqueeze(positions, -1))
        return rotate(heads, cos, sin, interleaved=self.settings.interleaved)

    def _append_to_cache(self, past: Tensor, new: Tensor | None, scales: Tensor | None) -> Tensor:
        room = (self.batch, self.groups, self.rows - past.shape[2], past.shape[3])
        past = concat([past, full(room, 0, past.dtype)], 2)
        row = iota(self.rows, 2, 4)
        if new is None:
            return where(row < self.end, past, 0)
        placed = self._take_rows(cast(new, self.x.query.dtype), clip(row - self.start, 0, self.width - 1))
        takes_padding = self.x.counts is None and not self.settings.slides
        appended_end = self.start + self.width if takes_padding else self.end
        appended = where(row < appended_end, quantize_kv(placed, scales, past.dtype), 0)
        return where(row < self.start, past, appended)


def decompose_attention(
    *operands: Any, settings: AttentionSettings, rows: Dim, shortest: Dim, longest: Dim
) -> tuple[Tensor, Tensor, Tensor]:
    steps = UnfusedAttention(AttentionInputs(*operands), settings, rows, shortest, longest)
    present_key, present_value = steps.present()
    output = steps.weighted_values(steps.weights(*steps.scores(present_key, steps.columns)), present_value)
    present_key, present_value = steps.evict(present_key), steps.evict(present_value)
    return output, present_key, swap_axes(present_value) if settings.transposed_values else present_value
