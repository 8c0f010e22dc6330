"""Shared-memory sizes of the attention kernels' tiles. A kernel that is given too little does not compile."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpurt import dtypes
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.attention.problem import LINE_PADDING_BYTES, WARPS, HeadFormat
from gpurt.backends.cuda.target import CudaTarget, Feature

THREADS = WARPS * WARP
STATIC_SHARED_BYTES = 1024

_PORTABLE_SHARED_BYTES = 99 * 1024  # what every device from sm_80 on can give a block


@dataclass(frozen=True)
class AttentionKernel:
    """A specialised attention kernel, with the tile sizes and shared memory that its launch needs."""

    kernel: CudaKernel
    block_rows: int  # of stacked queries
    tile_keys: int
    shared_bytes: int
    resident_blocks: int = 1  # how many a multiprocessor should run at once


def first_that_fits(kernels: Iterable[AttentionKernel], target: CudaTarget) -> AttentionKernel | None:
    """Returns the first kernel whose shared memory fits the GPU, or None."""
    limit = min(target.max_shared_bytes, _PORTABLE_SHARED_BYTES) - STATIC_SHARED_BYTES
    return next((each for each in kernels if each.shared_bytes <= limit), None)


def blocks_per_multiprocessor(shared_bytes: int, target: CudaTarget) -> int:
    return target.max_shared_bytes // (shared_bytes + STATIC_SHARED_BYTES)


def has_half_mma(heads: HeadFormat, target: CudaTarget) -> bool:
    """Whether the heads are float16 or bfloat16, and the GPU's tensor cores support that dtype."""
    return heads.dtype == dtypes.FLOAT16 or (heads.dtype == dtypes.BFLOAT16 and target.has(Feature.BF16_MMA))


def warp_gemm_step(heads: HeadFormat, target: CudaTarget) -> int:
    """Returns the granularity, in query rows and in keys, of a warp's GEMMs."""
    return 16 if has_half_mma(heads, target) else 8


def min_tile_keys(heads: HeadFormat, target: CudaTarget) -> int:
    """Returns the fewest keys of a KV tile. A line of a quantized BNHS cache needs a 16-byte copy."""
    return 16 if heads.quantized is not None and heads.transposed_values else warp_gemm_step(heads, target)


def row_tile_bytes(heads: HeadFormat, rows: int) -> int:
    """Returns the shared memory of a tile of `rows` heads: a `RowTile` in tiles.cuh."""
    return rows * (heads.padded_dim * heads.dtype.itemsize + LINE_PADDING_BYTES)


def cache_tiles_bytes(heads: HeadFormat, keys: int) -> int:
    """Returns the shared memory of a key tile and a value tile, in the KV cache's own dtype."""
    if heads.quantized is None:
        return _key_and_value_tile_bytes(heads, keys, heads.padded_dim, heads.dtype.itemsize)
    return _key_and_value_tile_bytes(heads, keys, heads.head_dim // 2 if heads.is_int4 else heads.head_dim, 1)


def dequantizer_bytes(heads: HeadFormat, keys: int) -> int:
    """Returns the shared memory for dequantized key and value tiles and their float32 scales."""
    if heads.quantized is None:
        return 0
    return _key_and_value_tile_bytes(heads, keys, heads.head_dim, heads.dtype.itemsize) + 8 * heads.head_dim


def halvings(most: int, least: int) -> Iterator[int]:
    while most >= least:
        yield most
        most //= 2


def _key_and_value_tile_bytes(heads: HeadFormat, keys: int, channels: int, itemsize: int) -> int:
    rows, columns = (
        keys * (channels * itemsize + LINE_PADDING_BYTES),
        channels * (keys * itemsize + LINE_PADDING_BYTES),
    )
    return rows + (columns if heads.transposed_values else rows)
