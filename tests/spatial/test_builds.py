"""The kernels on other GPUs than the one at hand."""

import ml_dtypes
import numpy as np
import pytest

from tests.builds import build
from tests.emulator import processes
from tests.spatial.networks import Net
from tests.support import single_node
from tests.variants import forcing

pytestmark = pytest.mark.sweep


def layer(dtype, outputs, rank, op_type="Conv", group=1):
    """It has pixels for the largest tile, and a residual and an activation as its epilogue.

    A layer before it reads the planar input, and gives it channels that lie last.
    """
    net, first = Net(dtype), (outputs, 8) if op_type == "Conv" else (8, outputs)
    shape = (first[0], first[1] // group, *[3] * rank)
    x, skip = net.conv("x", 8, 8, rank=rank), net.conv("x", 8, outputs, rank=rank)
    y = net(op_type, x, np.ones(shape, dtype), group=group, pads=[1] * 2 * rank)
    model = net.model([None] * (2 + rank), net("HardSwish", net("Add", y, skip)))
    model.opset_import[0].version = 22
    return model, {"x": np.ones((1 << 18 - 2 * rank, 8, *[4] * rank), dtype)}


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_builds(architecture):
    build(*layer(np.float16, 128, 2), architecture, "conv/")
    if architecture in (75, 80, 90, 120):
        build(*layer(np.float16, 8, 2, group=8), architecture, "conv/depthwise")
        build(*layer(np.float16, 6, 2, group=2), architecture, "conv/direct")
        image = np.ones((1, 1, 4, 4), np.float16)
        build(*single_node("MaxPool", image, kernel_shape=[2, 2]), architecture, "conv/")
        grid = np.ones((1, 1, 1, 2), np.float16)
        build(*single_node("GridSample", image, grid, mode="cubic"), architecture, "weighted_gather")
        build(*single_node("GridSample", image, grid), architecture, "grid_sample")


@pytest.mark.parametrize(
    ("rank", "op_type", "architecture"), [(1, "ConvTranspose", 90), (2, "Conv", 80), (3, "Conv", 90)]
)
@pytest.mark.parametrize(
    ("dtype", "variant"),
    [
        (ml_dtypes.bfloat16, "implicit_gemm"),
        (np.float32, "implicit_gemm"),
        (np.float32, "split_tf32_implicit_gemm"),
    ],
)
def test_the_tallest_tiles_do_not_spill(dtype, variant, rank, op_type, architecture):
    with forcing("conv", lambda candidate: candidate.variant.name == variant) as taken:
        build(*layer(dtype, 128, rank, op_type), architecture, "IM2COL = 0")
    assert taken


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 3, 1, 2]], ids=["planar", "channels last"])
def test_integers_do_not_spill(order):
    net = Net(np.uint8)
    y = net("ConvInteger", net("Transpose", "x", perm=order), np.ones((128, 8, 3, 3), np.int8))
    build(net.model([None] * 4, y), {"x": np.ones((2048, 8, 8, 8), np.uint8)}, 90, "conv/")


@pytest.mark.emulated
@pytest.mark.sample
def test_sm_75_has_its_own_paths():
    """It has no asynchronous copies, a shorter `mma`, and none for bfloat16."""
    finished = processes.run_on(
        "--arch sm_75",
        """
import numpy
from tests.spatial import test_convolutions as tests, test_tiles

for dtype in ("float16", tests.BF16):
    tests.test_each_type_is_rounded_once(tests.CUDA, dtype, 41, 24, 1)
test_tiles.test_every_candidate(numpy.float16, 40, 40, False, {"architecture": 75})
""",
    )
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("group", "file"), [(32, "conv/depthwise"), (8, "conv/depthwise"), (4, "conv/direct")]
)
def test_thin_8_bit_layers_do_not_spill(group, file, architecture):
    net, one = Net(np.uint8), (np.float32(1), np.uint8(3))
    weights = np.ones((32, 32 // group, 5, 5), np.int8), np.ones(32, np.float32), np.int8(0)
    x = net("Transpose", "x", perm=[0, 3, 1, 2])
    y = net("QLinearConv", x, *one, *weights, *one, np.ones(32, np.int32), group=group)
    build(net.model([None] * 4, y), {"x": np.ones((1, 8, 8, 32), np.uint8)}, architecture, file)
