"""Pattern matchers for rewrite rules. They see through folded constants, so static shapes match too."""

import math
from collections.abc import Hashable, Iterator

import ml_dtypes

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import DType, NDArray
from gpurt.prims import LazyConstant, Node, Primitive, Tensor

# How far a rule follows an expression. The patterns are shallower, and the work stays bounded on any graph.
MAX_DEPTH = 8

_PURE = {*p.ELEMENTWISE, p.RESHAPE, p.PERMUTE, p.SLICE, p.BROADCAST, p.REDUCE, p.CONCAT, p.GATHER, p.IOTA}


def kind_of(maker: Node | LazyConstant) -> Primitive | str | None:
    """Returns a node's primitive or, for an elementwise map, the name of its scalar operation."""
    return maker.attributes["op"] if maker.primitive is p.MAP else maker.primitive


def operands_if(x: Tensor, kind: Primitive | str) -> list[Tensor]:
    """Returns the operands that `x` was computed from if `kind` made it, and otherwise an empty list."""
    maker = x.node or x.constant
    if maker is None or kind_of(maker) != kind:
        return []
    return [each for each in maker.inputs if each is not None]


def commuted_operands(x: Tensor, op: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the two operands of `x` in both orders, if the commutative `op` made it."""
    if pair := operands_if(x, op):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def part_under_slice(x: Tensor, *, axis: int, start: Dim, count: Dim, step: int) -> tuple[Tensor, Dim] | None:
    """Returns the input of the concat `x` that holds all of a slice, and the slice's start in it, or None."""
    joining = x.made_by(p.CONCAT)
    if joining is None or joining[1]["axis"] != axis or step != 1:
        return None
    for part in operands_if(x, p.CONCAT):
        if dims.upper_bound(-start) <= 0 and dims.upper_bound(start + count - part.shape[axis]) <= 0:
            return part, start
        start = start - part.shape[axis]
    return None


def scalar_value(x: Tensor) -> float | None:
    """Returns the value of a constant scalar, which may be broadcast, or None."""
    value = _scalar_array(x)
    return None if value is None else float(value.item())


def _scalar_array(x: Tensor) -> NDArray | None:
    while source := operands_if(x, p.BROADCAST) or operands_if(x, p.RESHAPE):
        (x,) = source
    if x.constant is None or x.size != 1 or x.dtype not in dtypes.ARITHMETIC:
        return None
    return x.constant.evaluate()


def is_about(value: float, wanted: float, dtype: DType) -> bool:
    """Whether two numbers differ by no more than a few roundings to `dtype`."""
    return math.isclose(value, wanted, rel_tol=2 * float(ml_dtypes.finfo(dtype).eps))


def cast_from(x: Tensor) -> Tensor | None:
    """Returns the operand if `x` is a cast from one float type to another."""
    source = operands_if(x, p.CAST)
    return source[0] if source and {x.dtype, source[0].dtype} <= dtypes.FLOATS else None


def unwidened(x: Tensor) -> Tensor:
    """Returns `x` as it was before any casts to wider float types."""
    while (source := cast_from(x)) is not None and source.dtype.itemsize < x.dtype.itemsize:
        x = source
    return x


def scaled(x: Tensor) -> tuple[Tensor, float] | None:
    """Returns the operand and the factor if `x` is a multiplication or division by a nonzero number."""
    pairs = [(source, scalar_value(factor)) for source, factor in commuted_operands(x, "multiply")]
    if (pair := operands_if(x, "divide")) and (divisor := scalar_value(pair[1])):
        pairs = [(pair[0], 1 / divisor)]
    for source, factor in pairs:
        if factor and math.isfinite(factor) and dims.same_shape(source.shape, x.shape):
            return source, factor
    return None


class ValueNumbers:
    """Value numbering: equal computations get equal numbers, looking `MAX_DEPTH` nodes back."""

    def __init__(self) -> None:
        self._by_form: dict[Hashable, int] = {}
        self._known: dict[tuple[Tensor, int], int] = {}

    def of(self, x: Tensor, depth: int = MAX_DEPTH) -> int:
        """Returns the tensor's value number."""
        if (x, depth) not in self._known:
            form = x.dtype, repr(x.shape), self._form(x, depth)
            self._known[x, depth] = self._by_form.setdefault(form, len(self._by_form))
        return self._known[x, depth]

    def _form(self, x: Tensor, depth: int) -> Hashable:
        """Returns a hashable key of how `x` is computed."""
        if x.constant is not None:
            return x.constant.key if (value := _scalar_array(x)) is None else value.tobytes()
        if x.host is not None:
            return repr(x.host.tolist())
        if x.node is None or x.node.primitive not in _PURE or not depth:
            return x
        sources = (self.of(each, depth - 1) for each in x.node.operands)
        return x.node.primitive, repr(x.node.attributes), *sources


def is_same_computation(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are computed the same way. Exporters often repeat a computation for each use."""
    numbers = ValueNumbers()
    return a is b or (dims.same_shape(a.shape, b.shape) and numbers.of(a) == numbers.of(b))


def same_rows(x: Tensor) -> Tensor:
    """Returns `x` as it was before any float casts, and any reshapes that keep the last axis."""
    while True:
        source = p.unreshaped(x) if (uncast := cast_from(x)) is None else uncast
        if source is x or not dims.same_shape(source.shape[-1:], x.shape[-1:]):
            return x
        x = source
