"""Builds the kernel arguments that all attention kernels share, with or without a KV cache."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention.problem import cached_attention_inputs, paged_attention_inputs
from gpurt.backends.cuda.steps import Argument, DeviceCheck, Pointer, reads, writes
from gpurt.dims import Dim
from gpurt.plan.views import StridedView
from gpurt.prims import AttentionSettings, Node, Tensor
from gpurt.prims.attention import BAD_COUNTS, BAD_LENGTHS, PAGED_ATTENTION
from gpurt.prims.attention.block_table import BAD_BLOCK
from gpurt.prims.attention.dense import DenseAttentionSettings

# Offsets are 64-bit, but positions are 32-bit, and must have room to add a window or a stride of tiles.
MAX_ROWS = 2**30 - 1

ABSENT_TENSOR = (None, 0, 0, 0)
_ABSENT_SCALES = (None, 0, 0)


class AttentionOperands(NamedTuple):
    """The pointers, strides and sizes that can change between graph replays: `Operands` in context.cuh."""

    query: Argument = ABSENT_TENSOR
    key: Argument = ABSENT_TENSOR
    value: Argument = ABSENT_TENSOR
    bias: Argument = ABSENT_TENSOR
    fill: Argument = ABSENT_TENSOR
    key_scales: Argument = _ABSENT_SCALES
    value_scales: Argument = _ABSENT_SCALES
    past_key: Pointer | None = None
    past_value: Pointer | None = None
    output: Pointer | None = None
    present_key: Pointer | None = None
    present_value: Pointer | None = None
    last: Pointer | None = None
    counts: Pointer | None = None
    lengths: Pointer | None = None
    positions: Pointer | None = None
    cos: Pointer | None = None
    sin: Pointer | None = None
    sinks: Pointer | None = None
    query_weight: Pointer | None = None
    key_weight: Pointer | None = None
    batch: Dim = 0
    width: Dim = 0
    past_rows: Dim = 0
    rows: Dim = 0
    shortest: Dim = 0
    longest: Dim = 0
    offset: Dim = 0
    capacity: Dim = 0


class PagingOperands(NamedTuple):
    """The operands that only a paged KV cache has: `Paging` in context.cuh."""

    starts: Pointer | None
    past_lengths: Pointer | None
    block_table: Pointer | None
    blocks_before: Pointer | None
    mapped_from: Pointer | None
    table_width: Dim
    block_shift: int
    fewest_tokens: int = 1
    most_tokens: int = MAX_ROWS
    spare_slots: int = 0


@dataclass(frozen=True)
class AttentionParams:
    """The scalars that are fixed for a node: `Params` in context.cuh. A window of None is unlimited."""

    kv_heads: int
    group_size: int
    window_left: int | None
    window_right: int | None
    scale: float
    softcap: float
    rotary_pairs: int = 0
    interleaved: bool = False
    copies: tuple[bool, ...] = (False, False)  # per keys and values: present is not in place
    epsilons: tuple[float, float] = (0, 0)
    checks: tuple[DeviceCheck, DeviceCheck] | tuple[None, None] = (None, None)
    masked_row: float = 0

    def argument(self) -> Argument:
        """Returns the fields in the kernel struct's order and types."""
        sides = (self.window_left, self.window_right)
        window = (MAX_ROWS if side is None else min(side, MAX_ROWS) for side in sides)
        # Division by multiplication, which is exact below 2^31 (Granlund and Montgomery, 1994).
        shift = (self.group_size - 1).bit_length()
        multiplier = dims.ceil_div(1 << 31 + shift, self.group_size)
        return (
            *map(np.uint32, (self.kv_heads, self.group_size, multiplier, shift)),
            *map(np.int32, (*window, self.rotary_pairs, self.interleaved, *self.copies)),
            *map(np.float32, (self.scale, self.softcap, *self.epsilons, self.masked_row)),
            *self.checks,
        )


