"""Operators that read or rearrange shapes. Most vanish when a plan is made."""

import itertools
from collections.abc import Sequence

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.registry import operator
from gpurt.prims import Tensor


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return p.sizes(x.shape[start:end])


@operator("Size")
def size(x: Tensor) -> Tensor:
    return p.sizes(x.size)


def _in_terms_of(known: dims.Shape, wanted: Sequence[Dim]) -> list[Dim]:
    """Replaces each symbolic size with the one in `known` that has its value, under a guard.

    The dynamo exporter recomputes sizes by simplified formulas. With two formulas for one size, a view that
    keeps an axis looks like one that needs a copy.
    """

    def is_unmatched(size: Dim, others: Sequence[Dim]) -> bool:
        return isinstance(size, dims.Sym) and not any(dims.same(size, other) for other in others)

    unmatched = {dims.traced_value(size): size for size in known if is_unmatched(size, wanted)}
    sizes = []
    for size in wanted:
        twin = unmatched.get(dims.traced_value(size), size) if is_unmatched(size, known) else size
        sizes.append(twin if twin == size else size)  # the comparison records the guard
    return sizes


@operator("Reshape", since=5)
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = _in_terms_of(x.shape, p.known_dims(shape))
    problem = f"cannot reshape {dims.show(x.shape)} to {dims.show(wanted)}"
    for axis, extent in enumerate(wanted):
        p.expect(extent >= -1, problem)
        if not allowzero and extent == 0:
            p.expect(axis < x.rank, problem)
            wanted[axis] = x.shape[axis]
    if -1 in wanted:
        unknown = wanted.index(-1)
        others = wanted[:unknown] + wanted[unknown + 1 :]
        p.expect(all(extent >= 0 for extent in others), problem)
        sizes = x.shape
        if 0 in others:  # any size would do, so take the one that a batch that is not empty would give
            sizes, others = tuple(filter(None, sizes)), list(filter(None, others))
        wanted[unknown] = dims.product(sizes) // dims.product(others)
    return p.reshape(x, wanted)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    p.expect(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return p.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    named = {p.normal_axis(axis, x.rank) for axis in axes}  # onnxruntime lets one repeat
    dropped = named or {axis for axis, extent in enumerate(x.shape) if extent == 1}
    p.expect(
        all(x.shape[axis] == 1 for axis in dropped), f"cannot squeeze {list(axes)} of {dims.show(x.shape)}"
    )
    return p.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


@operator("Squeeze", since=13)
def squeeze_by_input(x: Tensor, axes: Tensor | None = None) -> Tensor:
    return squeeze(x, axes=() if axes is None else p.known_ints(axes))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    extents = list(x.shape)
    for axis in sorted(p.normal_axes(axes, x.rank + len(axes))):
        extents.insert(axis, 1)
    return p.reshape(x, extents)


@operator("Unsqueeze", since=13)
def unsqueeze_by_input(x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze(x, axes=p.known_ints(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return p.permute(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand", since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    extents = p.known_dims(shape)
    p.expect(all(extent >= 0 for extent in extents), f"the shape {dims.show(extents)} has a negative size")
    return p.broadcast(x, p.broadcast_shapes(x.shape, extents))


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = p.known_dims(repeats)
    fits = len(counts) == x.rank and all(count >= 0 for count in counts)
    p.expect(fits, f"cannot repeat {dims.show(x.shape)} by {dims.show(counts)}")
    spaced = p.reshape(x, [each for extent in x.shape for each in (1, extent)])
    repeated = p.broadcast(spaced, [each for pair in zip(counts, x.shape, strict=True) for each in pair])
    return p.reshape(repeated, [count * extent for count, extent in zip(counts, x.shape, strict=True)])


@operator("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return p.concat(parts, axis)


@operator("Split", since=2)
def split(
    x: Tensor, *, axis: int = 0, split: Sequence[Dim] = (), used_outputs: Sequence[bool]
) -> tuple[Tensor, ...]:
    length, parts = x.shape[p.normal_axis(axis, x.rank)], len(used_outputs)
    extents = list(split) or [length // parts] * parts
    fits = len(extents) == parts and all(extent >= 0 for extent in extents) and sum(extents) == length
    p.expect(
        fits, f"cannot split axis {axis} of {dims.show(x.shape)} into {parts} parts of {dims.show(extents)}"
    )
    starts = itertools.accumulate(extents[:-1], initial=0)
    return tuple(p.narrow(x, axis, start, extent) for start, extent in zip(starts, extents, strict=True))


@operator("Split", since=13)
def split_by_input(
    x: Tensor,
    extents: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    lengths = [] if extents is None else p.known_dims(extents)
    if num_outputs is not None:
        p.expect(extents is None and num_outputs > 0, "give either the sizes or a positive num_outputs")
        p.expect(num_outputs == len(used_outputs), f"num_outputs is {num_outputs}, not {len(used_outputs)}")
        length = x.shape[p.normal_axis(axis, x.rank)]
        part = (length + num_outputs - 1) // num_outputs
        lengths = [part] * (num_outputs - 1) + [length - part * (num_outputs - 1)]
    return split(x, axis=axis, split=lengths, used_outputs=used_outputs)
