"""What ResNet-50 costs, by its plan and by the code of its kernels."""

import math

import numpy as np
import pytest

from tests import sass
from tests.spatial.networks import COPIED, constant, gathering, launches, lowered, mobilenet, played, resnet
from tests.spatial.support import Dice
from tests.support import CUDA, assert_same, oracle_session, session, zoo

MOST_KERNELS = 60


def images(batch, dtype, side=224):
    return {"x": np.zeros((batch, 3, side, side), dtype)}


def starting(opcodes, *prefixes):
    return [each for each in opcodes if each.startswith(prefixes)]


def assert_fills_an_h100(lowering, batch):
    """wgmma is fastest with fewer blocks where more would mean smaller tiles, or a merge, for little work."""
    assert launches(lowering, "implicit_gemm") or launches(lowering, "wgmma_conv")
    assert all(math.prod(layer.grid) >= 132 for layer in launches(lowering, "implicit_gemm"))
    assert all(layer.grid[0] >= (96 if batch == 32 else 16) for layer in launches(lowering, "wgmma_conv"))


def data_loads(opcodes):
    """The others read sizes from the parameter block."""
    return [each for each in starting(opcodes, "LDG.") if not each.endswith("CONSTANT")]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("is_folded", [True, False])
def test_norms_activations_and_residuals_cost_no_kernel(dtype, is_folded):
    lowering = lowered(resnet(dtype, is_folded=is_folded, width=8), images(2, dtype))
    assert len(launches(lowering, "implicit_gemm")) == 53
    assert len(lowering.steps) <= MOST_KERNELS
    assert gathering(lowering) == [0]


@pytest.mark.models
@pytest.mark.parametrize("use_float16", ["0", "1"])
@pytest.mark.parametrize("batch", [1, 32])
def test_the_real_one_fills_an_h100(batch, use_float16):
    feeds = {"pixel_values": images(batch, np.float32)["x"]}
    lowering = lowered(zoo.resnet(), feeds, options={"use_float16": use_float16})
    repackings = len(launches(lowering, "pad_rows") + launches(lowering, "fold_windows"))  # for wgmma
    assert len(lowering.steps) <= MOST_KERNELS
    assert (gathering(lowering), repackings) in [([0], 0), ([], 1)]
    assert_fills_an_h100(lowering, batch)


@pytest.mark.sweep
@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(
    ("dtype", "use_tf32"), [(np.float16, False), (np.float32, False), (np.float32, True)]
)
def test_every_shape_of_layer_fills_an_h100(dtype, use_tf32, batch):
    model = resnet(dtype, is_folded=True, stages=(2, 2, 2, 2))
    lowering = lowered(model, images(batch, dtype), played(90, use_tf32=use_tf32))
    assert_fills_an_h100(lowering, batch)


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "use_tf32", "batch", "instruction"),
    [
        pytest.param(np.float16, False, 32, "HMMA.16816.F32", marks=pytest.mark.sample),
        (np.float16, False, 1, "HMMA.16816.F32"),
        (np.float32, False, 32, "HMMA.1688.F32.TF32"),
        (np.float32, True, 32, "HMMA.1688.F32.TF32"),
    ],
)
def test_the_code_of_each_tile(architecture, dtype, use_tf32, batch, instruction):
    """With the longest epilogue that it gets."""
    model = resnet(dtype, is_folded=False, stages=(1, 1, 1))
    layers = launches(
        lowered(model, images(batch, dtype), played(architecture, use_tf32=use_tf32)), "implicit_gemm"
    )
    layers.sort(key=lambda launch: len(launch.kernel.source))
    tiles = {tuple(constant(each, name) for name in ("IM2COL", "TILE_M", "TILE_N")): each for each in layers}
    for (im2col, *_), launch in tiles.items():
        code = sass.opcodes(launch.kernel.source, architecture)
        loop = code[code.index("DEPBAR.LE") : code.index("STG.E.128")]
        assert instruction in loop
        assert not starting(code, "STL", "LDL")
        assert {each.rpartition(".")[2] for each in starting(loop, "LDGSTS")} == {"128"}
        assert bool(data_loads(loop)) == (im2col != COPIED)
        assert "STG.E.128" in code[code.index("LDS.128", code.index("STG.E.128")) :]
        assert im2col != COPIED or int(constant(launch, "STAGES")) >= 3


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [80, 90])
def test_a_depthwise_row_is_nine_wide_loads(architecture):
    """Three weights, and the six inputs that four pixels share. The biases come before them."""
    lowering = lowered(mobilenet(np.float16), images(8, np.float16), played(architecture))
    code = sass.opcodes(launches(lowering, "depthwise_conv")[0].kernel.source, architecture)
    assert data_loads(code[: len(code) - code[::-1].index("FFMA")]) == ["LDG.E.128"] * (1 + 9)
    assert not starting(code, "STL", "LDL")


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-2), (np.float32, 1e-4)])
def test_a_narrow_one_is_right(dtype, tolerance):
    ours, oracle = (resnet(each, is_folded=False, width=8, stages=(2, 1)) for each in (dtype, np.float32))
    ours, oracle = session(ours, CUDA), oracle_session(oracle)
    for shape in [(1, 3, 20, 24), (2, 3, 9, 33), (3, 3, 17, 12)]:
        x = Dice(0).normal(*shape, dtype=np.float16)
        (expected,) = oracle.run(None, {"x": x.astype(np.float32)})
        assert_same(ours.run(None, {"x": x.astype(dtype)}), [expected.astype(dtype)], rtol=0, atol=tolerance)