@dataclass(frozen=True)
class AttentionArguments:
    """The first two arguments of every attention kernel, and the grid bounds that follow from them."""

    operands: AttentionOperands
    params: AttentionParams
    paging: PagingOperands | None = None

    @classmethod
    def of(cls, builder: StepBuilder, node: Node) -> "AttentionArguments":
        """Builds the arguments of an attention node, and allocates its outputs."""
        if node.primitive is prims.ATTENTION:
            sizes = {name: node.attributes[name] for name in ("rows", "shortest", "longest")}
            operands = _operands_with_cache(builder, node)._replace(**sizes)
            copies = tuple(present not in builder.plan.in_place for present in node.outputs[1:])
            checks = builder.check(BAD_LENGTHS), builder.check(BAD_COUNTS)
            return cls(operands, replace(_params_with_cache(node), copies=copies, checks=checks))
        if node.primitive is PAGED_ATTENTION:
            return cls(*_paged_arguments(builder, node))
        return cls(_operands_without_cache(builder, node), _params_without_cache(node))

    @property
    def packed(self) -> tuple[Argument, Argument]:
        """Both structs, as `StepBuilder.launch` takes them."""
        return (*self.operands, *(self.paging or ())), self.params.argument()

    @property
    def kv_heads(self) -> int:
        """An upper bound on the KV heads of the whole batch."""
        return dims.upper_bound(self.operands.batch) * self.params.kv_heads

    def row_tiles(self, block_rows: int) -> int:
        """Returns an upper bound on the tiles of stacked query rows, over all KV heads."""
        if self.paging:
            return self.ragged_blocks(self.params.group_size, block_rows)
        rows = dims.upper_bound(self.operands.width) * self.params.group_size
        return self.kv_heads * dims.ceil_div(rows, block_rows)

    def ragged_blocks(self, token_rows: int, tile_rows: int) -> int:
        """Returns an upper bound on the slots of ragged_grid.cuh, over all KV heads of a paged cache."""
        assert self.paging is not None
        batch, tokens = (dims.upper_bound(size) for size in (self.operands.batch, self.operands.width))
        takes_one_tile_each = self.paging.most_tokens * token_rows <= tile_rows
        later_tiles = 0 if takes_one_tile_each else (tokens * token_rows - 1) // tile_rows
        return self.params.kv_heads * (batch + later_tiles + self.paging.spare_slots)

    def with_paging(self, **changes: Any) -> "AttentionArguments":
        """Returns the arguments with other values for some of the `PagingOperands`."""
        assert self.paging is not None
        return replace(self, paging=self.paging._replace(**changes))

    def kv_tiles(self, tile_keys: int) -> int:
        """Returns an upper bound on the KV tiles of one KV head."""
        return dims.ceil_div(dims.upper_bound(self.operands.rows), tile_keys)


def _operands_without_cache(builder: StepBuilder, node: Node) -> AttentionOperands:
    query, key, value = node.operands[:3]
    return AttentionOperands(
        query=_qkv_argument(builder, query),
        key=_qkv_argument(builder, key),
        value=_qkv_argument(builder, value),
        bias=_mask_argument(builder, node.inputs[3]),
        fill=_mask_argument(builder, node.inputs[5]),
        lengths=_contiguous_pointer(builder, node.inputs[4]),
        output=writes(builder.result(node.outputs[0])),
        batch=query.shape[0],
        width=query.shape[1],
        rows=key.shape[1],
        offset=node.attributes["offset"],
    )


def _params_without_cache(node: Node) -> AttentionParams:
    heads, kv_heads = (int(tensor.shape[2]) for tensor in node.operands[:2])
    scoring: DenseAttentionSettings = node.attributes["scoring"]
    return AttentionParams(
        kv_heads,
        heads // kv_heads,
        scoring.behind,
        scoring.ahead,
        scoring.scale,
        scoring.softcap,
        masked_row=scoring.unseen,
    )


def _operands_with_cache(builder: StepBuilder, node: Node) -> AttentionOperands:
    x = cached_attention_inputs(node)
    pointer = functools.partial(_contiguous_pointer, builder)
    output, present_key, present_value = (writes(builder.result(tensor)) for tensor in node.outputs)
    return AttentionOperands(
        query=_qkv_argument(builder, x.query),
        key=_qkv_argument(builder, x.key),
        value=_qkv_argument(builder, x.value),
        bias=_mask_argument(builder, x.bias),
        key_scales=_scales_argument(builder, x.key_scales),
        value_scales=_scales_argument(builder, x.value_scales),
        past_key=pointer(x.past_key),
        past_value=pointer(x.past_value),
        output=output,
        present_key=present_key,
        present_value=present_value,
        last=pointer(x.last),
        counts=pointer(x.counts),
        positions=pointer(x.positions),
        cos=pointer(x.cos),
        sin=pointer(x.sin),
        sinks=pointer(x.sinks),
        query_weight=pointer(x.query_weight),
        key_weight=pointer(x.key_weight),
        batch=x.query.shape[0],
        width=x.query.shape[1],
        past_rows=x.past_key.shape[2],
        capacity=x.past_key.shape[2],
    )


