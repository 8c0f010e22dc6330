"""Operators that read an image where their other inputs say."""

import numpy as np
import pytest

from gpurt import errors
from tests.spatial.support import BOTH, Dice, compare, seeds
from tests.support import CPU, run, single_node


@seeds(40, 3)
def test_grid_sample(provider, seed):
    dice = Dice(seed)
    mode = dice.pick("nearest", "linear", "cubic")
    rank = 2 if mode == "cubic" else dice.int(2, 3)
    runs = [
        (
            dice.normal(images, 3, *dice.ints(2, 7, rank)),
            dice.uniform(-3, 3, images, *dice.ints(1, 6, rank), rank),
        )
        for images in (1, 2, 3)
    ]
    padding_mode = dice.pick("zeros", "border", "reflection")
    compare(provider, "GridSample", runs, mode=mode, padding_mode=padding_mode, align_corners=dice.int(0, 1))


@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
def test_grid_sample_with_many_or_few_points_for_each_image(padding_mode):
    dice = Dice(0)
    shapes = (
        ((2, 3, 9, 7), (20, 21)),
        ((2, 8, 5, 6), (9, 9)),
        ((700, 3, 6, 5), (9, 9)),
        ((1, 9, 70, 80), (1, 4)),
    )
    runs = [(dice.normal(*x), dice.uniform(-1.5, 1.5, x[0], *points, 2)) for x, points in shapes]
    compare(CPU, "GridSample", runs, padding_mode=padding_mode)


@BOTH
@pytest.mark.parametrize(("padding_mode", "expected"), [("zeros", [0, 0, 0]), ("border", [4, 3, 4])])
def test_a_grid_may_point_anywhere(provider, padding_mode, expected):
    x = np.float32([[[[3, 4]]]])
    grid = np.float32([[[[1e30, 0], [-np.inf, 0], [np.inf, 0], [np.nan, np.nan]]]])
    (y,) = run(*single_node("GridSample", x, grid, padding_mode=padding_mode), provider)
    assert y.ravel()[:3].tolist() == expected


@seeds(8, 2)
def test_affine_grid(provider, seed):
    dice, rank = Dice(seed), 2 + seed % 2
    runs = [(dice.normal(n, rank, rank + 1), np.int64([n, 3, *dice.ints(2, 6, rank)])) for n in (1, 2, 3)]
    compare(provider, "AffineGrid", runs, align_corners=dice.int(0, 1))


@seeds(12, 1)
def test_deform_conv(provider, seed):
    dice = Dice(seed)
    group, offset_group, kernel = dice.int(1, 2), dice.int(1, 3), np.int64(dice.ints(1, 3, 2))
    strides, dilations, pads = dice.ints(1, 2, 2), dice.ints(1, 2, 2), dice.ints(0, 2, 4)
    weights, bias, has_mask, runs = dice.normal(4, 6 // group, *kernel), dice.normal(4), dice.int(0, 1), []
    for images in (1, 2, 3):
        plane = np.int64(dice.ints(5, 8, 2))
        sizes = (plane + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
        taps = offset_group * kernel.prod()
        mask = dice.uniform(0, 1, images, taps, *sizes) if has_mask else None
        runs.append(
            (dice.normal(images, 6, *plane), weights, dice.normal(images, 2 * taps, *sizes), bias, mask)
        )
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    compare(
        provider, "DeformConv", runs, group=group, offset_group=offset_group, constant=(1, 3), **attributes
    )


def regions(dice, count):
    """Some reach beyond the image."""
    corners = dice.uniform(-4, 14, count, 2)
    return np.hstack([corners, corners + dice.uniform(0.1, 12, count, 2)])


@seeds(20, 2)
def test_roi_align(provider, seed):
    dice = Dice(seed)
    runs = [
        (dice.normal(2, 3, *dice.ints(5, 12, 2)), regions(dice, count), np.int64(dice.ints(0, 1, count)))
        for count in (1, 4, 7)
    ]
    transform = dice.pick(None, "half_pixel", "output_half_pixel")
    compare(
        provider,
        "RoiAlign",
        runs,
        mode=dice.pick("avg", "max"),
        output_height=dice.int(1, 3),
        output_width=dice.int(1, 4),
        sampling_ratio=dice.pick(0, 0, 1, 2),
        spatial_scale=dice.pick(0.5, 1.0),
        **({"coordinate_transformation_mode": transform} if transform else {"opset": 10}),
    )


@seeds(10, 1)
def test_max_roi_pool(provider, seed):
    dice = Dice(seed)
    runs = [
        (
            dice.normal(2, 3, *dice.ints(5, 12, 2)),
            np.insert(regions(dice, count), 0, dice.ints(0, 1, count), 1),
        )
        for count in (1, 4, 7)
    ]
    compare(provider, "MaxRoiPool", runs, pooled_shape=dice.ints(1, 4, 2), spatial_scale=dice.pick(0.5, 1.0))


@BOTH
def test_no_regions(provider):
    inputs = np.ones((1, 3, 4, 4), "f"), np.ones((0, 4), "f"), np.ones(0, np.int64)
    assert run(*single_node("RoiAlign", *inputs, output_width=2), provider)[0].shape == (0, 3, 1, 2)


@BOTH
@pytest.mark.parametrize("image", [-1, 2])
def test_a_region_outside_the_batch_is_refused(provider, image):
    inputs = np.ones((2, 1, 4, 4), "f"), np.float32([[0, 0, 2, 2]]), np.int64([image])
    with pytest.raises(errors.InvalidArgument, match="not in the batch"):
        run(*single_node("RoiAlign", *inputs, sampling_ratio=1), provider)


@pytest.mark.parametrize(
    "x", [np.ones((1, 1, 2, 2), np.complex64), np.full((1, 1, 2, 2), "1", object)], ids=["complex", "string"]
)
def test_only_real_numbers_are_interpolated(x):
    with pytest.raises(errors.NotImplemented, match="cannot sample"):
        run(*single_node("GridSample", x, np.zeros((1, 1, 1, 2), "f")), CPU)
    with pytest.raises(errors.InvalidArgument, match="must be"):
        run(*single_node("Resize", x, None, np.float32([1, 1, 2, 2]), mode="linear"), CPU)
