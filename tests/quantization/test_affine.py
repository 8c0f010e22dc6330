"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from gpurt import dtypes, errors
from tests.quantization.support import cuda_in_sweeps, on_numpy, random_integers, scales
from tests.support import (
    CPU,
    MICROSOFT,
    assert_matches_onnxruntime,
    assert_same,
    oracle_session,
    parse_model,
    run,
    session,
    single_node,
)

WHOLE = ["int8", "uint8", "int16", "uint16", "int4", "uint4", "int2", "uint2"]
REAL = sorted(map(str, dtypes.NARROW_FLOATS - {dtypes.FLOAT8_E8M0}))
GRANULARITIES = {
    "tensor": ((), {}),
    "axis": ((7,), {"axis": -2}),
    "blocks": ((2, 3, 5), {"axis": 1, "block_size": 3}),
}


def assert_matches_reference(model, feeds, provider):
    assert_same(run(model, feeds, provider), ReferenceEvaluator(model).run(None, feeds), rtol=0, atol=0)


def check_round_trip(provider, dtype, granularity):
    rng, (shape, attributes) = np.random.default_rng(0), GRANULARITIES[granularity]
    scale = scales(rng, *shape)
    zero = random_integers(rng, dtype, *shape) if dtype in WHOLE else np.zeros(shape, dtype)
    x = rng.normal(0, 0.015 * dtypes.finite_limits(np.dtype(dtype))[1], (2, 7, 5)).astype(np.float32)
    quantizing = single_node("QuantizeLinear", x, scale, zero, opset=28, **attributes)
    assert_matches_reference(*quantizing, provider)
    (y,) = ReferenceEvaluator(quantizing[0]).run(None, quantizing[1])
    assert_matches_reference(
        *single_node("DequantizeLinear", y, scale, zero, opset=28, **attributes), provider
    )


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", WHOLE + REAL)
def test_every_type_and_granularity(dtype, granularity):
    check_round_trip(CPU, dtype, granularity)


@cuda_in_sweeps
@pytest.mark.parametrize(("dtype", "granularity"), [("int4", "blocks"), ("float6_e3m2fn", "axis")])
def test_narrow_quantized_types_fuse(provider, dtype, granularity):
    check_round_trip(provider, dtype, granularity)


def test_ties_round_to_even_before_the_zero_point_is_added(provider):
    x = np.array([0.25, 0.75, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, np.nan], np.float32)
    (y,) = run(*single_node("QuantizeLinear", x, np.float32(0.5), np.int8(3), constant=(1, 2)), provider)
    assert y.tolist() == [3, 5, 3, 1, 127, -128, 127, -128, -128]


@pytest.mark.parametrize(
    ("opset", "attributes", "code"),
    [(21, {}, 10005), (23, {}, 10008), (23, {"precision": TensorProto.FLOAT}, 10005)],
)
def test_the_precision_of_the_division(opset, attributes, code):
    """30,016 / 3 is 10,005.33, where float16 has only multiples of 8."""
    inputs = np.float32([30016]), np.float16(3), np.int16(0)
    assert run(*single_node("QuantizeLinear", *inputs, opset=opset, **attributes), CPU)[0] == code


def test_e8m0_scales_and_output_dtype():
    scale = np.array([0.25, 2.0**20], ml_dtypes.float8_e8m0fnu)
    x = np.array([[0.375, -3 * 2**20]], np.float32)
    (y,) = run(*single_node("QuantizeLinear", x, scale, opset=25, output_dtype=TensorProto.FLOAT4E2M1), CPU)
    assert_same([y], [np.array([[1.5, -3]], ml_dtypes.float4_e2m1fn)], rtol=0, atol=0)
    back = run(*single_node("DequantizeLinear", y, scale, opset=25, output_dtype=TensorProto.BFLOAT16), CPU)
    assert_same(back, [x.astype(ml_dtypes.bfloat16)], rtol=0, atol=0)


def test_without_saturation_float8_overflows():
    inputs = np.float32([1e6, -1e6]), np.float32(1), np.zeros((), ml_dtypes.float8_e5m2)
    (y,) = run(*single_node("QuantizeLinear", *inputs, saturate=0), CPU)
    assert y.tolist() == [np.inf, -np.inf]


@on_numpy
def test_microsofts_own_pair(provider):
    rng = np.random.default_rng(0)
    x, scale, zero = (
        rng.normal(size=(3, 4)).astype(np.float32),
        scales(rng, 3),
        random_integers(rng, "uint16", 3),
    )
    for op_type, first in (("QuantizeLinear", x), ("DequantizeLinear", random_integers(rng, "uint16", 3, 4))):
        assert_matches_onnxruntime(
            *single_node(op_type, first, scale, zero, domain=MICROSOFT, axis=0), provider
        )


@cuda_in_sweeps
def test_dynamic_quantization_at_changing_sizes(provider):
    rng = np.random.default_rng(0)
    model, _ = single_node("DynamicQuantizeLinear", np.float32([[0]]), outputs=3)
    ours, theirs = session(model, provider), oracle_session(model)
    for shape, mean, deviation in [((3, 5), 0, 1), ((4, 9), 9, 1), ((5, 33), -9, 1), ((2, 2), 0, 0)]:
        feeds = {"x0": rng.normal(mean, deviation, shape).astype(np.float32)}
        assert_same(ours.run(None, feeds), theirs.run(None, feeds), rtol=0, atol=0)
    assert [each.tolist() for each in ours.run(None, {"x0": np.zeros((0, 2), np.float32)})] == [[], 1, 0]


def test_constant_weights_are_dequantized_once():
    model = parse_model(
        """g (float[N, 2] x) => (float[N, 2] y)
        <int8[2, 2] codes = {1, 2, 3, 4}, float[2] scale = {0.5, 2.0}, int8[2] zero = {1, -1}> {
            w = DequantizeLinear(codes, scale, zero)
            y = MatMul(x, w)
        }"""
    )
    runner = session(model, CPU)
    assert runner.run(None, {"x": np.eye(2, dtype=np.float32)})[0].tolist() == [[0, 6], [1, 10]]
    steps = [
        line.split("(")[0].strip()
        for line in str(runner.explain()).splitlines()
        if "->" in line and "#" in line
    ]
    assert steps == ["matmul"]


@pytest.mark.parametrize(
    ("scale_shape", "zero", "attributes", "message"),
    [
        ((3,), None, {}, "the scale has shape"),
        ((4,), None, {"axis": 2}, "axis 2 is out of range"),
        ((2, 3), None, {"block_size": 2}, "the scale has shape"),
        ((2, 2), None, {"block_size": -2}, "block_size"),
        ((4,), np.zeros(3, np.uint8), {}, "the zero point has shape"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(scale_shape, zero, attributes, message):
    inputs = np.zeros((2, 4), np.float32), np.ones(scale_shape, np.float32), zero
    with pytest.raises(errors.InvalidArgument, match=message):
        run(*single_node("QuantizeLinear", *inputs, **attributes), CPU)
