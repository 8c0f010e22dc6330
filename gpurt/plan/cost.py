"""Counts a node's bytes and FLOPs, at the sizes of the run for which its plan was traced.

The counts are what the operation needs, whichever kernel runs it. Each operand is read once and each result
written once, so values inside a fused node cost nothing, and neither do padding or split-K's partial sums.
FLOPs are two for each multiply-add of a matmul, a convolution or attention. Other arithmetic is not counted.
"""

import math
from collections.abc import Callable, Collection, Container
from typing import NamedTuple

import numpy as np

from gpurt import dims
from gpurt.prims import Node, Tensor
from gpurt.prims.attention import AttentionInputs, PagedAttentionInputs
from gpurt.prims.linear_attention.definition import LinearAttentionInputs
from gpurt.roofline import StepCost, StepFamily

_MOST_GEMV_ROWS = 8
_PRIMITIVE_NAMES = {
    StepFamily.ATTENTION: "attention paged_attention dense_attention scan_block_table",
    StepFamily.CONVOLUTION: "convolve",
    StepFamily.GEMM: "matmul quantized_matmul integer_matmul expert_matmul",
    StepFamily.RECURRENT: "linear_attention causal_conv recurrence",
    StepFamily.NORM: "normalize group_statistics",
    StepFamily.SOFTMAX: "softmax log_softmax",
    StepFamily.POOL: "pool",
    StepFamily.REDUCTION: "reduce arg_reduce segment_reduce scan center_dynamically",
    StepFamily.SORT: "sort non_max_suppression sample_tokens top_logprobs",
    StepFamily.INDEXING: "gather quantized_gather weighted_gather grid_sample scatter scatter_reduce",
    StepFamily.CONCAT: "concat",
    StepFamily.ELEMENTWISE: ("map cast where require iota round_in_float32 dequantize_codebook"),
    StepFamily.VIEW: "reshape permute slice broadcast reinterpret",
}
_FAMILIES = {name: family for family, names in _PRIMITIVE_NAMES.items() for name in names.split()}
_PRECEDENCE = {family: index for index, family in enumerate(StepFamily)}


class _Work(NamedTuple):
    """What sets one primitive apart from a single pass over its operands and results."""

    flops: int = 0
    shares: dict[Tensor | None, float] = {}  # noqa: RUF012 (the part of a tensor that it touches, if not all)


def count_cost(node: Node, parts: Collection[Node], in_place: Container[Tensor]) -> StepCost:
    """Returns the cost of a node that fuses the traced `parts`, and updates `in_place` without copying."""
    main = min(parts, key=lambda part: _PRECEDENCE[_family(part)])
    if main.primitive.is_view:
        return StepCost(StepFamily.VIEW)
    flops, shares = 0, dict[Tensor | None, float]()
    for part in parts:
        if count := _COUNTERS.get(part.primitive.name):
            work = count(part, in_place)
            flops += work.flops
            shares |= work.shares
    moved = {x: round(_stored_bytes(x) * min(shares.get(x, 1), 1)) for x in (*node.operands, *node.outputs)}
    weight_bytes = sum(nbytes for x, nbytes in moved.items() if x.constant is not None)
    arithmetic = main.operands[0].dtype.name.replace("uint8", "int8") if flops else ""
    return StepCost(_family(main), sum(moved.values()), weight_bytes, flops, arithmetic)


def tensor_bytes(x: Tensor) -> int:
    return _size(x) * x.dtype.itemsize


def _stored_bytes(x: Tensor) -> int:
    """Returns a tensor's bytes, counting those that a broadcast repeats only once."""
    nbytes, maker = tensor_bytes(x), x.node or x.constant
    while maker and maker.primitive and maker.primitive.is_view and (source := maker.inputs[0]) is not None:
        nbytes, maker = min(nbytes, tensor_bytes(source)), source.node or source.constant
    return nbytes


def _family(node: Node) -> StepFamily:
    family = _FAMILIES.get(node.primitive.name, StepFamily.OTHER)
    if family is StepFamily.GEMM and math.prod(_shape(node.outputs[0])[:-1]) <= _MOST_GEMV_ROWS:
        return StepFamily.GEMV
    return family


def _shape(x: Tensor) -> tuple[int, ...]:
    return tuple(map(dims.traced_value, x.shape))


def _size(x: Tensor) -> int:
    return math.prod(map(dims.traced_value, x.shape))


def _share(part: int, whole: int) -> float:
    return part / max(whole, 1)


def _matmul(node: Node, in_place: Container[Tensor]) -> _Work:
    return _Work(2 * _size(node.outputs[0]) * _shape(node.operands[0])[-1])


def _expert_matmul(node: Node, in_place: Container[Tensor]) -> _Work:
    """Takes the tokens to choose different experts, as far as there are enough."""
    _, choices, *weights = node.operands
    chosen = _share(_size(choices), _shape(weights[0])[0])
    return _Work(_matmul(node, in_place).flops, dict.fromkeys(weights, chosen))


def _convolve(node: Node, in_place: Container[Tensor]) -> _Work:
    x, weights, *_ = node.operands
    pixels = x if node.attributes["transposed"] else node.outputs[0]
    return _Work(2 * _size(pixels) * math.prod(_shape(weights)[1:]))


