"""Integer matmuls, against int64 arithmetic, and their requantized forms, against onnxruntime."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from gpurt import errors
from tests import emulator
from tests.emulator import processes
from tests.quantization.support import (
    assert_nearly_the_same_integers,
    cuda_in_sweeps,
    on_numpy,
    random_integers,
    scales,
)
from tests.support import (
    CPU,
    CUDA,
    MICROSOFT,
    assert_matches_onnxruntime,
    assert_same,
    make_model,
    oracle_session,
    run,
    session,
    single_node,
)

SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


def exact(a, b, a_zero=0, b_zero=0):
    return np.asarray((a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)).astype(np.int32)


def test_one_session_multiplies_every_shape(provider):
    """Past a tile on each axis, deeper than the pipeline, with rows that start anywhere, and empty."""
    rng = np.random.default_rng(0)
    runner = session(single_node("MatMulInteger", np.uint8([[[0]]]), np.int8([[[0]]]))[0], provider)
    for a_batch, b_batch, m, k, n in [
        (1, 1, 70, 336, 67),
        (2, 2, 5, 37, 9),
        (3, 1, 1, 16, 130),
        (1, 2, 3, 1, 1),
        (2, 2, 3, 0, 4),
        (2, 2, 0, 8, 4),
        (1, 1, 2, 1100, 3),
    ]:
        a, b = random_integers(rng, "uint8", a_batch, m, k), random_integers(rng, "int8", b_batch, k, n)
        assert_same(runner.run(None, {"x0": a, "x1": b}), [exact(a, b)])


@pytest.mark.sweep
def test_more_tiles_than_blocks():
    rng = np.random.default_rng(0)
    a, b = random_integers(rng, "uint8", 2500, 2, 16), random_integers(rng, "int8", 2500, 16, 3)
    assert_same(run(*single_node("MatMulInteger", a, b), CUDA), [exact(a, b)])


@cuda_in_sweeps
@pytest.mark.parametrize(("a_type", "b_type"), SIGNS)
def test_zero_points_by_row_and_column(provider, a_type, b_type):
    rng = np.random.default_rng(0)
    a, b = random_integers(rng, a_type, 2, 5, 40), random_integers(rng, b_type, 40, 6)
    a_zero, b_zero = random_integers(rng, a_type, 2, 5, 1), random_integers(rng, b_type, 6)
    model = single_node("MatMulInteger", a, b, a_zero, b_zero, constant=(1, 3))
    assert_same(run(*model, provider), [exact(a, b, a_zero, b_zero)])


@pytest.mark.parametrize(("a_shape", "b_shape"), [((7,), (7, 3)), ((2, 4, 7), (7,)), ((7,), (7,))])
def test_vectors(a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b = random_integers(rng, "int8", *a_shape), random_integers(rng, "uint8", *b_shape)
    assert_same(run(*single_node("MatMulInteger", a, b, np.int8(-3), np.uint8(9)), CPU), [exact(a, b, -3, 9)])


@pytest.mark.parametrize("k", [258, 259, 1025, 5000, 40_001])
@pytest.mark.parametrize(("a_type", "b_type"), SIGNS)
def test_the_largest_sums_are_exact(a_type, b_type, k):
    """Odd sums past 2^24, which float32 would round, and past 2^31, which wrap around."""
    largest = {"uint8": 255, "int8": -127}
    a, b = np.full((2, k), largest[a_type], a_type), np.full((k, 2), largest[b_type], b_type)
    assert_same(run(*single_node("MatMulInteger", a, b, constant=(1,)), CPU), [exact(a, b)])


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_the_oldest_and_newest_architectures(arch):
    code = (
        f"from tests.quantization import test_linear as t;t.test_one_session_multiplies_every_shape({CUDA!r})"
    )
    result = processes.run_on(f"--arch {arch}", code)
    assert result.returncode == 0, result.stderr


def qdq_matmul(op_type, weight_axis, **attributes):
    rng = np.random.default_rng(0)
    feeds = {"a": random_integers(rng, "uint8", 5, 48)}
    constants = {
        "b": random_integers(rng, "int8", 48, 48),
        "b_scale": scales(rng, 48),
        "a_scale": scales(rng),
    }
    constants["a_zero"] = np.uint8(120)
    nodes = [
        helper.make_node("DequantizeLinear", ["a", "a_scale", "a_zero"], ["left"]),
        helper.make_node("DequantizeLinear", ["b", "b_scale"], ["right"], axis=weight_axis),
        helper.make_node(op_type, ["left", "right"], ["product"], **attributes),
        helper.make_node("Relu", ["product"], ["y"]),
    ]
    return make_model(nodes, feeds, ["y"], constants), feeds


@on_numpy
@pytest.mark.parametrize("weight_axis", [0, 1])
@pytest.mark.parametrize(("op_type", "attributes"), [("MatMul", {}), ("Gemm", {"transB": 1, "alpha": 0.5})])
def test_dequantized_operands_with_scales_along_either_axis(provider, op_type, attributes, weight_axis):
    model, feeds = qdq_matmul(op_type, weight_axis, **attributes)
    assert_same(run(model, feeds, provider), ReferenceEvaluator(model).run(None, feeds), atol=2e-5)


@pytest.mark.emulated
def test_a_qdq_layer_is_one_launch_on_tensor_cores():
    model, feeds = qdq_matmul("Gemm", 0, transB=1)
    runner = session(model, CUDA)
    with emulator.measure() as measured:
        outputs = runner.run(None, feeds)
    assert measured.kernel_launches == 1
    assert measured.mma_instructions > 0
    assert_same(outputs, ReferenceEvaluator(model).run(None, feeds), atol=2e-5)


# Against onnxruntime both operands are uint8: its kernels for mixed signs saturate on some processors.
def operands(rng, a_shape, b_shape, columns):
    a = random_integers(rng, "uint8", *a_shape), scales(rng), np.uint8(131)
    return (
        *a,
        random_integers(rng, "uint8", *b_shape),
        scales(rng, columns),
        rng.integers(120, 136, columns, np.uint8),
    )


def assert_integers_match_onnxruntime(model, feeds, provider):
    assert_nearly_the_same_integers(run(model, feeds, provider)[0], oracle_session(model).run(None, feeds)[0])


@cuda_in_sweeps
def test_qlinear_matmul_by_column(provider):
    inputs = *operands(np.random.default_rng(0), (2, 9, 33), (33, 20), 20), np.float32(0.3), np.uint8(100)
    assert_integers_match_onnxruntime(*single_node("QLinearMatMul", *inputs, constant=range(1, 8)), provider)


def test_qlinear_matmul_of_float8():
    a, b = (np.array(x, ml_dtypes.float8_e4m3fn) for x in ([[1.5, -2]], [[2, 448], [0.25, -448]]))
    zero = np.zeros((), a.dtype)
    inputs = a, np.float32(2), zero, b, np.float32(0.5), zero, np.float32(2), zero
    assert run(*single_node("QLinearMatMul", *inputs), CPU)[0].tolist() == [[1.25, 448]]


@on_numpy
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (1, 1)])
def test_qgemm(provider, trans_a, trans_b):
    rng = np.random.default_rng(0)
    inputs = operands(rng, (33, 9) if trans_a else (9, 33), (20, 33) if trans_b else (33, 20), 20)
    inputs += (rng.integers(-9999, 9999, 20, np.int32),)
    attributes = {"domain": MICROSOFT, "alpha": 0.7, "transA": trans_a, "transB": trans_b}
    assert_matches_onnxruntime(*single_node("QGemm", *inputs, **attributes), provider)
    assert_integers_match_onnxruntime(
        *single_node("QGemm", *inputs, np.float32(0.3), np.uint8(100), **attributes), provider
    )


@cuda_in_sweeps
def test_matmuls_that_return_floats(provider):
    rng = np.random.default_rng(0)
    a, a_scale, a_zero, b, b_scale, b_zero = operands(rng, (2, 9, 33), (33, 20), 20)
    bias, x = rng.normal(size=20).astype(np.float32), rng.normal(size=a.shape).astype(np.float32)
    for op_type, inputs in (
        ("MatMulIntegerToFloat", (a, b, a_scale, b_scale, a_zero, b_zero, bias)),
        ("DynamicQuantizeMatMul", (x, b, b_scale, b_zero, bias)),
    ):
        assert_matches_onnxruntime(*single_node(op_type, *inputs, domain=MICROSOFT, constant=(1,)), provider)


@on_numpy
def test_conv_integer_pads_with_the_zero_point(provider):
    rng = np.random.default_rng(0)
    x, w, w_zero = (
        random_integers(rng, "int8", 2, 4, 6, 5),
        random_integers(rng, "uint8", 6, 2, 3, 2),
        random_integers(rng, "uint8", 6),
    )
    attributes = {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]}
    centered = x.astype(np.float64) + 7, w - w_zero.astype(np.float64).reshape(-1, 1, 1, 1)
    model, feeds = single_node("Conv", *centered, **attributes)
    expected = ReferenceEvaluator(model).run(None, feeds)[0].astype(np.int32)
    assert_same(
        run(*single_node("ConvInteger", x, w, np.int8(-7), w_zero, **attributes), provider), [expected]
    )


@cuda_in_sweeps
@pytest.mark.parametrize(
    "form", [{}, {"domain": MICROSOFT, "channels_last": 1}], ids=["onnx", "channels-last"]
)
def test_qlinear_conv_by_channel(provider, form):
    rng = np.random.default_rng(0)
    *inputs, _ = operands(rng, (2, 4, 6, 4), (6, 4, 3, 3), 6)
    inputs += [np.uint8(125), np.float32(0.3), np.uint8(100), rng.integers(-9999, 9999, 6, np.int32)]
    model = single_node("QLinearConv", *inputs, constant=range(1, 9), pads=[1] * 4, **form)
    assert_integers_match_onnxruntime(*model, provider)


@pytest.mark.parametrize(
    ("b_shape", "a_zero", "b_zero", "message"),
    [
        ((5, 3), (), (), "cannot multiply"),
        ((4, 3), (4,), (), "the zero point of A has shape"),
        ((4, 3), (), (4, 3), "the zero point of B has shape"),
    ],
)
def test_operands_that_do_not_fit_are_refused(b_shape, a_zero, b_zero, message):
    inputs = (np.ones(shape, np.uint8) for shape in ((2, 4), b_shape, a_zero, b_zero))
    with pytest.raises(errors.InvalidArgument, match=message):
        run(*single_node("MatMulInteger", *inputs), CPU)
