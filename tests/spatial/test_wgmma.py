"""Convolutions on the wgmma main loop."""

from dataclasses import replace

import numpy as np
import pytest

from gpurt.backends.cuda.ops.wgmma.tiling import WgmmaConfig
from gpurt.backends.cuda.runtime.layout import BufferLayout
from tests import emulator
from tests.builds import kernel_names
from tests.gemm.layers import BF16, F16, F32, assert_close
from tests.spatial.networks import Net, launches, lowered, played, resnet
from tests.spatial.support import Dice, correlate
from tests.support import CUDA, session
from tests.variants import for_every_candidate
from tests.wgmma import (
    FLOAT32_TILES,
    GATHERING_TILES,
    TF32_TILES,
    TILES,
    WIDENING_TILES,
    assert_builds_cleanly,
    name_of,
    on_wgmma,
    skip_without_wgmma,
)

SWEEP, SAMPLE = pytest.mark.sweep, pytest.mark.sample
TF32 = "float32 with use_tf32"


def correlate_transposed(x, weights, bias, *, group, strides, dilations, pads):
    """ConvTranspose as a Conv with flipped taps, over an input with zeros between its elements."""
    rank = x.ndim - 2
    spread = np.zeros((*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], strides, strict=True))))
    spread[..., *(np.s_[::stride] for stride in strides)] = x
    grouped = weights.reshape(group, -1, *weights.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, 2 + rank)))
    reach = [(taps - 1) * step for taps, step in zip(weights.shape[2:], dilations, strict=True)]
    y = correlate(spread, flipped, bias, group=group, dilations=dilations, pads=reach * 2)
    return y[..., *(np.s_[pads[axis] : y.shape[2 + axis] - pads[rank + axis]] for axis in range(rank))]


class ConvLayer:
    """`relu(conv(x) + bias) * scale`, where x and the result each have their channels last or are planar."""

    def __init__(
        self, dtype, inputs, outputs, kernel, op_type="Conv", planar=(False, False), plane=None, **attributes
    ):
        net, rank, group = Net(dtype), len(kernel), attributes.get("group", 1)
        channels = (group * outputs, inputs) if op_type == "Conv" else (group * inputs, outputs)
        weights = net.normal(*channels, *kernel, deviation=(inputs * np.prod(kernel)) ** -0.5)
        bias, scale = net.normal(group * outputs), net.normal(group * outputs, *[1] * rank)
        x = "x" if planar[0] else net("Transpose", "x", perm=[0, rank + 1, *range(1, rank + 1)])
        y = net("Mul", net("Relu", net(op_type, x, weights, bias, **attributes)), scale)
        y = y if planar[1] else net("Transpose", y, perm=[0, *range(2, rank + 2), 1])
        sizes = plane or [None] * rank
        shape = [None, group * inputs, *sizes] if planar[0] else [None, *sizes, group * inputs]
        self.model = net.model(shape, y)
        self.dtype, self.channels, self.planar = dtype, group * inputs, planar
        oracle = correlate if op_type == "Conv" else correlate_transposed
        self.expected = lambda x: np.maximum(oracle(x, weights, bias, **attributes), 0) * scale.astype(float)

    def check(self, ours, images, *plane):
        x = Dice(images).normal(images, self.channels, *plane, dtype=self.dtype)
        (y,) = ours.run(None, {"x": x if self.planar[0] else np.moveaxis(x, 1, -1).copy()})
        assert_close(y if self.planar[1] else np.moveaxis(y, -1, 1), self.expected(x), self.dtype)


@pytest.mark.emulated
def test_a_layer_is_one_kernel_with_no_bank_conflict():
    skip_without_wgmma()
    layer = ConvLayer(F16, 24, 72, (3, 3), pads=[1] * 4)
    with on_wgmma("conv", WgmmaConfig(32, 64, ping_pong=True), blocks=2), emulator.measure() as measured:
        layer.check(session(layer.model, CUDA), 2, 5, 7)
    (launch,) = measured.launches
    assert launch.wgmma_instructions and not launch.conflicts