def _gather(node: Node, in_place: Container[Tensor]) -> _Work:
    table = node.operands[0]
    return _Work(0, {table: _share(_size(node.outputs[0]), _stored_bytes(table) // table.dtype.itemsize)})


def _quantized_gather(node: Node, in_place: Container[Tensor]) -> _Work:
    indices, *tables = node.operands
    return _Work(0, dict.fromkeys(tables, _share(_size(indices), _shape(tables[0])[0])))


def _segment_reduce(node: Node, in_place: Container[Tensor]) -> _Work:
    table, indices = node.operands[0], node.inputs[1]
    return _Work(0, {} if indices is None else {table: _share(_size(indices), _shape(table)[0])})


def _scatter(node: Node, in_place: Container[Tensor]) -> _Work:
    (x, _, updates), (result,) = node.operands, node.outputs
    return _Work(0, {x: 0, result: _share(_size(updates), _size(x))} if result in in_place else {})


def _visible_pairs(rows: int, keys: int, first: int, behind: int | None, ahead: int | None) -> int:
    """Counts the (query, key) pairs that a mask leaves, where row 0 is at the position `first`."""
    positions = np.arange(first, first + rows)
    starts = np.clip(positions - (keys + abs(first) + rows if behind is None else behind), 0, keys)
    ends = keys if ahead is None else np.clip(positions + ahead + 1, 0, keys)
    return int(np.maximum(ends - starts, 0).sum())


def _dense_attention(node: Node, in_place: Container[Tensor]) -> _Work:
    (batch, rows, heads, size), _, (_, keys, _, value_size) = map(_shape, node.operands[:3])
    scoring, has_lengths = node.attributes["scoring"], node.inputs[4] is not None
    first = keys - rows if has_lengths else dims.traced_value(node.attributes["offset"])
    pairs = _visible_pairs(rows, keys, first, scoring.behind, scoring.ahead)
    return _Work(2 * batch * heads * pairs * (size + value_size))


def _cached_attention(node: Node, in_place: Container[Tensor]) -> _Work:
    """Takes each sequence to be of the greatest length, since only the device knows the lengths."""
    x, settings = AttentionInputs(*node.inputs), node.attributes["settings"]
    batch, rows, heads, size = _shape(node.operands[0])
    room = dims.traced_value(node.attributes["rows"]) + (rows if settings.slides else 0)
    keys, behind = min(dims.traced_value(node.attributes["longest"]), room), settings.window - 1
    pairs = _visible_pairs(
        rows, keys, keys - rows, behind if settings.window else None, 0 if settings.causal else None
    )
    shares = _rotary_shares(x.cos, x.sin, batch * rows)
    for past, present in zip((x.past_key, x.past_value), node.outputs[1:], strict=True):
        assert past is not None and x.past_key is not None
        capacity, old = _shape(x.past_key)[2], max(keys - rows, 0)
        if present in in_place:
            shares[present], old = _share(rows, capacity), min(old, behind) if settings.window else old
        shares[past] = _share(old, capacity)
    return _Work(4 * batch * heads * pairs * size, shares)


def _paged_attention(node: Node, in_place: Container[Tensor]) -> _Work:
    """Takes each sequence to fill its row of the block table."""
    x = PagedAttentionInputs(*node.inputs)
    assert x.past_key is not None and x.block_table is not None
    (tokens, _, heads, size), (blocks, block_size, _, _) = _shape(node.operands[0]), _shape(x.past_key)
    shares = _rotary_shares(x.cos, x.sin, tokens)
    for past, present in zip((x.past_key, x.past_value), node.outputs[1:], strict=True):
        if present in in_place:
            shares[past] = _share(_size(x.block_table), blocks)
            shares[present] = _share(tokens, blocks * block_size)
    return _Work(4 * tokens * heads * _shape(x.block_table)[1] * block_size * size, shares)


def _rotary_shares(cos: Tensor | None, sin: Tensor | None, tokens: int) -> dict[Tensor | None, float]:
    return {} if cos is None else dict.fromkeys((cos, sin), _share(tokens, _shape(cos)[0]))


def _linear_attention(node: Node, in_place: Container[Tensor]) -> _Work:
    """Counts a pass over the state for the update, one for the delta rule, and one for each query."""
    x = LinearAttentionInputs(*node.inputs)
    query, _, value, *_ = node.operands
    updates = _size(value) * (1 if x.rate is None else 2)
    return _Work(2 * _shape(query)[-1] * (updates + _size(node.outputs[0])))


def _recurrence(node: Node, in_place: Container[Tensor]) -> _Work:
    projected, weights, *_ = node.operands
    return _Work(2 * _size(projected) * _shape(weights)[-1])


_COUNTERS: dict[str, Callable[[Node, Container[Tensor]], _Work]] = {
    **dict.fromkeys(("matmul", "quantized_matmul", "integer_matmul"), _matmul),
    "expert_matmul": _expert_matmul,
    "convolve": _convolve,
    "gather": _gather,
    "quantized_gather": _quantized_gather,
    "segment_reduce": _segment_reduce,
    "scatter": _scatter,
    "dense_attention": _dense_attention,
    "attention": _cached_attention,
    "paged_attention": _paged_attention,
    "linear_attention": _linear_attention,
    "recurrence": _recurrence,
}
