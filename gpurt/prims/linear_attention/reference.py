"""The numpy reference for linear attention. A prompt goes in chunks, so that most of the work is matmuls."""

from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpurt.dtypes import NDArray
from gpurt.prims.linear_attention.definition import LinearAttentionInputs

_CHUNK = 64  # tokens; a chunk's own work grows with the square of this


class _TokenSpan(NamedTuple):
    """The operands and output of consecutive tokens, as float32 [B, H, queries or 1, tokens, channels]."""

    query: NDArray
    key: NDArray
    value: NDArray
    decay: NDArray | None
    rate: NDArray | None
    output: NDArray

    def between(self, start: int, stop: int) -> "_TokenSpan":
        return _TokenSpan._make(None if each is None else each[..., start:stop, :] for each in self)


def linear_attention_reference(
    *operands: NDArray, scale: float, transposed: bool, snapshots: int, in_place: Collection[int]
) -> tuple[NDArray, NDArray, NDArray]:
    x = LinearAttentionInputs(*operands)
    batch, length, heads, value_size = x.value.shape
    output = np.empty((batch, length, max(x.query.shape[2], heads), value_size), np.float32)
    rate = None if x.rate is None else x.rate[..., None]
    tokens = _TokenSpan._make(
        None if each is None else _by_head(each, heads)
        for each in (x.query, x.key, x.value, x.decay, rate, output)
    )
    state = np.array(x.state, np.float32, order="C", copy=None if 1 in in_place else True)
    matrices = (state.mT if transposed else state)[:, :, None]
    history = np.empty((batch, snapshots, *state.shape[1:]), x.state.dtype)

    if x.starts is None:
        _advance(matrices, tokens.between(0, length - snapshots))
    else:
        for index, (start, stop) in enumerate(pairwise(x.starts)):
            _advance(matrices[index : index + 1], tokens.between(start, stop))
    for index, position in enumerate(range(length - snapshots, length)):
        _advance_one_token(matrices, tokens.between(position, position + 1))
        history[:, index] = state

    output *= scale
    if 1 in in_place and state is not x.state:
        x.state[...] = state
    last = x.state if 1 in in_place else state.astype(x.state.dtype, copy=False)
    return output.astype(x.value.dtype, copy=False), last, history


def _by_head(x: NDArray, heads: int) -> NDArray:
    """Rearranges [B, T, own heads, channels] to float32 [B, heads, vectors for each head, T, channels]."""
    batch, length, own_heads, channels = x.shape
    x = x.astype(np.float32, copy=False)
    if own_heads < heads:
        x = x.repeat(heads // own_heads, 2)
    return x.reshape(batch, length, heads, x.shape[2] // heads, channels).transpose(0, 2, 3, 1, 4)


def _advance(state: NDArray, tokens: _TokenSpan) -> None:
    """Updates the state in place over all the tokens, in chunks where possible, and writes their outputs."""
    decays_by_row = tokens.decay is not None and tokens.decay.shape[-1] > 1
    for start in range(0, tokens.key.shape[-2], _CHUNK):
        chunk = tokens.between(start, start + _CHUNK)
        length = chunk.key.shape[-2]
        if length == 1 or decays_by_row or not _try_advance_chunk(state, chunk):
            for position in range(length):
                _advance_one_token(state, chunk.between(position, position + 1))


def _advance_one_token(state: NDArray, token: _TokenSpan) -> None:
    if token.decay is not None:
        state *= np.exp(token.decay).mT
    update = token.value if token.rate is None else token.rate * (token.value - token.key @ state)
    # In the order of the state's memory, which is several times quicker than across it.
    state += token.key.mT * update if state.flags.c_contiguous else (update.mT * token.key).mT
    token.output[...] = token.query @ state


def _try_advance_chunk(state: NDArray, chunk: _TokenSpan) -> bool:
    """Advances the state over a whole chunk with matmuls, as a weighted sum of the first state and updates.

    Returns False, with the state unchanged, if an output is not finite: a token's NaN would spoil those
    before it.
    """
    length = chunk.key.shape[-2]
    decay = np.zeros((length, 1), np.float32) if chunk.decay is None else chunk.decay
    # What is left at token t of the first state, and [t, s] of token s's update. Each exponent is summed on
    # its own, since a difference of running sums would cancel.
    left_of_state = np.exp(decay.cumsum(-2))
    is_earlier = np.tri(length, k=-1, dtype=bool)
    left_of_update = np.tril(np.exp(np.where(is_earlier, decay, 0).cumsum(-2)))

    updates = chunk.value
    if chunk.rate is not None:
        updates = chunk.rate * (chunk.value - left_of_state * (chunk.key @ state))
        overlaps = chunk.rate * left_of_update * (chunk.key @ chunk.key.mT)
        for t in range(1, length):
            updates[..., t : t + 1, :] -= overlaps[..., t : t + 1, :t] @ updates[..., :t, :]
    from_updates = (left_of_update * (chunk.query @ chunk.key.mT)) @ updates
    chunk.output[...] = left_of_state * (chunk.query @ state) + from_updates
    if not np.isfinite(chunk.output).all():
        return False
    state *= left_of_state[..., -1:, :]
    state += (chunk.key.mT * left_of_update[..., -1:, :]) @ updates
    return True
