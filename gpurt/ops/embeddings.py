"""Fused input layers: BERT's, as onnxruntime fuses and quantizes it, and a character-level one."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, INT32, INT64
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.quantization import INT8_TYPES, from_quantized


class _Embedding(NamedTuple):
    """An embedding table. Only the rows that are looked up are widened or dequantized."""

    rows: Tensor
    widen: Callable[[Tensor], Tensor] = p.widen


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None,
    segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only tells shape inference whether the second output is used
) -> tuple[Tensor, Tensor, Tensor]:
    if word_embedding is None or position_embedding is None or gamma is None or beta is None:
        raise errors.InvalidGraph("word_embedding, position_embedding, gamma and beta are required")
    tables = word_embedding, position_embedding, segment_embedding
    dtype = p.common_type(tensor for tensor in (*tables, gamma, beta) if tensor is not None)
    segments = None if segment_embedding is None else _Embedding(segment_embedding)
    words, positions = _Embedding(word_embedding), _Embedding(position_embedding)
    total = _sum_embeddings(words, positions, segments, input_ids, position_ids, segment_ids, gamma, beta)
    output = p.normalize(total, gamma, beta, epsilon=epsilon, center=True, dtype=dtype)
    return output, _lengths_from_mask(mask, input_ids), p.cast(total, dtype)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None,
    segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    word_scale: Tensor | None = None,
    position_scale: Tensor | None = None,
    segment_scale: Tensor | None = None,
    gamma_scale: Tensor | None = None,
    beta_scale: Tensor | None = None,
    word_zero: Tensor | None = None,
    position_zero: Tensor | None = None,
    segment_zero: Tensor | None = None,
    gamma_zero: Tensor | None = None,
    beta_zero: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    def quantized(name: str, values: Tensor | None, scale: Tensor | None, zero: Tensor | None) -> _Embedding:
        if values is None or scale is None or zero is None:
            raise errors.InvalidGraph(f"{name} needs values, a scale and a zero point")
        p.expect_type(name, values, INT8_TYPES)
        p.expect_type(f"the zero point of {name}", zero, values.dtype)
        p.expect(scale.size == 1 and zero.size == 1, f"{name} must have one scale and one zero point")
        return _Embedding(
            values, partial(from_quantized, scale=p.reshape(scale, ()), zero=p.reshape(zero, ()))
        )

    words = quantized("the word embedding", word_embedding, word_scale, word_zero)
    positions = quantized("the position embedding", position_embedding, position_scale, position_zero)
    segments = None
    if segment_embedding is not None:
        segments = quantized("the segment embedding", segment_embedding, segment_scale, segment_zero)
    vectors = (
        quantized("gamma", gamma, gamma_scale, gamma_zero),
        quantized("beta", beta, beta_scale, beta_zero),
    )
    gamma, beta = (each.widen(each.rows) for each in vectors)
    total = _sum_embeddings(words, positions, segments, input_ids, None, segment_ids, gamma, beta)
    output = p.normalize(total, gamma, beta, epsilon=epsilon, center=True, dtype=FLOAT32)
    return output, _lengths_from_mask(mask, input_ids)


def _sum_embeddings(
    words: _Embedding,
    positions: _Embedding,
    segments: _Embedding | None,
    input_ids: Tensor,
    position_ids: Tensor | None,
    segment_ids: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
) -> Tensor:
    """Checks the inputs, and returns the sum of each token's word, position and segment embeddings."""
    p.expect((segment_ids is None) == (segments is None), "segment ids and embeddings go together")
    p.expect_rank("input_ids", input_ids, 2)
    p.expect_rank("gamma", gamma, 1)
    p.expect_shape("beta", beta, gamma.shape)
    (batch, width), (hidden,) = input_ids.shape, gamma.shape

    def look_up(name: str, table: _Embedding, ids: Tensor) -> Tensor:
        fits = table.rows.rank == 2 and table.rows.shape[1] == hidden
        p.expect(fits, f"the {name} embedding {dims.show(table.rows.shape)} does not fit gamma")
        return table.widen(p.gather(table.rows, p.require(ids, ids >= 0, f"a {name} id is negative")))

    if position_ids is not None:
        p.expect_shape("position_ids", position_ids, (batch, width), (1, width))
    total = look_up("word", words, input_ids)
    total += look_up("position", positions, p.iota(width) if position_ids is None else position_ids)
    if segment_ids is not None and segments is not None:
        p.expect_shape("segment_ids", segment_ids, input_ids.shape)
        total += look_up("segment", segments, segment_ids)
    return total


def _lengths_from_mask(mask: Tensor | None, input_ids: Tensor) -> Tensor:
    if mask is None:
        return p.full(input_ids.shape[:1], 0, INT32)
    p.expect_shape("mask", mask, input_ids.shape)
    return p.reshape(p.reduce("sum", p.cast(p.equal(mask, 1), INT32), [1]), input_ids.shape[:1])


@operator("WordConvEmbedding", domain=MICROSOFT)
def word_conv_embedding(
    words: Tensor,
    weights: Tensor,
    bias: Tensor,
    char_embedding: Tensor,
    *,
    char_embedding_size: int = -1,
    conv_window_size: int = -1,
    embedding_size: int = -1,
) -> Tensor:
    """Embeds each word, a row of character ids padded with 0, by a convolution, tanh and max pooling."""
    p.expect_type("Sequence", words, INT32)
    p.expect_rank("Sequence", words, 2)
    p.expect_type("W", weights, FLOAT32)
    p.expect_rank("W", weights, 4)
    p.expect_rank("C", char_embedding, 2)
    stated = embedding_size, 1, conv_window_size, char_embedding_size
    p.expect_shape(
        "W", weights, [has if want == -1 else want for want, has in zip(stated, weights.shape, strict=True)]
    )
    (count, longest), (filters, _, width, features) = words.shape, weights.shape
    p.expect_shape("B", bias, (filters,))
    p.expect_shape("C", char_embedding, (char_embedding.shape[0], features))
    p.expect(0 < width <= longest, f"the window of W does not fit words of shape {dims.show(words.shape)}")

    is_word = p.narrow(words, 1, 0, 1) > 0
    lengths = p.maximum(p.reduce("sum", p.cast(words > 0, INT64), [1]), width)  # a short word has one window
    ids = p.where(is_word & (p.iota(longest) < lengths), words, 0)
    ids = p.require(ids, (ids >= 0) & (ids < char_embedding.shape[0]), "a character id is out of range")
    starts = p.iota(longest - width + 1, 0, 2)
    windows = p.gather(char_embedding, p.gather(ids, starts + p.iota(width), 1))
    filter_matrix = p.swap_axes(p.reshape(weights, (filters, width * features)))
    responses = p.matmul(p.reshape(windows, (count, starts.size, width * features)), filter_matrix)
    best = p.reduce("max", p.where(starts + width <= p.unsqueeze(lengths, 2), responses, -math.inf), [1])
    return p.where(is_word, p.tanh(p.select(best, 1, 0) + bias), 0)
