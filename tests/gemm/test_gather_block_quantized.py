"""The rules of GatherBlockQuantized, and the one copy that it shares with a tied head."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import gpurt
from tests.gemm.layers import BF16, F16, F32, F64, Quantized, assert_close, pack
from tests.support import CUDA, MICROSOFT, assert_matches_onnxruntime, make_model, run, session, single_node

INDICES = np.array([[0, 4, -1], [-5, 99, -99]])


def node(data, indices, *tables, constant=(0, 2, 3), **attributes):
    attributes = {"block_size": 16} | attributes
    inputs = (data, indices, *tables)
    return single_node("GatherBlockQuantized", *inputs, constant=constant, domain=MICROSOFT, **attributes)


def gathered(weights, indices, axis=0):
    """With zeros for an index out of range."""
    length = weights.shape[axis]
    padded = np.concatenate([weights, np.zeros_like(weights.take([0], axis))], axis)
    return padded.take(np.where((-length <= indices) & (indices < length), indices % length, length), axis)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_packed_bytes(provider, bits, zeros):
    quantized = Quantized.random(np.random.default_rng(0), F32, 48, 5, bits, 16, zeros)
    integers, *tables = quantized.inputs
    model, feeds = node(integers.reshape(5, -1), INDICES, *tables, bits=bits)
    assert_close(run(model, feeds, provider)[0], gathered(quantized.weights, INDICES), F32)
    assert_matches_onnxruntime(model, feeds, provider)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    "indices", [np.array(3, np.int32), np.zeros((0, 2), np.int64)], ids=["scalar", "empty"]
)
def test_feeds_with_a_partial_block_and_the_default_attributes(provider, dtype, indices):
    random = np.random.default_rng(0)
    integers, scales = random.integers(0, 16, (5, 200)), random.normal(size=(5, 2)).astype(dtype)
    model, feeds = single_node("GatherBlockQuantized", pack(integers, 4), indices, scales, domain=MICROSOFT)
    weights = (integers - 8) * scales.astype(F64).repeat(128, 1)[:, :200]
    assert_close(run(model, feeds, provider)[0], gathered(weights, indices), dtype)


@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
@pytest.mark.parametrize(("along", "blocked"), [(0, 2), (2, 2), (-1, 1), (1, -1), (1, 1)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_types_on_any_axes(provider, dtype, low, along, blocked, has_zeros):
    random, shape = np.random.default_rng(0), (5, 20, 40)
    block_of = np.arange(shape[blocked]) // 16
    block_shape = list(shape)
    block_shape[blocked] = block_of[-1] + 1
    integers, zeros = (random.integers(low, low + 16, each) for each in (shape, block_shape))
    scales = random.normal(size=block_shape).astype(F32)
    weights = (integers - has_zeros * zeros.take(block_of, blocked)) * scales.astype(F64).take(
        block_of, blocked
    )
    tables = [scales, *[zeros.astype(dtype)] * has_zeros]
    model, feeds = node(integers.astype(dtype), INDICES, *tables, gather_axis=along, quantize_axis=blocked)
    assert_close(run(model, feeds, provider)[0], gathered(weights, INDICES, along), F32)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn])
@pytest.mark.parametrize(
    ("block_size", "scales_shape"), [(16, (5, 3)), (0, (5, 1)), (0, (1, 1)), (16, (1, 3))]
)
def test_float_data_is_only_scaled(provider, dtype, block_size, scales_shape):
    random = np.random.default_rng(0)
    data, scales = random.normal(size=(5, 40)).astype(dtype), random.normal(size=scales_shape).astype(F32)
    weights = data.astype(F64) * scales.repeat(block_size or 40, 1)[:, :40]
    (y,) = run(*node(data, INDICES, scales, block_size=block_size), provider)
    assert_close(y, gathered(weights, INDICES), F32)


BYTES, SCALES = np.zeros((5, 16), np.uint8), np.ones((5, 2), F32)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ((BYTES, INDICES, SCALES), {"bits": 3}, "bits must be 2, 4 or 8"),
        ((BYTES, INDICES, SCALES), {"block_size": 24}, "block_size must be a power of two from 16"),
        ((BYTES, INDICES, SCALES), {"block_size": 0}, "block_size must be a power of two from 16"),
        ((BYTES, INDICES, SCALES), {"gather_axis": 1}, "uint8 data is gathered along axis 0"),
        ((BYTES, INDICES, SCALES), {"quantize_axis": 2}, "axis 2"),
        ((BYTES, INDICES, SCALES[:, :1]), {}, "scales has shape"),
        ((BYTES, INDICES, SCALES, BYTES[:, :2]), {}, "zero_points has shape"),
        ((BYTES, INDICES, SCALES, SCALES), {}, "zero_points .*float"),
        ((BYTES, INDICES.astype(F32), SCALES), {}, "the indices .*float"),
        ((BYTES[0], INDICES, SCALES), {}, "two axes or more"),
        ((BYTES.astype(F32), INDICES, SCALES), {}, "data cannot be"),
        ((BYTES.astype(ml_dtypes.int4), INDICES, SCALES[:, :1]), {"bits": 8}, "bits must be 4"),
        ((BYTES.astype(ml_dtypes.float8_e4m3fn), INDICES, SCALES[:, :1], BYTES), {}, "no zero points"),
    ],
)
def test_bad_operands(provider, inputs, attributes, message):
    with pytest.raises(gpurt.InvalidArgument, match=f"GatherBlockQuantized.*{message}"):
        run(*node(*inputs, **attributes), provider)


@pytest.mark.emulated
@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_embedding_and_its_head_share_one_copy(monkeypatch, is_quantized):
    from gpurt.backends.cuda.driver.memory import CudaAllocator

    random, words, k = np.random.default_rng(0), 300, 128
    if is_quantized:
        quantized = Quantized.random(random, F16, k, words)
        weights, tables = quantized.weights, dict(zip(["w", "scales"], quantized.inputs, strict=True))
        form = {"domain": MICROSOFT, "block_size": 32}
        nodes = [
            helper.make_node("Reshape", ["w", "shape"], ["table"]),
            helper.make_node("GatherBlockQuantized", ["table", "ids", "scales"], ["x"], **form),
            helper.make_node("MatMulNBits", ["x", "w", "scales"], ["y"], K=k, N=words, **form),
        ]
    else:
        tables = {"w": random.normal(size=(k, words)).astype(F16)}
        weights = tables["w"].T.astype(F64)
        nodes = [
            helper.make_node("Transpose", ["w"], ["table"]),
            helper.make_node("Gather", ["table", "ids"], ["x"]),
            helper.make_node("MatMul", ["x", "w"], ["y"]),
        ]
    uploads, reserve = [], CudaAllocator.reserve

    def spy(memory, nbytes, purpose):
        uploads.extend([nbytes] * ("weight" in purpose))
        return reserve(memory, nbytes, purpose)

    monkeypatch.setattr(CudaAllocator, "reserve", spy)
    constants = tables | {"shape": np.array([words, -1])}
    ours = session(make_model(nodes, {"ids": np.array([0])}, ["y"], constants), CUDA)
    for rows in (1, 40):
        ids = random.integers(0, words, rows)
        assert_close(ours.run(None, {"ids": ids})[0], weights[ids] @ weights.T, F16)
    (large,) = (nbytes for nbytes in uploads if nbytes > 64)
    assert 1 <= large / sum(table.nbytes for table in tables.values()) <= 1.02
