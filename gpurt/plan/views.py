"""Strided views of buffers, so that reshaping, permuting, slicing and broadcasting move no data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from gpurt import dims
from gpurt.dims import Dim, Shape
from gpurt.dtypes import DType
from gpurt.plan.bindings import ALIGNMENT
from gpurt.prims import Tensor

AxisOrder: TypeAlias = tuple[int, ...]  # of axes in memory, the outermost first


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation that a plan uses. Its address is a multiple of `ALIGNMENT`."""

    nbytes: Dim


@dataclass(frozen=True, eq=False)
class StridedView:
    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape  # in elements, like the offset
    offset: Dim = 0

    @classmethod
    def whole(
        cls, buffer: Buffer, dtype: DType, shape: Sequence[Dim], order: AxisOrder | None = None
    ) -> StridedView:
        """Returns a dense view of a buffer, with its axes stored in `order`, or else in C order."""
        if order is None:
            return cls(buffer, dtype, tuple(shape), dense_strides(shape))
        stored = cls.whole(buffer, dtype, [shape[axis] for axis in order])
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in C order."""
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(dims.same(size, 1) or dims.same(stride, dense) for size, stride, dense in axes)

    @property
    def is_dense_and_aligned(self) -> bool:
        """Whether it is dense, and starts on a multiple of `ALIGNMENT`."""
        return self.is_dense and dims.always_multiple(self.offset * self.dtype.itemsize, ALIGNMENT)

    @property
    def order(self) -> AxisOrder:
        """The axes, from the largest stride to the smallest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -_stride_magnitude(self.strides[axis])))

    def follows_order(self, order: AxisOrder) -> bool:
        """Whether the strides decrease along those axes, ignoring any that is broadcast or of size 1."""
        moving = (self.strides[axis] for axis in order if not dims.same(self.shape[axis], 1))
        return all(
            outer >= inner
            for outer, inner in itertools.pairwise(filter(None, map(_stride_magnitude, moving)))
        )

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the last axis is contiguous, and every row starts on a multiple of `ALIGNMENT`."""
        *outer, (length, step) = zip(self.shape, self.strides, strict=True)
        starts = [self.offset, *(stride for size, stride in outer if not dims.same(size, 1))]
        is_contiguous = dims.same(length, 1) or dims.same(step, 1)
        return is_contiguous and all(
            dims.always_multiple(start * self.dtype.itemsize, ALIGNMENT) for start in starts
        )

    def is_same_memory(self, other: StridedView) -> bool:
        """Whether each element lies where the other view's does, in every run."""
        if self.buffer is not other.buffer or not dims.same_shape(self.shape, other.shape):
            return False
        _, (mine, theirs) = coalesce_axes(self.shape, [self.strides, other.strides])
        return dims.same_shape((self.offset, *mine), (other.offset, *theirs))

    def permute(self, axes: Sequence[int]) -> StridedView:
        return replace(
            self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes)
        )

    def transposed(self) -> StridedView:
        """Returns the view with its last two axes swapped."""
        rank = len(self.shape)
        return self.permute((*range(rank - 2), rank - 1, rank - 2))

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> StridedView:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Sequence[Dim]) -> StridedView:
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(*[0] * (len(shape) - len(kept)), *kept))

    def reshape(self, shape: Sequence[Dim]) -> StridedView | None:
        """Returns the reshaped view, or None if that needs a copy."""
        if self.is_dense:
            return replace(self, shape=tuple(shape), strides=dense_strides(shape))
        run_sizes, (run_strides,) = coalesce_axes(self.shape, [self.strides])
        runs = list(zip(run_sizes, run_strides, strict=True))
        strides: list[Dim] = []
        taken: Dim = 1  # of the innermost run that is left
        for size in reversed(shape):
            strides.append(runs[-1][1] * taken if runs else 0)
            taken = taken * size
            if runs and dims.same(taken, runs[-1][0]):
                runs.pop()
                taken = 1
        return None if runs else replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))


def dense_layout(tensor: Tensor, order: AxisOrder | None = None) -> StridedView:
    """Returns the strides that a tensor would have in that axis order, as a view with no memory behind it."""
    return StridedView.whole(Buffer(0), tensor.dtype, tensor.shape, order)


def c_order(rank: int) -> AxisOrder:
    return tuple(range(rank))


def channels_last(rank: int) -> AxisOrder:
    """Returns the NHWC axis order for an [N, C, ...] tensor."""
    return (0, *range(2, rank), 1) if rank > 2 else c_order(rank)


def _stride_magnitude(stride: Dim) -> int:
    """Returns an upper bound of a stride's magnitude, to sort strides without recording a guard."""
    return max(dims.upper_bound(stride), dims.upper_bound(-stride))


def dense_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def coalesce_axes(shape: Sequence[Dim], strides: Sequence[Shape]) -> tuple[list[Dim], list[list[Dim]]]:
    """Drops axes of size 1, and merges neighbours that are contiguous in every set of strides."""
    sizes: list[Dim] = []
    merged: list[list[Dim]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if dims.same(size, 1):
            continue
        pairs = list(zip(merged, strides, strict=True))
        if sizes and all(dims.same(kept[-1], each[axis] * size) for kept, each in pairs):
            size = size * sizes.pop()
            for kept in merged:
                kept.pop()
        sizes.append(size)
        for kept, each in pairs:
            kept.append(each[axis])
    return sizes, merged
