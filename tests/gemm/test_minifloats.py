"""The GEMV and the `mma.sync` GEMM read float8 and float4 weights as they are stored."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests import emulator
from tests.builds import build
from tests.gemm.layers import BF16, F16, F32
from tests.support import CPU, CUDA, MICROSOFT, make_model, run, session, single_node
from tests.variants import for_every_candidate

E4M3, E5M2, FLOAT4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
SWEEP = pytest.mark.sweep


@dataclass
class MinifloatLayer:
    """One matmul whose weights take every finite code. With float32 activations it is GemmFloat8."""

    dtype: np.dtype
    stored: type
    k: int
    block_size: int
    n: int = 21

    def __post_init__(self):
        rng = np.random.default_rng(0)
        codes = rng.integers(16 if self.stored is FLOAT4 else 256, size=(self.n, self.k), dtype=np.uint8)
        self.codes = np.where(np.isfinite(codes.view(self.stored).astype(F32)), codes, 0)
        self.scales = rng.uniform(0.01, 1, (self.n, -(-self.k // self.block_size))).astype(F32) / 64

    def __str__(self):
        return f"{self.dtype}-{np.dtype(self.stored)}-{self.k}-{self.block_size}"

    def case(self, x):
        """Returns the model, its feeds, and the weights in float64."""
        values, scales, attributes = (
            self.codes.view(self.stored),
            self.scales,
            {"block_size": self.block_size},
        )
        if self.dtype == F32:
            op_type, operands, attributes, scales = (
                "GemmFloat8",
                [values],
                {"transB": 1},
                np.ones_like(scales),
            )
        elif self.stored is FLOAT4:
            stored, packed = (scales * 448).astype(E4M3), self.codes[:, ::2] | self.codes[:, 1::2] << 4
            op_type, operands = (
                "MatMulBlockQuantizedFp4Weight",
                [packed, stored.view(np.uint8), np.float32(0.3)],
            )
            scales = stored.astype(float) * np.float32(0.3)
        else:
            op_type, operands = "MatMulBlockQuantizedFp8Weight", [values, scales]
        model, feeds = single_node(op_type, x, *operands, constant=[1, 2, 3], domain=MICROSOFT, **attributes)
        return model, feeds, values.astype(float) * scales.repeat(self.block_size, 1)[:, : self.k]

    def rows(self, count):
        return np.random.default_rng(count).standard_normal((count, self.k)).astype(self.dtype)

    def check(self, count, provider=CUDA):
        """The weights and the result may each be rounded once."""
        x = self.rows(count)
        model, feeds, weights = self.case(x)
        (y,), x = run(model, feeds, provider), x.astype(float)
        expected, typical_error = x @ weights.T, np.sqrt(x**2 @ weights.T**2)
        unit = max(float(ml_dtypes.finfo(self.dtype).eps), 2**-20)
        np.testing.assert_array_less(
            abs(y.astype(float) - expected), unit * (abs(expected) + 2 * typical_error)
        )


def layers(*cases):
    return [MinifloatLayer(*case) for case in cases]


LAYERS = layers(
    (F16, E4M3, 2088, 128),
    (F16, FLOAT4, 2080, 16),
    (BF16, E4M3, 200, 16),
    (BF16, FLOAT4, 2304, 16),
    (F16, FLOAT4, 328, 128),
    (BF16, FLOAT4, 198, 32),
    (F16, E4M3, 77, 48),
    (F16, E4M3, 136, 1000),
    (F32, E4M3, 1100, 2**20),
    (F32, E5M2, 70, 2**20),
)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_on_numpy(layer):
    layer.check(3, CPU)


@pytest.mark.emulated
def test_one_row_is_one_kernel():
    with emulator.measure() as measured:
        MinifloatLayer(F16, FLOAT4, 160, 16).check(1)
    assert [launch.name for launch in measured.launches] == ["gemv"]


@SWEEP
@pytest.mark.parametrize("rows", [1, 5, 20])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_every_candidate(layer, rows):
    offered = for_every_candidate("gemm", lambda: layer.check(rows))
    assert rows > 8 or offered[0].variant.name in ("gemv", "gemv_bulk")


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=SWEEP)], ids=["cpu", "cuda"])
@pytest.mark.parametrize(("dtype", "stored"), [(F16, E4M3), (F32, E5M2)], ids=str)
def test_weights_that_are_not_finite(provider, dtype, stored):
    layer = MinifloatLayer(dtype, stored, 64, 16, n=4)
    layer.codes[:3, 40] = 0x7F, 0xFF, 0x7C
    model, feeds, weights = layer.case(np.ones((1, layer.k), dtype))
    np.testing.assert_allclose(session(model, provider).run(None, feeds)[0][0], weights.sum(1), rtol=1e-3)


@SWEEP
@pytest.mark.parametrize("rows", [1, 2])
def test_a_nan_scale_of_float4(rows):
    layer = MinifloatLayer(F16, FLOAT4, 64, 16, n=3)
    layer.scales[1, 3] = np.nan
    (y,) = run(*layer.case(layer.rows(rows))[:2], CUDA)
    np.testing.assert_array_equal(np.isnan(y), [[False, True, False]] * rows)


@SWEEP
@pytest.mark.parametrize(("rows", "architecture"), [(1, 90), (1, 80), (8, 90), (8, 80), (64, 80), (1, 75)])
@pytest.mark.parametrize("layer", layers((F16, E4M3, 4096, 128), (BF16, FLOAT4, 14336, 16)), ids=str)
def test_large_layers_do_not_spill(layer, rows, architecture):
    build(*layer.case(layer.rows(rows))[:2], architecture)


@SWEEP
@pytest.mark.emulated
def test_layers_on_one_input_share_a_gemv():
    """Each keeps its own global scale."""
    layer, nodes, constants, expected = MinifloatLayer(F16, FLOAT4, 64, 16, n=8), [], {}, []
    x = layer.rows(1)
    model, feeds, weights = layer.case(x)
    for name, factor in (("a", 1), ("b", 3)):
        own = {name + each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        constants |= own | {name + "x3": own[name + "x3"] * factor}
        nodes.append(helper.make_node(model.graph.node[0].op_type, ["x0", *own], [name], domain=MICROSOFT))
        expected.insert(0, x @ weights.T * factor)
    nodes.append(helper.make_node("Concat", ["b", "a"], ["y"], axis=1))
    with emulator.measure() as measured:
        (y,) = run(make_model(nodes, feeds, ["y"], constants), feeds, CUDA)
    np.testing.assert_allclose(y, np.hstack(expected), rtol=2e-3)
    assert [launch.name for launch in measured.launches].count("gemv") == 1
