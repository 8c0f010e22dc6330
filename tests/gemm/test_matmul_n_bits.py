"""The rules of MatMulNBits. test_few_rows.py has more of its forms."""

import numpy as np
import pytest

import gpurt
from gpurt import errors
from gpurt.backends.cuda.ops.gemm import dequantize
from tests.gemm.layers import BF16, F16, F32, F64, Layer, Quantized, assert_close, pack
from tests.support import CUDA, MICROSOFT, assert_matches_onnxruntime, assert_same, run, session, single_node

K, N = 80, 11  # three blocks: the last is partial, and packed zero points leave half a byte over
ALL = range(1, 6)


def node(*inputs, constant=ALL, **attributes):
    attributes = {"K": K, "N": N, "block_size": 32} | attributes
    return single_node("MatMulNBits", *inputs, constant=constant, domain=MICROSOFT, **attributes)


def operands(shape=(20, K), **form):
    random = np.random.default_rng(0)
    return random.normal(size=shape).astype(F32), Quantized.random(random, F32, K, N, **form)


@pytest.mark.parametrize(
    ("bits", "block_size", "zeros"),
    [
        (4, 32, None),
        (4, 32, "packed"),
        (4, 16, "float"),
        (2, 16, "packed"),
        (8, 512, None),
        (8, 32, "packed"),
    ],
)
def test_it_agrees_with_onnxruntime(provider, bits, block_size, zeros):
    x, quantized = operands(bits=bits, block_size=block_size, zeros=zeros)
    model, feeds = node(x, *quantized.inputs, bits=bits, block_size=block_size)
    assert_matches_onnxruntime(model, feeds, provider, atol=1e-5)
    assert_close(run(model, feeds, provider)[0], x @ quantized.weights.T, F32)


@pytest.mark.parametrize(
    "layer", [Layer(F16, 77, 21, 4, 32, "packed"), Layer(BF16, 130, 21, 8, 64, "float")], ids=str
)
def test_many_rows_in_half_precision(provider, layer):
    layer.check(session(layer.model(), provider), 40)


@pytest.mark.parametrize("shape", [(K,), (1, K), (2, 1, 10, K), (0, K)])
@pytest.mark.parametrize("constant", [ALL, ()], ids=["weights", "feeds"])
def test_flat_scales_and_a_bias(provider, shape, constant):
    x, quantized = operands(shape, zeros="packed")
    values, scales, zeros = quantized.inputs
    bias = np.arange(N, dtype=F32)
    model, feeds = node(x, values, scales.ravel(), zeros.ravel(), None, bias, constant=constant)
    assert_close(run(model, feeds, provider)[0], x @ quantized.weights.T + bias, F32)


@pytest.mark.parametrize("accuracy_level", [1, 4])
def test_accuracy_level_changes_nothing(provider, accuracy_level):
    x, quantized = operands()
    (y,) = run(*node(x, *quantized.inputs, accuracy_level=accuracy_level), provider)
    assert_close(y, x @ quantized.weights.T, F32)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("constant", [ALL, ()], ids=["weights", "feeds"])
def test_g_idx_names_the_block_of_each_weight(provider, bits, constant):
    random = np.random.default_rng(0)
    x, scales = (random.normal(size=shape).astype(F32) for shape in [(20, K), (N, 3)])
    values, zeros = (random.integers(0, 2**bits, shape) for shape in [(N, 3, 32), (N, 3)])
    blocks = random.integers(0, 3, K, np.int32)
    weights = (values.reshape(N, -1)[:, :K] - zeros[:, blocks]) * scales[:, blocks].astype(F64)
    model, feeds = node(
        x, pack(values, bits), scales, pack(zeros, bits), blocks, bits=bits, constant=constant
    )
    assert_close(run(model, feeds, provider)[0], x @ weights.T, F32)


@pytest.mark.parametrize("bias", [None, np.arange(N, dtype=F32)])
def test_no_weights_leave_the_bias(provider, bias):
    x, values, scales = np.ones((2, K), F32), np.zeros((N, 0, 16), np.uint8), np.zeros((N, 0), F32)
    expected = np.zeros((2, N), F32) + (0 if bias is None else bias)
    assert_same(run(*node(x, values, scales, None, None, bias), provider), [expected])


def test_large_weights_are_dequantized_in_pieces(monkeypatch):
    monkeypatch.setattr(dequantize, "MAX_DEQUANTIZED_BYTES", 256 * 80 * 2)
    layer = Layer(F16, 77, 600, 4, 32, "packed")
    ours = session(layer.model(), CUDA)
    layer.check(ours, 40)
    assert [step.startswith("dequantize") for step in ours.explain().plans[0].steps] == [True, False] * 3


@pytest.mark.parametrize(
    ("replaced", "attributes", "message"),
    [
        ({}, {"bits": 3}, "bits must be 2, 4 or 8"),
        ({}, {"block_size": 8}, "block_size must be a power of two from 16"),
        ({}, {"block_size": 48}, "block_size must be a power of two from 16"),
        ({}, {"K": 81}, r"A has shape \[20, 80\], but K is 81"),
        ({}, {"N": 12}, "B has shape"),
        ({0: np.zeros((20, K))}, {}, "A .*double"),
        ({1: np.zeros((N, 3, 16), np.int8)}, {}, "B .*int8"),
        ({2: np.zeros((N, 3), F16)}, {}, "scales .*float16"),
        ({2: np.zeros((N, 2), F32)}, {}, "scales has shape"),
        ({3: np.zeros((N * 3 + 1) // 2, np.uint8)}, {}, "zero_points has shape"),  # its rows are not padded
        ({3: np.zeros((N, 3), np.int32)}, {}, "zero_points .*int32"),
        ({4: np.zeros(K - 1, np.int32)}, {}, "g_idx has shape"),
        ({4: np.full(K, 3, np.int32)}, {}, "out of range"),
        ({5: np.zeros(N + 1, F32)}, {}, "bias has shape"),
    ],
)
def test_bad_operands(provider, replaced, attributes, message):
    x, quantized = operands()
    inputs = dict(enumerate([x, *quantized.inputs, None, None, None])) | replaced
    with pytest.raises(gpurt.InvalidArgument, match=f"MatMulNBits.*{message}"):
        run(*node(*inputs.values(), constant=(), **attributes), provider)


def test_prepacked_weights_are_refused(provider):
    x, quantized = operands()
    with pytest.raises(errors.NotImplemented, match="weight_prepacked"):
        run(*node(x, *quantized.inputs, weight_prepacked=1), provider)
