"""What rules ask about a tensor. They see through folded constants, so fixed sizes match as symbols do."""

import math
from collections.abc import Hashable, Iterator

import ml_dtypes

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import DType, NDArray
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
    value = _scalar(x)
    return None if value is None else float(value.item())


def _scalar(x: Tensor) -> NDArray | None:
    while source := operands(x, p.BROADCAST) or operands(x, p.RESHAPE):
        (x,) = source
    if x.constant is None or x.size != 1 or x.dtype not in dtypes.ARITHMETIC:
        return None
    return x.constant.evaluate()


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


class ValueNumbers:
    """Numbers tensors so that the same computation gets the same number, looking MAX_DEPTH nodes back."""

    def __init__(self) -> None:
        self._by_form: dict[Hashable, int] = {}
        self._known: dict[tuple[Tensor, int], int] = {}

    def of(self, x: Tensor, depth: int = MAX_DEPTH) -> int:
        if (x, depth) not in self._known:
            form = x.dtype, repr(x.shape), self._form(x, depth)
            self._known[x, depth] = self._by_form.setdefault(form, len(self._by_form))
        return self._known[x, depth]

    def _form(self, x: Tensor, depth: int) -> Hashable:
        if x.constant is not None:
            return x.constant.key if (value := _scalar(x)) is None else value.tobytes()
        if x.host is not None:
            return repr(x.host.tolist())
        if x.node is None or x.node.primitive not in _PURE or not depth:
            return x
        sources = (self.of(each, depth - 1) for each in x.node.operands)
        return x.node.primitive, repr(x.node.attributes), *sources


def alike(a: Tensor, b: Tensor) -> bool:
    """Whether the two are the same computation. Exporters often write one out again for each use."""
    numbers = ValueNumbers()
    return a is b or (dims.same_shape(a.shape, b.shape) and numbers.of(a) == numbers.of(b))


def same_rows(x: Tensor) -> Tensor:
    """Before any casts, and any reshapes that leave the last axis alone."""
    while True:
        source = p.unreshaped(x) if (uncast := cast_from(x)) is None else uncast
        if source is x or not dims.same_shape(source.shape[-1:], x.shape[-1:]):
            return x
        x = source
