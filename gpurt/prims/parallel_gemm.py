"""GEMM on the threads of the current run: each thread makes one BLAS call, for a tile or a part of K."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpurt.dims import ceil_div
from gpurt.dtypes import NDArray
from gpurt.prims import buffers
from gpurt.prims.parallel import (
    HANDOFF_MICROSECONDS,
    Box,
    current_team,
    even_slices,
    for_each,
    split_evenly,
    useful_threads,
)

Shape: TypeAlias = tuple[int, ...]

_MULTIPLY_ADDS_PER_MICROSECOND = 45_000  # on one core with AVX2
_PACKING_COST = 16  # reading and packing an element takes BLAS as long as this many multiply-adds
_PART_ROW_COST = 3  # of an output element in a tile of part rows, over that of packing an element
_MOST_SPLIT_K_ROWS = 32


def gemm_microseconds(matrices: int, m: int, n: int, k: int) -> float:
    """Estimates one thread's time for a batch of GEMMs, well enough to choose a number of threads."""
    return matrices * k * (m * n + _PACKING_COST * max(m, n)) / _MULTIPLY_ADDS_PER_MICROSECOND


def gemm(a: NDArray, b: NDArray, out: NDArray | None = None, bias: NDArray | None = None) -> NDArray:
    """Returns `a @ b + bias`, for operands of one dtype and of rank 2 or more. `bias` is [..., M, 1]."""
    if out is None:
        leading = a.shape[:-2] or b.shape[:-2]
        leading = leading if 2 in (a.ndim, b.ndim) else np.broadcast_shapes(leading, b.shape[:-2])
        out = buffers.empty((*leading, a.shape[-2], b.shape[-1]), a.dtype)
    team = current_team.get()
    threads = 1 if team is None else min(team.size, _useful_gemm_threads(out.shape, a.shape[-1]))
    if threads == 1:
        _multiply(a, b, out, bias)
    elif bias is None and out.ndim == 2 and _is_skinny(a, b):
        _split_k(a, b, out, threads)
    else:

        def compute(tile: _TileIndices) -> None:
            _multiply(a[tile.a], b[tile.b], out[tile.out], None if bias is None else bias[tile.bias])

        bias_shape = () if bias is None else bias.shape
        for_each(compute, _plan_tiles(a.shape, b.shape, out.shape, bias_shape, threads), threads)
    return out


@functools.lru_cache(1024)
def _useful_gemm_threads(shape: Shape, k: int) -> int:
    *batch, m, n = shape
    return 1 if 0 in shape else useful_threads(gemm_microseconds(math.prod(batch), m, n, k))


def _multiply(a: NDArray, b: NDArray, out: NDArray, bias: NDArray | None) -> None:
    np.matmul(a, b, out)
    if bias is not None:
        out += bias


def _is_skinny(a: NDArray, b: NDArray) -> bool:
    """Whether the time goes on streaming the rows of `b`, and those are too short to split."""
    return len(a) <= _MOST_SPLIT_K_ROWS and b.shape[1] <= 4 * len(b) and b.strides[0] > b.strides[1]


def _split_k(a: NDArray, b: NDArray, out: NDArray, threads: int) -> None:
    """Gives each thread some whole rows of `b`, and adds up their partial sums in order."""
    parts = _k_parts(len(a), *b.shape, threads)
    partials = [out, *np.empty((threads - 1, *out.shape), out.dtype)]
    for_each(lambda i: np.matmul(a[:, parts[i]], b[parts[i]], partials[i]), range(threads), threads)
    for partial in partials[1:]:
        out += partial


@functools.lru_cache(1024)
def _k_parts(m: int, k: int, n: int, threads: int) -> Sequence[slice]:
    """Splits K, with more for the caller: it starts first, and if it also ends last it need not be woken."""
    lead = int(k * HANDOFF_MICROSECONDS / gemm_microseconds(1, m, n, k))
    ends = [lead + part.stop for part in even_slices(k - lead, threads)]
    return [slice(*bounds) for bounds in itertools.pairwise([0, *ends])]


class _TileIndices(NamedTuple):
    """A tile of a GEMM's output, and the part of each operand that it needs."""

    a: Box
    b: Box
    out: Box
    bias: Box


@functools.lru_cache(1024)
def _plan_tiles(a: Shape, b: Shape, out: Shape, bias: Shape, threads: int) -> Sequence[_TileIndices]:
    def unless_broadcast(shape: Shape, *box: slice) -> Box:
        axes = zip(box[len(box) - len(shape) :], shape, strict=True)
        return tuple(part if size > 1 else slice(None) for part, size in axes)

    return [
        _TileIndices(
            unless_broadcast(a, *batch, rows, slice(None)),
            unless_broadcast(b, *batch, slice(None), columns),
            (*batch, rows, columns),
            unless_broadcast(bias, *batch, rows, columns),
        )
        for *batch, rows, columns in _output_tiles(out, a[-1], threads)
    ]


def _output_tiles(shape: Shape, k: int, threads: int) -> list[Box]:
    """Splits [..., M, N] by matrix, and then into the tiles that move the least data."""
    batch, (m, n) = shape[:-2], shape[-2:]
    matrices = math.prod(batch)
    is_balanced = matrices % threads == 0 or matrices >= 4 * threads
    batches = split_evenly(batch, threads if is_balanced else matrices)
    count = 1 if is_balanced else min(threads // math.gcd(matrices, threads), ceil_div(4 * threads, matrices))

    def elements_moved(down: int) -> float:
        """What BLAS packs for a tile. Part rows also have to reach the thread that next reads them whole."""
        rows, columns = m / down, n * down / count
        return k * (rows + columns) + (0 if down == count else _PART_ROW_COST * rows * columns)

    down = min((each for each in range(count, 0, -1) if count % each == 0), key=elements_moved)
    across = count // down
    tiles = itertools.product(batches, even_slices(m, min(down, m)), even_slices(n, min(across, n)))
    return [(*part, rows, columns) for part, rows, columns in tiles]
