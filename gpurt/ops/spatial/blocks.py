"""Operators that move blocks of pixels between the spatial axes and the channels."""

from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops.registry import operator
from gpurt.ops.spatial.windows import WindowSpec
from gpurt.prims import Tensor, interpolation


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    p.expect_rank("the input", x, 4)
    p.expect(blocksize >= 1, f"blocksize must be at least 1, not {blocksize}")
    p.expect(mode in ("DCR", "CRD"), f"mode must be DCR or CRD, not {mode!r}")


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (images, depth, height, width), side = x.shape, blocksize
    p.expect(depth % side**2 == 0, f"the channels of {dims.show(x.shape)} do not fill blocks of side {side}")
    channels = depth // side**2
    if mode == "DCR":
        blocks = p.permute(p.reshape(x, (images, side, side, channels, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = p.permute(p.reshape(x, (images, channels, side, side, height, width)), (0, 1, 4, 2, 5, 3))
    return p.reshape(blocks, (images, channels, height * side, width * side))


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (images, channels, height, width), side = x.shape, blocksize
    fits = height % side == 0 and width % side == 0
    p.expect(fits, f"the image of {dims.show(x.shape)} does not split into blocks of side {side}")
    blocks = p.reshape(x, (images, channels, height // side, side, width // side, side))
    blocks = p.permute(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return p.reshape(blocks, (images, channels * side**2, height // side, width // side))


@operator("Col2Im", since=18)
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Sums column blocks into an image. Each pixel gathers from its blocks, so no atomics are needed."""
    p.expect_rank("the input", x, 3)
    for name, shape in (("image_shape", image_shape), ("block_shape", block_shape)):
        p.expect_type(name, shape, dtypes.INDICES)
    plane = tuple(p.known_dims(image_shape))
    p.expect(all(length >= 0 for length in plane), f"image_shape is {dims.show(plane)}")
    window = WindowSpec.checked(len(plane), p.known_ints(block_shape), strides, dilations, pads).window_over(
        plane
    )
    taps, blocks = dims.product(window.kernel), dims.product(window.sizes)
    p.expect(
        x.shape[1] % taps == 0 and x.shape[2] == blocks,
        f"an input of shape {dims.show(x.shape)} is not {dims.traced_value(blocks)} blocks of {taps} pixels",
    )
    axes = []
    for axis, length in enumerate(plane):
        pixels = p.iota(length, 2 + axis, 2 + window.rank) + window.pads[axis]
        starts = pixels - p.iota(window.kernel[axis], 0, pixels.rank) * window.dilations[axis]
        block = starts / window.strides[axis]
        axes.append(interpolation.Taps(p.where(p.equal(block * window.strides[axis], starts), block, -1)))
    found = interpolation.combine_taps(axes, window.sizes).indices
    sources = p.where(found < 0, -1, p.iota(taps, 0, found.rank) * blocks + found)
    images, channels = x.shape[0], x.shape[1] // taps
    columns = p.reshape(x, (1, images * channels, taps * blocks, 1))
    sums = interpolation.weighted_gather(columns, interpolation.Taps(sources), x.dtype)
    return p.reshape(sums, (images, channels, *plane))