def _params_with_cache(node: Node) -> AttentionParams:
    x = cached_attention_inputs(node)
    settings: AttentionSettings = node.attributes["settings"]
    kv_heads = int(x.past_key.shape[2 if node.primitive is PAGED_ATTENTION else 1])
    return AttentionParams(
        kv_heads,
        int(x.query.shape[2]) // kv_heads,
        window_left=settings.window - 1 if settings.window else None,
        window_right=0 if settings.causal else None,
        scale=settings.scale,
        softcap=settings.softcap,
        rotary_pairs=0 if x.cos is None else int(x.cos.shape[1]),
        interleaved=settings.interleaved,
        epsilons=(settings.query_epsilon, settings.key_epsilon),
    )


def _paged_arguments(
    builder: StepBuilder, node: Node
) -> tuple[AttentionOperands, AttentionParams, PagingOperands]:
    """Returns a paged node's arguments. The kernels work in place, so a cache that is not is copied first."""
    x, operands = paged_attention_inputs(node), _operands_with_cache(builder, node)
    for past, present in zip((x.past_key, x.past_value), node.outputs[1:], strict=True):
        if present not in builder.plan.in_place:
            builder.copy(builder.view(present), builder.view(past))
    (batch, table_width), block_size = x.block_table.shape, int(x.past_key.shape[1])
    operands = operands._replace(
        query=_packed_argument(builder, x.query),
        key=_packed_argument(builder, x.key),
        value=_packed_argument(builder, x.value),
        past_key=reads(builder.view(node.outputs[1])),
        past_value=reads(builder.view(node.outputs[2])),
        batch=batch,
        width=x.query.shape[0],
        rows=table_width * block_size,
    )
    arrays = x.cumulative_lengths, x.past_lengths, x.block_table, x.blocks_before, x.mapped_from
    starts, past_lengths, table, before, mapped = (_contiguous_pointer(builder, each) for each in arrays)
    shift = block_size.bit_length() - 1
    paging = PagingOperands(starts, past_lengths, table, before, mapped, table_width, shift)
    check = builder.check(BAD_BLOCK)
    return operands, replace(_params_with_cache(node), checks=(check, check)), paging


def _contiguous_pointer(builder: StepBuilder, tensor: Tensor | None) -> Pointer | None:
    return None if tensor is None or dims.same(tensor.size, 0) else reads(builder.dense(tensor))


def _qkv_argument(builder: StepBuilder, tensor: Tensor | None) -> Argument:
    """Returns the pointer and strides of Q, K or V, copying it first if its rows are unaligned."""
    if tensor is None:
        return ABSENT_TENSOR
    return _pointer_and_strides(_aligned_rows(builder, tensor))


def _packed_argument(builder: StepBuilder, tensor: Tensor) -> Argument:
    """Returns packed Q, K or V. A sequence's first token and a token within it have the same stride."""
    view = _aligned_rows(builder, tensor)
    return reads(view), view.strides[0], view.strides[0], view.strides[2]


def _aligned_rows(builder: StepBuilder, tensor: Tensor) -> StridedView:
    view = builder.view(tensor)
    return view if view.has_aligned_rows else builder.dense(tensor)


def _mask_argument(builder: StepBuilder, tensor: Tensor | None) -> Argument:
    """Returns the pointer and strides of a bias or fill, copying it first if its key axis is strided."""
    if tensor is None:
        return ABSENT_TENSOR
    view = builder.view(tensor)
    view = view if dims.same(view.strides[3], 1) else builder.dense(tensor)
    return _pointer_and_strides(view.broadcast(view.shape))  # for strides of 0 along the axes of size 1


def _scales_argument(builder: StepBuilder, tensor: Tensor | None) -> Argument:
    if tensor is None:
        return _ABSENT_SCALES
    view = builder.view(tensor)
    return reads(view), view.strides[0], view.strides[2]


def _pointer_and_strides(view: StridedView) -> Argument:
    return reads(view), *view.strides[:3]
