"""Elementwise primitives. Their operands broadcast, and chains of them fuse into one kernel on CUDA."""

from gpurt import dims, dtypes
from gpurt.dims import Dim, Sym
from gpurt.dtypes import BOOL, DType
from gpurt.errors import InvalidArgument
from gpurt.prims.checks import broadcast_shapes, common_type, expect_type
from gpurt.prims.core import CAST, MAP, REQUIRE, WHERE
from gpurt.prims.scalars import SCALARS
from gpurt.prims.tape import apply, literal, sizes
from gpurt.prims.tensor import Operand, Tensor
from gpurt.prims.views import broadcast

_CASTABLE = dtypes.ARITHMETIC | dtypes.NARROW


def scalar(value: float | Dim, dtype: DType) -> Tensor:
    """Returns a 0-d tensor that holds a number or a symbolic size."""
    if isinstance(value, Sym):
        return cast(sizes(value), dtype)
    try:
        return literal(value, dtype)
    except (OverflowError, ValueError):
        raise InvalidArgument(f"{dtype} cannot hold {value}") from None


def full(shape: dims.Shape, value: float | Dim, dtype: DType) -> Tensor:
    return broadcast(scalar(value, dtype), shape)


def _as_tensors(*operands: Operand) -> list[Tensor]:
    """Converts plain numbers among the operands to tensors of the other operands' dtype."""
    dtype = common_type(operand for operand in operands if isinstance(operand, Tensor))
    return [operand if isinstance(operand, Tensor) else scalar(operand, dtype) for operand in operands]


def elementwise(op: str, *operands: Operand) -> Tensor:
    """Applies the scalar operation named `op` in `SCALARS`, with broadcasting."""
    tensors = _as_tensors(*operands)
    expect_type("an operand", tensors[0], SCALARS[op].types)
    dtype = BOOL if SCALARS[op].returns_bool else tensors[0].dtype
    return apply(MAP, tensors, (dtype, broadcast_shapes(*(tensor.shape for tensor in tensors))), op=op)


Tensor.elementwise = elementwise


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Casts `x` as C does. A plan may skip a cast to half precision and pass on the unrounded value."""
    if x.dtype == dtype:
        return x
    if not {x.dtype, dtype} <= _CASTABLE:
        raise InvalidArgument(f"it takes real numbers, not {dtype if x.dtype in _CASTABLE else x.dtype}")
    return apply(CAST, [x], (dtype, x.shape), dtype=dtype)


def round_to(x: Tensor, dtype: DType) -> Tensor:
    """Like `cast`, but never skipped. From a half-precision type to itself, it drops excess precision."""
    if dtype not in dtypes.HALVES or x.dtype not in _CASTABLE:
        return cast(x, dtype)
    return apply(CAST, [x], (dtype, x.shape), dtype=dtype, rounds=True)


def widen(x: Tensor) -> Tensor:
    """Casts half precision to float32, for formulas of several steps. Other dtypes are unchanged."""
    return cast(x, dtypes.widened(x.dtype))


def unwidened(x: Tensor, dtype: DType) -> Tensor:
    """Returns the constant of this dtype that `x` was cast from, or else `x`."""
    casting = x.constant and x.made_by(CAST)
    return casting[0] if casting and casting[0].dtype == dtype else x


def where(condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
    expect_type("the condition", condition, BOOL)
    tensors = [condition, *_as_tensors(chosen, other)]
    return apply(WHERE, tensors, (tensors[1].dtype, broadcast_shapes(*(tensor.shape for tensor in tensors))))


def require(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """Passes the integers `x` through, and fails the run with `message` where `condition` is false.

    A GPU reports the failure only when the run ends, and continues with 0 until then.
    """
    return apply(
        REQUIRE, [x, condition], (x.dtype, broadcast_shapes(x.shape, condition.shape)), message=message
    )


def equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("equal", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("minimum", a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    return elementwise("sigmoid", x)
