"""Operators that write to chosen positions of a copy."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT64, INT64
from gpurt.ops import integers
from gpurt.ops.indexing import index_columns
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.generic import coordinates_along, flat_index
from gpurt.prims.scatter import scatter_rows

_OPS = {"none": None, "add": "sum", "mul": "product", "max": "max", "min": "min"}


def _scatter(x: Tensor, rows: Tensor, updates: Tensor, leading: int, reduction: str) -> Tensor:
    """Scatters `updates` to flat rows of `x`, with one of ONNX's reductions."""
    if reduction == "mean":
        return _scatter_mean(x, rows, updates, leading)
    p.expect(reduction in _OPS, f"reduction must be {', '.join(_OPS)} or mean, not {reduction!r}")
    return scatter_rows(x, rows, updates, leading=leading, op=_OPS[reduction])


def _scatter_mean(x: Tensor, rows: Tensor, updates: Tensor, leading: int) -> Tensor:
    dtype = p.common_type([x, updates])
    p.expect_type("the data", x, dtypes.NUMBERS)
    p.expect_shape("the updates", updates, (*rows.shape, *x.shape[leading:]))
    unit_row = [1] * (x.rank - leading)

    def total(old: Tensor, new: Tensor) -> Tensor:
        return scatter_rows(old, rows, new, leading=leading, op="sum")

    wide = FLOAT64 if dtype in dtypes.FLOATS else integers.widest(dtype)
    counts = total(
        p.full((*x.shape[:leading], *unit_row), 1, wide), p.full((*rows.shape, *unit_row), 1, wide)
    )
    x, updates = p.cast(x, wide), p.cast(updates, wide)
    if dtype in dtypes.FLOATS:
        return p.cast(total(x, updates) / counts, dtype)
    shares = p.gather(p.reshape(counts, (counts.size, *unit_row)), rows)
    rest = total(p.elementwise("remainder", x, counts), p.elementwise("remainder", updates, shares))
    whole, _ = integers.divmod_of_sum(total(x / counts, updates / shares), rest, counts)
    return p.cast(whole, dtype)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    p.expect_rank("the indices", indices, x.rank)
    return _scatter(x, flat_index(coordinates_along(indices, axis), x.shape), updates, x.rank, reduction)


@operator("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    p.expect(
        indices.rank > 0 and indices.shape[-1] <= x.rank,
        f"indices of shape {dims.show(indices.shape)} do not fit data of shape {dims.show(x.shape)}",
    )
    columns = index_columns(indices)
    rows = flat_index(columns, x.shape) if columns else p.full(indices.shape[:-1], 0, INT64)
    return _scatter(x, rows, updates, len(columns), reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    p.expect(mode in ("linear", "circular"), f"mode must be linear or circular, not {mode!r}")
    axis = p.normal_axis(axis, cache.rank)
    p.expect(axis > 0, "axis must not be the batch axis")
    p.expect_rank("the update", update, cache.rank)
    outer, capacity, length = cache.shape[:axis], cache.shape[axis], update.shape[axis]
    p.expect(length <= capacity, f"the update {dims.show(update.shape)} is longer than the cache")
    positions = p.iota(length)
    line_starts = p.reshape(p.iota(dims.product(outer)), (*outer, 1)) * capacity
    if write_indices is None or length == 0:
        return scatter_rows(cache, line_starts + positions, update, leading=axis + 1, distinct=True)

    p.expect_type("write_indices", write_indices, INT64)
    p.expect_shape("write_indices", write_indices, outer[:1])
    first = p.reshape(write_indices, (outer[0], *[1] * axis))
    if mode == "circular":
        positions = p.elementwise("modulo", first, capacity) + positions
        rows = line_starts + p.elementwise("modulo", positions, capacity)
    else:
        fits = (first >= 0) & (first <= capacity - length)
        first = p.require(first, fits, "a write index puts the update outside the cache")
        rows = p.where(fits, line_starts + first + positions, -1)
    return scatter_rows(cache, rows, update, leading=axis + 1, distinct=True)
