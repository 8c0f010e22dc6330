"""`com.microsoft` operators that are ONNX's own in another form, mostly from before ONNX had them."""

from collections.abc import Sequence

from gpurt import dims
from gpurt import prims as p
from gpurt.dtypes import INT16, INT32
from gpurt.ops.data_dependent import unique
from gpurt.ops.generators import range_
from gpurt.ops.linear import matmul
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.shapes import unsqueeze_by_input
from gpurt.ops.spatial.convolutions import conv_transpose
from gpurt.ops.spatial.padding import pad
from gpurt.ops.spatial.pools import max_pool
from gpurt.ops.spatial.warping import grid_sample
from gpurt.ops.spatial.windows import to_channels_first, to_channels_last
from gpurt.prims import Tensor

operator("ExpandDims", domain=MICROSOFT)(unsqueeze_by_input)
operator("GridSample", domain=MICROSOFT)(grid_sample)
operator("Pad", domain=MICROSOFT)(pad)


@operator("Range", domain=MICROSOFT)
def range_with_default_step(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return range_(start, limit, p.scalar(1, start.dtype) if delta is None else delta)


@operator("Unique", domain=MICROSOFT)
def unique_in_order(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    p.expect_rank("the input", x, 1)
    values, _, inverse, counts = unique(x, sorted=0)
    return values, inverse, counts


@operator("MatMulInteger16", domain=MICROSOFT)
def matmul_integer16(a: Tensor, b: Tensor) -> Tensor:
    p.expect_type("A", a, INT16)
    p.expect_type("B", b, INT16)
    return matmul(p.cast(a, INT32), p.cast(b, INT32))


@operator("UnfoldTensor", domain=MICROSOFT)
def unfold_tensor(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    """Extracts sliding windows along `dim`, as `torch.Tensor.unfold` does. They make a new last axis."""
    axis = p.normal_axis(dim, x.rank)
    fits = step > 0 and 0 < size <= x.shape[axis]
    p.expect(fits, f"windows of {size} with a step of {step} do not fit the shape {dims.show(x.shape)}")
    starts = p.iota((x.shape[axis] - size) // step + 1, 0, 2) * step
    windows = p.gather(x, starts + p.iota(size, 1, 2), axis)
    return p.permute(windows, [*range(axis + 1), *range(axis + 2, windows.rank), axis + 1])


@operator("NhwcMaxPool", domain=MICROSOFT)
def nhwc_max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    p.expect(x.rank >= 3, f"the input has shape {dims.show(x.shape)}, but needs three axes or more")
    pooled, _ = max_pool(
        to_channels_first(x),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return to_channels_last(pooled)


@operator("ConvTransposeWithDynamicPads", domain=MICROSOFT)
def conv_transpose_with_dynamic_pads(
    x: Tensor,
    weights: Tensor,
    pads: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    return conv_transpose(
        *(x, weights, bias),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        pads=None if pads is None else p.known_ints(pads),
        strides=strides,
    )


@operator("GemmaRotaryEmbedding", domain=MICROSOFT)
def gemma_rotary_embedding(
    angles: Tensor, query: Tensor, rotated_query: Tensor, key: Tensor, rotated_key: Tensor
) -> tuple[Tensor, ...]:
    """Applies RoPE to a query and a key, each given both plain and with the halves of its heads swapped."""
    dtype = p.common_type([query, rotated_query, key, rotated_key])
    p.expect_rank("the query", query, 4)
    p.expect_shape("the angles", angles, (query.shape[0], *query.shape[2:]))
    cos, sin = (
        p.widen(p.cast(p.elementwise(name, p.unsqueeze(angles, 1)), dtype)) for name in ("cos", "sin")
    )
    pairs = (query, rotated_query), (key, rotated_key)
    return tuple(p.cast(p.widen(x) * cos + p.widen(rotated) * sin, dtype) for x, rotated in pairs)
