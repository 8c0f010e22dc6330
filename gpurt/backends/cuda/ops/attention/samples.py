"""Valid lengths, positions and scales with which the autotuner can run an attention node."""

import math
from collections.abc import Sequence

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cuda.ops.attention.problem import cached_attention_inputs, paged_attention_inputs
from gpurt.dtypes import NDArray
from gpurt.prims import Node, Tensor
from gpurt.prims.attention import PAGED_ATTENTION, PagedAttentionInputs
from gpurt.prims.attention.block_table import NOWHERE


def sample_inputs(node: Node, symbol_values: Sequence[int]) -> dict[Tensor, NDArray]:
    """Returns autotuning values for the inputs that cannot be random. Every sequence is at full length."""
    values: dict[Tensor | None, int | float | NDArray]
    if node.primitive is prims.ATTENTION:
        x = cached_attention_inputs(node)
        width, rows, shortest, longest = dims.evaluate_shape(
            (x.query.shape[1], *(node.attributes[name] for name in ("rows", "shortest", "longest"))),
            symbol_values,
        )
        # A sliding cache is timed as it is most of the time: evicting.
        tokens = max(min(longest, rows + width if node.attributes["settings"].slides else rows), shortest)
        values = {x.last: tokens - 1, x.counts: min(width, tokens), x.key_scales: 0.03, x.value_scales: 0.03}
        if x.positions is not None and x.cos is not None:
            values[x.positions] = np.arange(width) % dims.evaluate(x.cos.shape[0], symbol_values)
    elif node.primitive is PAGED_ATTENTION:
        values = _paged_samples(node, symbol_values)
    else:
        values = {node.inputs[4]: dims.evaluate(node.operands[1].shape[1], symbol_values)}
    return {
        tensor: np.full(dims.evaluate_shape(tensor.shape, symbol_values), value, tensor.dtype)
        for tensor, value in values.items()
        if tensor is not None
    }


def sampled_bytes(node: Node, symbol_values: Sequence[int]) -> dict[Tensor, int]:
    """Returns how much of a paged KV cache the samples use. The whole may fill most of the GPU."""
    if node.primitive is not PAGED_ATTENTION:
        return {}
    x = paged_attention_inputs(node)
    batch, blocks, *block = dims.evaluate_shape((x.past_lengths.size, *x.past_key.shape), symbol_values)
    used = min(batch * dims.ceil_div(_paged_length(x, symbol_values), block[0]), blocks)
    return dict.fromkeys(node.outputs[1:], used * math.prod(block) * x.past_key.dtype.itemsize)


def _paged_samples(node: Node, symbol_values: Sequence[int]) -> dict[Tensor | None, int | float | NDArray]:
    """Returns a step whose sequences share the new tokens evenly, and hold the cache's first blocks."""
    x = paged_attention_inputs(node)
    sizes = x.query.shape[0], *x.block_table.shape, *x.past_key.shape[:2]
    tokens, batch, width, blocks, block_size = dims.evaluate_shape(sizes, symbol_values)
    starts, length = np.arange(batch + 1) * tokens // batch, _paged_length(x, symbol_values)
    used = dims.ceil_div(length, block_size)
    return {
        x.cumulative_lengths: starts,
        x.past_lengths: length - np.diff(starts),
        x.block_table: (np.arange(batch)[:, None] * used + np.arange(width)) % blocks,
        x.blocks_before: np.arange(batch + 1) * used,
        x.mapped_from: 0 if length <= _most_tokens(x, symbol_values) else NOWHERE,
        x.key_scales: 0.03,
        x.value_scales: 0.03,
    }


def _paged_length(x: PagedAttentionInputs[Tensor], symbol_values: Sequence[int]) -> int:
    """Returns the length of every sample sequence: the longest that gives each its own blocks."""
    sizes = x.query.shape[0], x.past_lengths.size, *x.past_key.shape[:2]
    tokens, batch, blocks, block_size = dims.evaluate_shape(sizes, symbol_values)
    length = min(_most_tokens(x, symbol_values), blocks // batch * block_size)
    return max(length, dims.ceil_div(tokens, batch))


def _most_tokens(x: PagedAttentionInputs[Tensor], symbol_values: Sequence[int]) -> int:
    """Returns the longest sequence that the block table and the rotary tables allow."""
    capacity = x.block_table.shape[1] * x.past_key.shape[1]
    return min(dims.evaluate_shape((capacity, capacity if x.cos is None else x.cos.shape[0]), symbol_values))
