"""What rules ask about a tensor. They see through folded constants, so fixed sizes match as symbols do."""

import math
from collections.abc import Iterator

import ml_dtypes

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import DType
from gpurt.prims import Node, Primitive, Recipe, Tensor

# How far a rule follows an expression. The patterns are shallower, and the work stays bounded on any graph.
MAX_DEPTH = 8

_PURE = {*p.ELEMENTWISE, p.RESHAPE, p.PERMUTE, p.SLICE, p.BROADCAST, p.REDUCE, p.CONCAT, p.GATHER, p.IOTA}


def kind_of(maker: Node | Recipe) -> Primitive | str | None:
    """The primitive or, for a map, its scalar operation."""
    return maker.attributes["op"] if maker.primitive is p.MAP else maker.primitive


def operands(x: Tensor, kind: Primitive | str) -> list[Tensor]:
    """What `x` is made from, if `kind` made it. Otherwise nothing."""
    maker = x.node or x.constant
    if maker is None or kind_of(maker) != kind:
        return []
    return [each for each in maker.inputs if each is not None]


def either_way(x: Tensor, op: str) -> Iterator[tuple[Tensor, Tensor]]:
    """The operands of an operation that commutes, in both orders."""
    if pair := operands(x, op):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def number(x: Tensor) -> float | None:
    """The one value of a constant scalar, which may be broadcast."""
    while source := operands(x, p.BROADCAST) or operands(x, p.RESHAPE):
        (x,) = source
    if x.constant is None or x.size != 1 or x.dtype not in dtypes.ARITHMETIC:
        return None
    return float(x.constant.evaluate().item())


def is_about(value: float, wanted: float, dtype: DType) -> bool:
    """Whether they differ by no more than a few roundings to `dtype`."""
    return math.isclose(value, wanted, rel_tol=2 * float(ml_dtypes.finfo(dtype).eps))


def cast_from(x: Tensor) -> Tensor | None:
    """The operand, if `x` is a cast from one float type to another."""
    source = operands(x, p.CAST)
    return source[0] if source and {x.dtype, source[0].dtype} <= dtypes.FLOATS else None


def unwidened(x: Tensor) -> Tensor:
    """The same values, before any cast to a wider float type."""
    while (source := cast_from(x)) is not None and source.dtype.itemsize < x.dtype.itemsize:
        x = source
    return x


def scaled(x: Tensor) -> tuple[Tensor, float] | None:
    """The tensor and the factor, if `x` is one multiplied or divided by a finite number other than 0."""
    pairs = [(source, number(factor)) for source, factor in either_way(x, "multiply")]
    if (pair := operands(x, "divide")) and (divisor := number(pair[1])):
        pairs = [(pair[0], 1 / divisor)]
    for source, factor in pairs:
        if factor and math.isfinite(factor) and dims.same_shape(source.shape, x.shape):
            return source, factor
    return None


def alike(a: Tensor, b: Tensor, depth: int = MAX_DEPTH) -> bool:
    """Whether the two are the same computation. Exporters often write one out again for each use."""
    if a is b:
        return True
    if a.dtype != b.dtype or not dims.same_shape(a.shape, b.shape):
        return False
    if a.constant is not None and b.constant is not None:
        return a.constant.key == b.constant.key or (number(a) is not None and number(a) == number(b))
    if a.host is not None and b.host is not None:
        return dims.same_shape(tuple(a.host.flat), tuple(b.host.flat))
    if a.node is None or b.node is None or a.node.primitive not in _PURE or not depth:
        return False
    forms = {repr((node.primitive, node.attributes, len(node.inputs))) for node in (a.node, b.node)}
    pairs = zip(a.node.operands, b.node.operands, strict=True)
    return len(forms) == 1 and all(alike(*pair, depth - 1) for pair in pairs)


def same_rows(x: Tensor) -> Tensor:
    """Before any casts, and any reshapes that leave the last axis alone."""
    while True:
        source = p.unreshaped(x) if (uncast := cast_from(x)) is None else uncast
        if source is x or not dims.same_shape(source.shape[-1:], x.shape[-1:]):
            return x
        x = source
