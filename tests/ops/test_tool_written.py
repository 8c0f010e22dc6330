"""`com.microsoft` operators that onnxruntime's quantizers, optimisers and exporters write."""

import gc
import math

import numpy as np
import onnx
import pytest

import gpurt
from tests import emulator
from tests.support import (
    CPU,
    CUDA,
    MICROSOFT,
    assert_matches_onnxruntime,
    assert_same,
    oracle_session,
    parse_model,
    run,
    session,
    single_node,
)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape).astype(dtype)


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8).view(dtype)


def node(op_type, *inputs, **attributes):
    return single_node(op_type, *inputs, domain=MICROSOFT, **attributes)


def bnb4(rows, columns, k, dtype=np.float32, constant=(1, 2), transB=1, **attributes):
    a = normal(*rows, k if transB else columns).astype(np.float16).astype(dtype)
    absmax = abs(normal(-(-columns * k // 16))).astype(np.float16).astype(dtype)
    attributes |= {"K": k, "N": columns, "block_size": 16, "transB": transB}
    return node("MatMulBnb4", a, codes(-(-columns * k // 2)), absmax, constant=constant, **attributes)


@pytest.mark.parametrize(
    "case",
    [
        {"rows": (2, 3), "columns": 8, "k": 32, "quant_type": 1},
        {"rows": (), "columns": 7, "k": 19, "quant_type": 0},
        {"rows": (3,), "columns": 7, "k": 19, "quant_type": 1, "constant": ()},
    ],
)
def test_bnb4(case, provider):
    assert_matches_onnxruntime(*bnb4(**case), provider, atol=1e-5)


def test_bnb4_without_the_transpose():
    """onnxruntime's CPU provider leaves part of this result unwritten, so it only supplies the weights."""
    (weights,) = oracle_session(bnb4((1,), 7, 19, quant_type=1)[0]).run(None, {"x0": np.eye(19, dtype="f4")})
    model, feeds = bnb4((3,), 7, 19, quant_type=1, transB=0)
    assert_same(run(model, feeds, CPU), [feeds["x0"] @ weights.T], atol=1e-5)


@pytest.mark.sweep
def test_bnb4_in_float16(provider):
    (expected,) = run(*bnb4((4,), 24, 64, quant_type=1), CPU)
    actual = run(*bnb4((4,), 24, 64, np.float16, quant_type=1), provider)
    assert_same(actual, [expected.astype(np.float16)], rtol=2e-3, atol=1e-2)


@pytest.mark.emulated
def test_bnb4_weights_stay_packed_on_the_gpu():
    """Layers take turns in one piece of the arena."""
    layer = "h{1} = com.microsoft.MatMulBnb4<K=128, N=128, block_size=16, quant_type=1>(h{0}, b{0}, s)"

    def held(layers):
        body = " ".join(layer.format(index, index + 1) for index in range(layers))
        model = parse_model(f"g (float[1, 128] h0) => (float[1, 128] h{layers}) {{ {body} }}")
        weights = {f"b{index}": codes(8192) + index for index in range(layers)} | {"s": normal(1024) / 9}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
        gc.collect()
        before, ours = emulator.allocated_bytes(), session(model, CUDA)
        ours.run(None, {"h0": normal(1, 128)})
        return emulator.allocated_bytes() - before

    assert held(6) - held(2) < 4 * 128 * 128


def test_bnb4_with_too_few_packed_weights():
    model, feeds = bnb4((1,), 8, 32, constant=(), quant_type=0)
    with pytest.raises(gpurt.InvalidArgument, match=r"B has shape .* needs 128"):
        run(model, feeds | {"x1": codes(127)}, CPU)


@pytest.mark.parametrize(("dtype", "is_full"), [(np.uint8, True), (np.int8, False)])
def test_quantized_embeddings(dtype, is_full, provider):
    ids, mask = np.int32(codes(2, 5) % 11), np.int32(np.arange(5) < [[5], [2]])
    tables = [codes(*shape, dtype=dtype) for shape in [(11, 8), (7, 8), (2, 8), (8,), (8,)]]
    scales, zeros = list(np.float32([0.01, 0.02, 0.03, 0.01, 0.02])), list(codes(5, dtype=dtype))
    inputs = [ids, ids % 2, *tables, mask, *scales, *zeros]
    inputs = [
        each if is_full or index not in (1, 4, 7, 10, 15) else None for index, each in enumerate(inputs)
    ]
    model, feeds = node("QEmbedLayerNormalization", *inputs, outputs=2, constant={*range(2, 18)} - {7})
    assert_matches_onnxruntime(model, feeds, provider, atol=1e-5)


def test_integer_experts_ignore_the_scales_of_floating_point_ones():
    experts = [codes(3, 16, 16), abs(normal(3, 16)) / 99, None] * 2
    unused = [*[np.float32([2, 3, 4])] * 4, *[np.full((3, 1, 1), 5, np.float32)] * 2]
    inputs = [normal(5, 16), normal(5, 3), *experts, *[None] * 7, *unused]
    inputs[2:4] = codes(3, 32, 16), abs(normal(3, 32)) / 99
    settings = {"k": 2, "expert_weight_bits": 8, "activation_type": "swiglu", "swiglu_fusion": 1}
    model, feeds = node("QMoE", *inputs, constant=range(2, 21), normalize_routing_weights=1, **settings)
    assert_matches_onnxruntime(model, feeds, CPU, atol=1e-4)


def t5_bucket(offset, buckets, max_distance, is_bidirectional):
    """From the paper's rule, in integers: the edges of the wide buckets are a geometric series."""
    side = buckets // 2 if is_bidirectional else buckets
    distance, exact = abs(offset) if is_bidirectional else max(-offset, 0), side // 2
    wide = side - exact
    passed = sum(distance**wide * exact**n >= max_distance**n * exact**wide for n in range(1, wide))
    return side * (is_bidirectional and offset > 0) + (distance if distance < exact else exact + passed)


@pytest.mark.parametrize("is_bidirectional", [0, 1])
def test_relative_position_bias(is_bidirectional, provider):
    table = normal(2, 32)
    settings = {"max_distance": 128, "is_bidirectional": is_bidirectional}
    model, _ = node("RelativePositionBias", table.reshape(32, 2), 1, 1, constant=[0], **settings)
    ours = session(model, provider)
    for queries, keys in [(140, 140), (3, 9), (5, 5), (1, 0)]:
        by_offset = np.array([t5_bucket(offset, 32, **settings) for offset in range(-140, 140)])
        expected = table[None, :, by_offset[140 + np.arange(keys) - np.arange(queries)[:, None]]]
        assert_same(ours.run(None, {"x1": np.array(queries), "x2": np.array(keys)}), [expected], 0, 0)


def test_gated_relative_position_bias(provider):
    inputs = normal(2, 3, 8), normal(8), normal(1, 2, 3, 3), normal(4, 6), normal(6), normal(1, 2, 1, 1)
    query, query_bias, rel_pos, weight, bias, eco = (each.astype(np.float64) for each in inputs)
    projected = (query + query_bias).reshape(2, 3, 2, 4).swapaxes(1, 2) @ weight + bias
    update, reset = np.split(1 / (1 + np.exp(-projected.reshape(2, 2, 3, 2, 3).sum(-1))), 2, -1)
    expected = (update * (reset * eco - 1) + 2) * rel_pos
    actual = run(*node("GatedRelativePositionBias", *inputs, num_heads=2), provider)
    assert_same(actual, [expected.astype(np.float32)], atol=1e-5)


def test_padding_is_removed_and_restored(provider):
    model = parse_model("""g (float[b, s, 2] x, int32[b] counts) => (tokens, offsets, sums, most, y) {
        tokens, offsets, sums, most = com.microsoft.RemovePadding(x, counts)
        y = com.microsoft.RestorePadding(tokens, offsets)
    }""")
    ours, x = session(model, provider), normal(3, 4, 2)
    for counts in map(np.int32, ([1, 2, 4], [3, 0, 1])):
        kept = np.arange(4) < counts[:, None]
        offsets = np.int32(np.argsort(~kept.ravel(), kind="stable")).reshape(3, 4)
        expected = [
            x[kept],
            offsets,
            np.int32([0, *counts.cumsum()]),
            counts.max(keepdims=True),
            x * kept[..., None],
        ]
        assert_same(ours.run(None, {"x": x, "counts": counts}), expected)
    with pytest.raises(gpurt.InvalidArgument, match="token count"):
        ours.run(None, {"x": x, "counts": np.int32([1, 5, 1])})


@pytest.mark.parametrize("op_type", ["PackedAttention", "PackedMultiHeadAttention"])
def test_packed_attention(op_type, provider):
    x, weights, bias = normal(5, 16), normal(16, 48) / 4, normal(48)
    layout = np.int32([[0, 1, 3], [4, 5, 2]]), np.int32([0, 2, 5])
    expected = []
    for tokens in np.split(x.astype(np.float64) @ weights + bias, [2]):
        query, key, value = tokens.reshape(-1, 3, 2, 8).transpose(1, 2, 0, 3)
        scores = np.exp(query @ key.mT / math.sqrt(8))
        expected += list((scores / scores.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(-1, 16))
    operands = [x, weights] if op_type == "PackedAttention" else np.split(x @ weights, 3, 1)
    actual = run(*node(op_type, *operands, bias, *layout, num_heads=2), provider)
    assert_same(actual, [np.float32(expected)], atol=1e-5)


def test_gemma_rotary_embedding(provider):
    angles, (*halves,) = normal(2, 3, 4), normal(4, 2, 2, 3, 4, dtype=np.float16)
    cos, sin = (function(angles[:, None].astype(np.float64)) for function in (np.cos, np.sin))
    expected = [np.float16(x * cos + rotated * sin) for x, rotated in (halves[:2], halves[2:])]
    assert_same(
        run(*node("GemmaRotaryEmbedding", angles, *halves, outputs=2), provider), expected, 2e-3, 2e-3
    )


OTHER_FORMS = [
    node("ExpandDims", normal(2, 3), np.int32(-1)),
    node("GridSample", normal(1, 2, 3, 4), normal(1, 2, 2, 2), mode="bilinear", padding_mode="border"),
    node("Pad", normal(2, 3), np.array([1, 0, 0, 2]), np.float32([7])),
    node("Range", np.int32([2]), np.int32(6)),
    node("Unique", np.float32([2, 1, 1, 3, 2]), outputs=3),
    node("MatMulInteger16", codes(2, 6, dtype=np.int16) // 4, codes(3, 8, dtype=np.int16)),
    node("UnfoldTensor", normal(2, 8, 3), dim=1, size=3, step=2),
    node("NhwcMaxPool", codes(1, 5, 4, 3), kernel_shape=[2, 3], strides=[2, 1], pads=[1, 0, 0, 1]),
    node("ConvTransposeWithDynamicPads", normal(1, 2, 3, 3), normal(2, 1, 3, 3), np.array([1, 0, 1, 0])),
]


@pytest.mark.parametrize("case", OTHER_FORMS, ids=lambda case: case[0].graph.node[0].op_type)
@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_other_forms_of_standard_operators(case, provider):
    assert_matches_onnxruntime(*case, provider, atol=1e-5)