@SWEEP
@pytest.mark.parametrize(
    ("tile", "inputs"),
    [*((tile, 128) for tile in TILES), *((tile, 24) for tile in GATHERING_TILES)],
    ids=name_of,
)
def test_every_tile(tile, inputs):
    """So few channels as 24 are gathered."""
    skip_without_wgmma()
    layer = ConvLayer(F16, inputs, tile.n + 8, (3, 3), pads=[1, 0, 1, 2], strides=[2, 1])
    with on_wgmma("conv", tile, blocks=1):
        layer.check(session(layer.model, CUDA), tile.m // 15 + 1, 5, 5)


@SWEEP
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[SAMPLE] * (seed in (1, 4))) for seed in range(36)]
)
def test_any_window_in_any_memory_format(seed):
    skip_without_wgmma()
    dice = Dice(seed)
    rank, group, op_type = 1 + seed % 3, dice.pick(1, 1, 2), ["Conv", "ConvTranspose"][seed % 2]
    kernel = dice.ints(1, 4 if rank < 3 else 2, rank)
    layer = ConvLayer(
        *(
            dice.pick(F16, BF16, F32),
            dice.pick(3 if group == 1 else 12, 8, 40),
            dice.pick(3, 8, 20, 72),
            kernel,
        ),
        *(op_type, (dice.pick(False, True), dice.pick(False, True))),
        group=group,
        strides=dice.ints(1, 3 if rank < 3 else 2, rank),
        dilations=dice.ints(1, 3, rank),
        pads=dice.ints(0, 2, 2 * rank),
    )
    tile = dice.pick(*(each for each in FLOAT32_TILES if each.m <= 64))
    with on_wgmma("conv", replace(tile, split_k=dice.pick(1, 1, 2, 3)), blocks=3):
        ours = session(layer.model, CUDA)
        for images in (2, 1):
            layer.check(ours, images, *(max(3 * taps - 2, 5) + dice.int(0, 4 // rank) for taps in kernel))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_every_large_layer_of_a_resnet_is_on_wgmma(dtype):
    model = resnet(dtype, is_folded=True, stages=(1, 1, 1, 1))
    names = [step.name for step in lowered(model, {"x": np.zeros((16, 3, 224, 224), dtype)}).steps]
    assert names[0] == ("fold_windows" if dtype == F16 else "pad_rows") and names.count("wgmma_conv") == 17
    assert "implicit_gemm" in kernel_names() - set(names)


@SWEEP
@pytest.mark.parametrize(
    "tile", [pytest.param(each, marks=[SAMPLE] * (each == TILES[0])) for each in TILES], ids=name_of
)
def test_no_tile_spills_or_serialises(tile):
    """The epilogue has a batch norm, a residual and an activation."""
    cases = [(F16, 2, "Conv"), (BF16, 1, "Conv")]
    if tile in GATHERING_TILES:
        cases += [(F16, 2, "ConvTranspose")]
    if tile in TF32_TILES:
        cases += [(TF32, 2, "Conv")]
    if tile in GATHERING_TILES and tile.m <= 128:
        cases += [(F16, 3, "ConvTranspose"), (F16, 3, "Conv")]
    if tile in FLOAT32_TILES:
        cases += [(F32, 2, "Conv"), (F32, 3, "ConvTranspose")]
    for dtype, rank, op_type in cases:
        net = Net(F32 if dtype is TF32 else dtype)
        x = net.conv("x", 8, 64, rank=rank)
        y = net(op_type, x, net.normal(64, 64, *[3] * rank), pads=[1] * 2 * rank)
        if dtype is not F16 or tile in WIDENING_TILES:  # float16 needs float32 sums for it
            y = net.batch_norm(y, 64)
        y = net("Add", y, x)
        y = net("Mul", y, net("Sigmoid", y))
        model = net.model([None] * (2 + rank), y if rank == 1 else net.conv(y, 64, 8, rank=rank))
        feeds = {"x": np.ones((2, 8, *[4] * rank), net.dtype)}
        with on_wgmma("conv", tile):
            plan = lowered(model, feeds, played(90, use_tf32=dtype is TF32))
        assert_builds_cleanly(launches(plan, "wgmma_conv")[1])


@SWEEP
def test_groups_of_few_channels_as_in_resnext():
    """The depthwise kernel takes the narrowest by default."""
    skip_without_wgmma()
    large = ConvLayer(F16, 16, 16, (3, 3), group=32, pads=[1] * 4)
    assert launches(lowered(large.model, {"x": np.zeros((64, 14, 14, 512), F16)}), "wgmma_conv")
    layer = ConvLayer(F16, 4, 4, (3, 3), group=3, pads=[1] * 4)
    tried = for_every_candidate("conv", lambda: layer.check(session(layer.model, CUDA), 2, 5, 7))
    assert any(candidate.variant.name == "wgmma_conv" for candidate in tried)


@SWEEP
@pytest.mark.parametrize("split_k", [1, 5])
@pytest.mark.parametrize(
    ("dtype", "inputs", "kernel", "attributes"),
    [
        pytest.param(
            F16, 72, (3, 2), {"strides": [2, 3], "dilations": [1, 2], "pads": [2, 0, 0, 3]}, marks=SAMPLE
        ),
        (BF16, 64, (2,), {"group": 2, "dilations": [3], "pads": [1, 0]}),
        (F16, 32, (2, 1, 2), {"strides": [1, 2, 1], "pads": [1, 0, 0, 0, 1, 1]}),
        (F16, 8, (1, 1), {"strides": [2, 2]}),
    ],
    ids=str,
)
def test_one_tensor_map_serves_changing_batches(dtype, inputs, kernel, attributes, split_k):
    skip_without_wgmma()
    plane = (5, 6, 4)[: len(kernel)]
    layer = ConvLayer(dtype, inputs, 72, kernel, plane=plane, **attributes)
    with on_wgmma("conv", WgmmaConfig(48, 128, split_k=split_k), blocks=3):
        ours = session(layer.model, CUDA)
        for images in (7, 4, 3):
            layer.check(ours, images, *plane)
    assert all("GATHERS = false" in step.source for plan in ours.explain().plans for step in plan.steps)


@SWEEP
@pytest.mark.parametrize(
    ("inputs", "kernel", "stride", "planar"),
    [
        pytest.param(3, (7, 7), 2, True, marks=SAMPLE),
        (3, (3, 3), 1, False),
        (3, (8, 8), 8, True),
        (1, (10,), 5, True),
        (2, (2, 3, 3), 2, True),
    ],
)
def test_few_channels_fold_and_a_nan_stays_in_its_windows(inputs, kernel, stride, planar):
    skip_without_wgmma()
    rank, plane = len(kernel), (3, 17, 26)[-len(kernel) :]
    attributes = {"strides": [stride] * rank, "pads": [2] * rank + [1] * rank}
    layer = ConvLayer(F16, inputs, 16, kernel, planar=(planar, False), plane=plane, **attributes)
    with on_wgmma("conv"):
        ours = session(layer.model, CUDA)
        for images in (1, 3):
            layer.check(ours, images, *plane)
        x = np.zeros((3, inputs, *plane), F16)
        x[1, 0, ..., 13] = np.nan
        (y,) = ours.run(None, {"x": x if planar else np.moveaxis(x, 1, -1).copy()})
    np.testing.assert_array_equal(np.isnan(np.moveaxis(y, -1, 1)), np.isnan(layer.expected(x)))
    assert "fold_windows" in str(ours.explain())


@pytest.mark.parametrize(
    ("reader", "overwrites"), [(None, True), ("the convolution", False), ("a later one", False)]
)
def test_a_result_overwrites_its_residual_unless_that_is_still_read(reader, overwrites):
    net = Net(F16)
    residual = net.conv("x", 64, 64)
    hidden = residual if reader == "the convolution" else net.conv(residual, 64, 64)
    y = net.conv(net("Relu", net("Add", net.conv(hidden, 64, 64, 3), residual)), 64, 64)
    y = net("Add", y, residual) if reader == "a later one" else y
    with on_wgmma("conv"):
        plan = lowered(net.model([2, 64, 8, 8], y), {"x": np.zeros((2, 64, 8, 8), F16)})
    offsets, step = BufferLayout(plan, "cuda:0").offsets, launches(plan, "wgmma_conv")[-2]
    assert bool(step.in_place and len({offsets[buffer] for buffer in step.in_place}) == 1) == overwrites
