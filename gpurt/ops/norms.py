"""Layer and RMS norms. Statistics are float32 or wider, whatever `stash_type` allows."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import DType
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor

# onnxruntime passes over any other `stash_type`, and some exporters write 0.
_STASH_TYPES = {dtypes.to_onnx(dtype): dtype for dtype in dtypes.FLOATS}


def _normalize(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float, *, center: bool, dtype: DType
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises over `axis` and all later axes. Returns the result, the mean and the inverse deviation."""
    axis = p.normal_axis(axis, x.rank)
    outer, inner = x.shape[:axis], x.shape[axis:]
    length = dims.product(inner)
    rows = p.reshape(x, (*outer, length))
    if all(affine.rank <= len(inner) for affine in (scale, bias) if affine is not None):

        def vector(affine: Tensor) -> Tensor:
            return p.reshape(p.broadcast(affine, inner), (length,))

        shift = None if bias is None else vector(bias)
        y = p.reshape(
            p.normalize(rows, vector(scale), shift, epsilon=epsilon, center=center, dtype=dtype), x.shape
        )
    else:  # the scale or the bias may differ from row to row
        wide = dtypes.widened(x.dtype)
        y = p.reshape(p.normalize(rows, None, None, epsilon=epsilon, center=center, dtype=wide), x.shape)
        y = y * p.broadcast(p.cast(scale, wide), x.shape)
        y = p.cast(y if bias is None else y + p.broadcast(p.cast(bias, wide), x.shape), dtype)
    kept = (*outer, *[1] * len(inner))
    inverse = p.inverse_deviation(rows, epsilon=epsilon, center=center)
    return y, p.reshape(p.mean(rows, [-1]), kept), p.reshape(inverse, kept)


# onnxruntime has it in every opset, ONNX from 17.
@operator("LayerNormalization", allows_unknown_attributes=True)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, inverse = _normalize(x, scale, bias, axis, epsilon, center=True, dtype=x.dtype)
    stash = _STASH_TYPES.get(stash_type, dtypes.FLOAT32)
    return y, p.cast(mean, stash), p.cast(inverse, stash)


@operator("SimplifiedLayerNormalization", allows_unknown_attributes=True)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    y, _, inverse = _normalize(x, scale, None, axis, epsilon, center=False, dtype=scale.dtype)
    return y, p.cast(inverse, _STASH_TYPES.get(stash_type, dtypes.FLOAT32))


@operator("RMSNormalization", since=23)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return _normalize(x, scale, None, axis, epsilon, center=False, dtype=scale.dtype)[0]


def _skip_normalize(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    center: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalises `x + skip + bias`. Returns the result, the mean, the inverse deviation and that sum."""
    dtype = p.common_type(tensor for tensor in (x, skip, gamma, beta, bias) if tensor is not None)
    p.expect_rank("the input", x, 2, 3)
    p.expect_shape("skip", skip, x.shape, (1, *x.shape[-2:])[-x.rank :], x.shape[-2:])
    for name, vector in (("gamma", gamma), ("beta", beta), ("bias", bias)):
        if vector is not None:
            p.expect_shape(name, vector, x.shape[-1:])
    # The sum is normalised before it is rounded: it may be beyond the range of float16.
    total = p.widen(x) + p.widen(skip)
    total = total if bias is None else total + p.widen(bias)
    y, mean, inverse = _normalize(total, gamma, beta, -1, epsilon, center=center, dtype=dtype)
    mean = p.cast(mean, dtypes.FLOAT32) if center else p.full(mean.shape, 0, dtypes.FLOAT32)
    return y, mean, p.cast(inverse, dtypes.FLOAT32), p.cast(total, dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    return _skip_normalize(x, skip, gamma, None, bias, epsilon, center=False)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    return _skip_normalize(x, skip, gamma, beta, bias, epsilon, center=True)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return _lp_normalize(x, axis, p)


def _lp_normalize(x: Tensor, axis: int, order: int) -> Tensor:
    p.expect(order in (1, 2), f"p must be 1 or 2, not {order}")
    is_row = p.normal_axis(axis, x.rank) == x.rank - 1 and dims.is_static(x.shape[-1]) and x.shape[-1] > 0
    if order == 2 and is_row and x.dtype == dtypes.FLOAT16:
        # One RMS norm. No float16 row but zeros has a mean square anywhere near this epsilon.
        scale = p.full(x.shape[-1:], int(x.shape[-1]) ** -0.5, dtypes.FLOAT32)
        return p.normalize(x, scale, None, epsilon=1e-37, center=False, dtype=x.dtype)
    wide = p.widen(x)
    length = (
        p.reduce("sum", abs(wide), [axis]) if order == 1 else p.sqrt(p.reduce("sum", wide * wide, [axis]))
    )
    return p.cast(p.where(p.equal(length, 0), 0, wide / length), x.dtype)
