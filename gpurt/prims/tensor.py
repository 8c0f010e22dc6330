"""The traced IR: tensors, the nodes that connect them, primitives, and lazy constants."""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gpurt import dims
from gpurt.dims import Dim, Shape
from gpurt.dtypes import DType, NDArray
from gpurt.forking import delaying_forks
from gpurt.prims.node_errors import NODE_ERRORS, error_for_node

TensorType: TypeAlias = tuple[DType, Shape]
Operand: TypeAlias = "Tensor | float | Dim"

# Constants up to this size keep their value. Larger ones are computed when a backend asks, and only it
# holds the result.
MAX_EAGER_ELEMENTS = 1024


@dataclass(frozen=True, eq=False)
class Primitive:
    """A basic operation of the IR, with its reference implementation in numpy."""

    name: str
    # The reference implementation. It takes the attributes as keywords, and returns an array or a tuple.
    # None where the decomposition is the best that numpy can do.
    reference: Callable[..., Any] | None
    # A view's result shares its operand's memory. Every other result is fresh.
    is_view: bool = False
    # The same on object arrays of `Dim`s. It may return None for a case that it does not cover.
    symbolic: Callable[..., Any] | None = None
    # Traces the same operation in simpler primitives, for a backend that declines this one.
    decomposition: Callable[..., Any] | None = None
    # Result index to operand index, for results that can be made by updating that operand in place.
    # `reference` gets the results for which it should do so as the keyword `in_place`.
    updates: Mapping[int, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name


class LazyConstant:
    """A constant that is computed on demand: a model weight, a literal, or a primitive on other constants."""

    def __init__(
        self,
        identity: bytes,
        value: NDArray | None = None,
        primitive: Primitive | None = None,
        inputs: tuple[Tensor | None, ...] = (),
        attributes: Mapping[str, Any] | None = None,
        content: bytes | memoryview = b"",  # the rest of the identity, which is hashed without a copy
    ) -> None:
        digest = hashlib.blake2b(identity, digest_size=16)
        digest.update(content)
        self.key = digest.digest()  # equal keys mean equal values, so plans share weights by key
        self.value = value
        self.primitive = primitive
        self.inputs = inputs
        self.attributes = attributes or {}
        self.origin = ""  # the node to blame, if it is computed after that node was traced
        # The last result, while something else keeps it, so that constants made from this one share it.
        self._computed: Callable[[], NDArray | None] = lambda: None

    def evaluate(self) -> NDArray:
        """Computes the value, which may be a strided view of a model's weight and must not be written to."""
        if self.value is not None:
            return self.value
        constants: dict[bytes, LazyConstant] = {}
        values: dict[bytes, NDArray] = {}
        pending = [self]
        while pending:
            constant = pending.pop()
            if (value := constant._computed()) is not None:
                values[constant.key] = value
            elif constant.key not in constants:
                constants[constant.key] = constant
                pending += constant._dependencies
        sources = {key: [each.key for each in constant._dependencies] for key, constant in constants.items()}
        readers = Counter(key for keys in sources.values() for key in keys)
        for key in TopologicalSorter(sources).static_order():
            if key not in values:
                values[key] = constants[key]._compute(values)
                constants[key]._computed = weakref.ref(values[key])
            for source in sources.get(key, ()):
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        return values[self.key]

    @property
    def _dependencies(self) -> list[LazyConstant]:
        inputs = self.inputs if self.value is None else ()
        return [each.constant for each in inputs if each is not None and each.constant is not None]

    def _compute(self, values: Mapping[bytes, NDArray]) -> NDArray:
        """Applies this constant's own primitive, looking up its inputs in `values` by key."""
        if self.value is not None:
            return self.value
        assert self.primitive is not None and self.primitive.reference is not None
        operands = [
            None if each is None or each.constant is None else values[each.constant.key]
            for each in self.inputs
        ]
        try:
            with np.errstate(all="ignore"):
                return np.asarray(delaying_forks(self.primitive.reference, *operands, **self.attributes))
        except NODE_ERRORS as fault:
            raise error_for_node(self.origin, fault) if self.origin else fault  # noqa: B904


@dataclass(eq=False)
class Node:
    """One application of a primitive in a trace."""

    primitive: Primitive
    inputs: tuple[Tensor | None, ...]
    attributes: Mapping[str, Any]
    origin: str  # the ONNX node that it came from, for messages
    outputs: tuple[Tensor, ...] = ()
    replaced: tuple[str, ...] = ()  # the origins of the nodes that it replaced in a rewrite

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]


def unlink_nodes(nodes: Iterable[Node]) -> None:
    """Clears the nodes' inputs and outputs, so that their weights are freed without the garbage collector."""
    for node in nodes:
        node.inputs = node.outputs = ()


@dataclass(eq=False, repr=False)
class Tensor:
    """A value in a trace: a constant, a host value (sizes, as an object array of `Dim`s), or run-time data.

    Data is the result of `node`, or else an input of the plan.
    """

    dtype: DType
    shape: Shape
    constant: LazyConstant | None = None
    host: NDArray | None = None
    node: Node | None = None

    # What `a + b` and the other operators call. Tracing is built on this class, so `pointwise.py` sets it.
    elementwise: ClassVar[Callable[..., Tensor]]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def origin(self) -> str:
        """The ONNX node that produced this tensor, for messages."""
        maker = self.node or self.constant
        return (maker and maker.origin) or f"the tensor {self!r}"

    def made_by(self, primitive: Primitive) -> tuple[Tensor, Mapping[str, Any]] | None:
        """Returns the producer's first operand and attributes, if it is `primitive`, even when folded."""
        maker = self.node or self.constant
        if maker is None or maker.primitive is not primitive or maker.inputs[0] is None:
            return None
        return maker.inputs[0], maker.attributes

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("divide", other, self)

    def __neg__(self) -> Tensor:
        return Tensor.elementwise("negate", self)

    def __abs__(self) -> Tensor:
        return Tensor.elementwise("abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("less_equal", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return Tensor.elementwise("or", self, other)

    def __invert__(self) -> Tensor:
        return Tensor.elementwise("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while it is traced")
