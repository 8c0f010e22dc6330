"""Lowers attention, with or without a KV cache, to fused decode and prefill kernels."""

from dataclasses import replace

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.attention import block_table  # noqa: F401
from gpurt.backends.cuda.ops.attention.arguments import MAX_ROWS
from gpurt.backends.cuda.ops.attention.causal_guard import emit_causal_guard
from gpurt.backends.cuda.ops.attention.decode import DecodeAttention, decode_kernel
from gpurt.backends.cuda.ops.attention.problem import (
    MIN_BLOCK_SIZE,
    AttentionProblem,
    HeadFormat,
    paged_attention_inputs,
)
from gpurt.backends.cuda.ops.attention.samples import sample_inputs, sampled_bytes
from gpurt.backends.cuda.ops.attention.tiles import has_half_mma
from gpurt.backends.cuda.ops.attention.warp_prefill import (
    LARGE,
    MmaPrefill,
    SimtPrefill,
    SplitTf32Prefill,
    WarpPrefill,
)
from gpurt.backends.cuda.ops.attention.wgmma_prefill import WgmmaPrefill
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.passes.head_padding import HEAD_MULTIPLE, padded_head_size
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily
from gpurt.prims import Node
from gpurt.prims.attention import PAGED_ATTENTION
from gpurt.prims.attention.dense import DENSE_ATTENTION, dense_attention_masks

MAX_HEAD_DIM = 256

FAMILY = KernelFamily[AttentionProblem](
    "attention",
    [DecodeAttention(), WgmmaPrefill(), MmaPrefill(), SplitTf32Prefill(), SimtPrefill()],
    sample_inputs=sample_inputs,
    sampled_bytes=sampled_bytes,
)


def fallback_prefill(heads: HeadFormat, target: CudaTarget) -> WarpPrefill:
    """Returns the prefill variant that runs these heads at any batch size and length."""
    return MmaPrefill() if has_half_mma(heads, target) else SimtPrefill()


def _declines_cached(node: Node, target: CudaTarget) -> str | None:
    """Returns why the fused kernels cannot run attention with a KV cache, or None if they can."""
    _, width, heads, _ = node.operands[0].shape
    rows = node.attributes["rows"] + (width if node.attributes["settings"].slides else 0)
    if max(dims.upper_bound(rows), dims.upper_bound(width * heads)) > MAX_ROWS:
        return f"the fused kernels take up to {MAX_ROWS} rows of cache or of queries"
    return _declines_heads(HeadFormat.of(node), target)


def _declines_paged(node: Node, target: CudaTarget) -> str | None:
    """Returns why the fused kernels cannot run attention with a paged KV cache, or None if they can."""
    x = paged_attention_inputs(node)
    (tokens, _, heads, _), (blocks, block_size, _, _) = x.query.shape, x.past_key.shape
    if block_size < MIN_BLOCK_SIZE or int(block_size).bit_count() > 1:
        return f"its block size is {block_size}, and not a power of two from {MIN_BLOCK_SIZE} on"
    rows = blocks * block_size, x.block_table.shape[1] * block_size, tokens * heads
    if max(map(dims.upper_bound, rows)) > MAX_ROWS:
        return f"the fused kernels take up to {MAX_ROWS} rows of cache or of queries"
    return _declines_heads(HeadFormat.of(node), target)


def _declines_dense(node: Node, target: CudaTarget) -> str | None:
    """Returns why the fused kernels cannot run attention without a KV cache, or None if they can."""
    query, key = node.operands[:2]
    _, width, heads, _ = query.shape
    if query.dtype == dtypes.FLOAT64:
        return "the fused kernels have no float64"
    if any(mask.dtype != HeadFormat.of(node).mask_dtype for mask in dense_attention_masks(node)):
        return "its mask is neither float32 nor of its query's type"
    if dims.upper_bound(key.shape[1] + width * heads) > MAX_ROWS:
        return f"the fused kernels take up to {MAX_ROWS} rows of keys and queries"
    return _declines_heads(replace(HeadFormat.of(node), head_dim=padded_head_size(node)), target)


def _declines_heads(heads: HeadFormat, target: CudaTarget) -> str | None:
    """Returns why the fused kernels do not support this head size, or None if they do."""
    channels = f"its heads have {heads.head_dim} channels"
    if heads.head_dim > MAX_HEAD_DIM:
        return f"{channels}, and the fused kernels take up to {MAX_HEAD_DIM}"
    multiple = HEAD_MULTIPLE if heads.quantized is None else 32 if heads.is_int4 else 16
    if heads.head_dim == 0 or heads.head_dim % multiple:
        return f"{channels}, and the fused kernels take multiples of {multiple}"
    if not (fallback_prefill(heads, target).kernel(heads, target, LARGE) and decode_kernel(heads, target, 1)):
        return f"{channels}, for which this device has too little shared memory"
    return None


@lowers(prims.ATTENTION, declines=_declines_cached)
@lowers(PAGED_ATTENTION, declines=_declines_paged)
@lowers(DENSE_ATTENTION, declines=_declines_dense)
def lower_attention(builder: StepBuilder, node: Node) -> None:
    select(builder, FAMILY, AttentionProblem.of(node), node)
    if node.primitive is DENSE_ATTENTION:
        emit_causal_guard(builder, node)
