"""MoE and QMoE, against onnxruntime's CPU provider, and against float64 for the forms that it lacks."""

import gc

import ml_dtypes
import numpy as np
import pytest

from gpurt import errors
from tests import emulator, support

EXPERTS, HIDDEN, INNER = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1, "k": 2}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
ON_BOTH = [support.CPU, pytest.param(support.CUDA, marks=pytest.mark.sweep)]
each_provider = pytest.mark.parametrize("provider", ON_BOTH, ids=["cpu", "cuda"])


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def tokens(count, experts=EXPERTS, dtype=np.float32):
    return normal(count, HIDDEN, dtype=dtype), normal(count, experts, dtype=dtype)


def layer(columns, k, seed=0, experts=EXPERTS):
    return normal(experts, columns, k, seed=seed) / k**0.5, normal(experts, columns, seed=seed)


def node(op_type, *inputs, **attributes):
    return support.single_node(
        op_type, *inputs, constant=[*range(2, 14), 15, 16], domain=support.MICROSOFT, **attributes
    )


def moe(x, logits, *layers, **attributes):
    layers = layers or (layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER))
    return node("MoE", x, logits, *(array.astype(x.dtype) for pair in layers for array in pair), **attributes)


def pack(codes, bits):
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return (
        (padded.reshape(*codes.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    )


def quantized_layer(columns, k, bits, block_size, has_zeros, dtype, experts=EXPERTS):
    """The operator's weights, scales, bias and zero points, and the same layer in floats."""
    rng, size = np.random.default_rng([columns, bits]), block_size or k
    shape = (experts, columns, k // size) if block_size else (experts, columns)
    codes = rng.integers(0, 2**bits, (experts, columns, k))
    scales = (rng.uniform(-4, 4, shape) / 2**bits / k**0.5).astype(dtype)
    zeros = rng.integers(0, 2**bits, shape) if has_zeros else np.full(shape, 2 ** (bits - 1))
    weights = codes - zeros.reshape(experts, columns, -1).repeat(size, 2)
    weights = weights * scales.astype(float).reshape(experts, columns, -1).repeat(size, 2)
    bias = normal(experts, columns, dtype=dtype)
    return (pack(codes, bits), scales, bias, pack(zeros, bits) if has_zeros else None), (weights, bias)


def qmoe(x, logits, bits=4, block_size=32, has_zeros=False, shares=None, inner=INNER, **attributes):
    form = bits, block_size, has_zeros, x.dtype, logits.shape[1]
    (fc1, plain1), (fc2, plain2) = (
        quantized_layer(2 * inner, HIDDEN, *form),
        quantized_layer(HIDDEN, inner, *form),
    )
    inputs = x, logits, *fc1[:3], *fc2[:3], None, None, None, fc1[3], fc2[3], None, shares
    attributes |= {"expert_weight_bits": bits} | ({"block_size": block_size} if block_size else {})
    return node("QMoE", *inputs, **SWIGLU | attributes), (plain1, plain2)


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def silu(x):
    return x / (1 + np.exp(-x))


def interleaved_swiglu(x):
    return silu(x[::2]) * x[1::2]


def best_two(logits):
    chosen = np.argsort(logits, kind="stable")[-2:]
    return chosen, softmax(logits[chosen])


def reference(x, logits, layers, activate=interleaved_swiglu, route=best_two):
    layers = [[array.astype(float) for array in pair] for pair in layers]
    (w2, b2), output = layers.pop(1), np.zeros(x.shape)
    for token, row in enumerate(x.astype(float)):
        for expert, share in zip(*route(logits[token].astype(float)), strict=True):
            inner = activate(*(weights[expert] @ row + bias[expert] for weights, bias in layers))
            output[token] += share * (w2[expert] @ inner + b2[expert])
    return output


def assert_close(output, expected):
    tolerance = 2e-5 if output.dtype == np.float32 else 4 * float(ml_dtypes.finfo(output.dtype).eps)
    np.testing.assert_allclose(output.astype(float), expected, tolerance, tolerance)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
@pytest.mark.parametrize(("k", "normalizes"), [(1, 0), (3, 0), (3, 1), (EXPERTS, 1)])
def test_activations_and_routing(activation, k, normalizes):
    layers = layer(INNER, HIDDEN), layer(HIDDEN, INNER)
    model = moe(*tokens(7), *layers, activation_type=activation, k=k, normalize_routing_weights=normalizes)
    support.assert_matches_onnxruntime(*model, support.CPU, **CLOSE)


@each_provider
def test_many_shapes_in_one_session(provider):
    attributes = SWIGLU | {"swiglu_limit": 1.5, "activation_alpha": 1.702, "activation_beta": 1.0}
    x, logits = tokens(1)
    model, _ = moe(x[None], logits, **attributes)
    session, oracle = support.session(model, provider), support.oracle_session(model)
    for batch, width in [(1, 1), (2, 3), (1, 70), (3, 17), (1, 1)]:
        x, logits = tokens(batch * width)
        for routed in (logits, logits.round(), logits * 0):  # with ties, and with all tokens on two experts
            feeds = {"x0": x.reshape(batch, width, HIDDEN), "x1": routed}
            support.assert_same(session.run(None, feeds), oracle.run(None, feeds), **CLOSE)
    (empty,) = session.run(None, {"x0": x[None, :0], "x1": logits[:0]})
    assert empty.shape == (1, 0, HIDDEN)


def test_weights_with_their_sizes_swapped():
    layers = [
        (w.reshape(EXPERTS, w.shape[2], -1), b) for w, b in (layer(INNER, HIDDEN), layer(HIDDEN, INNER))
    ]
    support.assert_matches_onnxruntime(*moe(*tokens(4), *layers, k=2), support.CPU, **CLOSE)


def tanh_gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("attributes", "columns", "activate"),
    [
        ({"swiglu_fusion": 0}, (INNER, INNER), lambda g, u: silu(g) * u),
        ({"swiglu_fusion": 2}, (2 * INNER,), lambda x: silu(x[:INNER]) * x[INNER:]),
        ({"activation_type": "geglu"}, (2 * INNER,), lambda x: tanh_gelu(x[::2]) * x[1::2]),
        ({"activation_type": "silu", "swiglu_fusion": 0}, (INNER, INNER), lambda g, u: silu(g) * u),
        ({"activation_type": "relu2", "swiglu_fusion": 0}, (INNER,), lambda x: x.clip(0) ** 2),
        (
            {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            (2 * INNER,),
            lambda x: np.minimum(silu(x[::2]), 0.5) * x[1::2].clip(-0.5, 0.5),
        ),
    ],
)
def test_other_gates(attributes, columns, activate):
    layers = [layer(count, HIDDEN, seed) for seed, count in enumerate(columns)]
    layers.insert(1, layer(HIDDEN, INNER))
    (output,) = support.run(*moe(*tokens(6), *layers, **SWIGLU | attributes), support.CPU)
    assert_close(output, reference(*tokens(6), layers, activate))


def test_the_sparse_mixer():
    def route(logits):
        left, chosen, shares = list(range(EXPERTS)), [], []
        for _ in range(2):
            best = max(left, key=logits.__getitem__)
            close = [e for e in left if logits[best] - logits[e] <= 0.02 * max(abs(logits[e]), logits[best])]
            chosen.append(best)
            shares.append(softmax(logits[close])[close.index(best)])
            left.remove(best)
        return chosen, shares

    (x, logits), layers = tokens(20), (layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER))
    logits += 30
    (output,) = support.run(*moe(x, logits, *layers, **SWIGLU, use_sparse_mixer=1), support.CPU)
    assert_close(output, reference(x, logits, layers, route=route))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block_size", [0, 32])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantized_weights_agree_with_onnxruntime(bits, block_size, has_zeros):
    model, layers = qmoe(*tokens(9), bits, block_size, has_zeros)
    (output,), (expected,) = (
        support.run(*model, support.CPU),
        support.oracle_session(model[0]).run(None, model[1]),
    )
    assert_close(output, reference(*tokens(9), layers))
    # onnxruntime rounds the activations to 8 bits for some of these.
    assert np.linalg.norm(output - expected) <= 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("normalizes", [0, 1])
def test_routing_weights_apart_from_the_logits(normalizes):
    model, _ = qmoe(*tokens(9), shares=abs(normal(9, EXPERTS, seed=1)), normalize_routing_weights=normalizes)
    support.assert_matches_onnxruntime(*model, support.CPU, **CLOSE)


def test_quantized_routing_is_normalised_only_on_request():
    """onnxruntime's CPU provider ignores the attribute, against its own schema."""
    model, layers = qmoe(*tokens(9), normalize_routing_weights=0)
    expected = reference(*tokens(9), layers, route=lambda x: (best_two(x)[0], softmax(x)[best_two(x)[0]]))
    assert_close(support.run(*model, support.CPU)[0], expected)


@each_provider
@pytest.mark.parametrize(
    ("dtype", "count", "form"),
    [
        (np.float16, 37, {"bits": 4, "block_size": 32, "has_zeros": True}),
        (ml_dtypes.bfloat16, 1, {"bits": 8, "block_size": 0, "inner": 20}),
        (np.float32, 11, {"bits": 2, "block_size": 0, "has_zeros": True, "inner": 80}),
        (np.float32, 2, {"bits": 4, "block_size": 0, "has_zeros": True, "inner": 6}),  # decomposed on CUDA
    ],
)
def test_quantized_types(provider, dtype, count, form):
    x, logits = tokens(count, dtype=dtype)
    model, layers = qmoe(x, logits, **form)
    assert_close(support.run(*model, provider)[0], reference(x, logits, layers))


def test_experts_that_nobody_chose_are_not_touched():
    (x, logits), layers = tokens(9), (layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER))
    logits[:, 1] = -50
    for weights, _ in layers:
        weights[1] = np.nan
    assert_close(
        support.run(*moe(x, logits, *layers, **SWIGLU), support.CPU)[0], reference(x, logits, layers)
    )


@pytest.mark.emulated
@pytest.mark.parametrize("count", [1, pytest.param(16, marks=pytest.mark.sweep)])
def test_tokens_cost_only_their_experts(record_property, count):
    x, logits = tokens(count, experts=32, dtype=np.float16)
    logits[:, [3, 20]] += 20
    (model, feeds), layers = qmoe(x, logits, inner=HIDDEN)
    session = support.session(model, support.CUDA)
    for _ in range(2):
        session.run(None, feeds)
    with emulator.measure() as measured:
        (output,) = session.run(None, feeds)
    assert_close(output, reference(x, logits, layers))
    assert measured.graph_launches == 1  # so the host reads nothing on the way
    expert_bytes = sum(len(tensor.raw_data) for tensor in model.graph.initializer) / 32
    gemv_bytes = sum(launch.bytes_read for launch in measured.launches if launch.name == "expert_gemv")
    # Each matmul also reads the choices and, for several tokens, its 34 bundles of 16 pairs.
    routing_bytes = 2 * (2 * count * 8 + (count > 1) * 34 * 16 * 4)
    assert 2 * expert_bytes <= gemv_bytes <= 2 * expert_bytes + 3 * x.nbytes + routing_bytes
    record_property("launches", len(measured.launches))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (moe(*tokens(2), **SWIGLU | {"k": 6}), "k is 6"),
        (moe(*tokens(2), **SWIGLU | {"swiglu_fusion": 0}), "needs fc3"),
        (moe(*tokens(2), activation_type="tanh"), "no activation_type"),
        (moe(*tokens(2)), "the experts' input"),
        (moe(*tokens(2, experts=6), **SWIGLU), "each of 6 experts"),
        (moe(tokens(2)[0], tokens(3)[1], **SWIGLU), "router_probs"),
        (qmoe(*tokens(2), fc2_expert_weight_bits=8)[0], "the weights of fc2"),
        (qmoe(*tokens(2), fc1_expert_weight_bits=5)[0], "5 bits"),
        (qmoe(*tokens(2), block_size=8)[0], "does not fit block_size"),
        (qmoe(*tokens(2), weights_prepacked=1)[0], "prepacked"),
        (qmoe(*tokens(2), quant_type="fp4")[0], "fc1_scales is"),
        (qmoe(*tokens(2), quant_type="fp6")[0], "quant_type must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, message):
    with pytest.raises((errors.InvalidArgument, errors.NotImplemented), match=message):
        support.run(*model, support.CPU)


def test_weights_in_the_shape_of_prepacked_ones_are_refused():
    (model, feeds), _ = qmoe(*tokens(2))
    model.graph.initializer[0].dims[:] = EXPERTS, HIDDEN, INNER
    with pytest.raises(errors.NotImplemented, match="prepacked"):
        support.run(model, feeds, support.CPU)


@each_provider
@pytest.mark.parametrize("has_zeros", [False, True])
def test_three_bit_experts(provider, has_zeros):
    def bit_stream(codes):
        bits = np.unpackbits(codes[..., None], -1, 3, "little")
        return np.packbits(bits.reshape(*codes.shape[:-1], -1), -1, "little")

    def layer(columns, k):
        codes = np.random.default_rng(k).integers(0, 8, (EXPERTS, columns, k), np.uint8)
        scales = abs(normal(EXPERTS, columns, k // 32)) / 9
        zeros = bit_stream(np.full(scales.shape, 4, np.uint8)) if has_zeros else None
        return bit_stream(codes), scales, zeros, (codes - 4.0) * scales.repeat(32, 2)

    fc1, fc2, (x, logits) = layer(2 * 96, HIDDEN), layer(HIDDEN, 96), tokens(3)
    weights = *fc1[:2], None, *fc2[:2], *[None] * 4, fc1[2], fc2[2]
    form = {"expert_weight_bits": 3, "block_size": 32, "weights_prepacked": 0}
    (y,) = support.run(*node("QMoE", x, logits, *weights, **SWIGLU, **form), provider)
    assert_close(y, reference(x, logits, [(fc1[3], 0 * fc1[3][..., 0]), (fc2[3], 0 * fc2[3][..., 0])]))


def minifloat_layer(columns, k, quant_type, block_size=0, weights_prepacked=-1):
    """The operator's weights, scales, bias and global scales, and the same layer in floats."""
    rng, bias = np.random.default_rng(columns), normal(EXPERTS, columns)
    global_scales = None if block_size else np.float32(rng.uniform(0.02, 0.05, EXPERTS))
    if quant_type == "fp8":
        stored = normal(EXPERTS, columns, k, dtype=ml_dtypes.float8_e4m3fn)
        weights, scales = stored.astype(float), None
        if block_size:
            scales = normal(EXPERTS, -(-columns // block_size), -(-k // block_size)) / 9
            weights *= scales.repeat(block_size, 1).repeat(block_size, 2)[:, :columns, :k]
    else:
        codes = rng.integers(0, 16, (EXPERTS, columns, k), np.uint8)
        size, dtype = (
            (32, ml_dtypes.float8_e8m0fnu) if quant_type != "nvfp4" else (16, ml_dtypes.float8_e4m3fn)
        )
        scales = rng.uniform(0.2, 2, (EXPERTS, columns, k // size)).astype(dtype)
        weights = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * scales.astype(float).repeat(size, 2)
        stored = pack(codes if weights_prepacked == 1 else codes.mT, 4).reshape(EXPERTS, k, -1)
    weights *= 1 if block_size else global_scales[:, None, None]
    return (stored, scales, bias, global_scales), (weights, bias)


@each_provider
@pytest.mark.parametrize(
    "form",
    [
        {"quant_type": "fp4"},
        {"quant_type": "wfp4afp8"},
        {"quant_type": "nvfp4"},
        {"quant_type": "nvfp4", "weights_prepacked": 1},
        {"quant_type": "fp8"},
        {"quant_type": "fp8", "block_size": 32},
        {"quant_type": "fp8", "block_size": 40},
    ],
    ids=lambda form: "-".join(map(str, form.values())),
)
def test_float8_and_float4_experts(provider, form):
    """Blocks of 40 fit no kernel, so those weights are expanded on loading."""
    (fc1, plain1), (fc2, plain2) = (
        minifloat_layer(*shape, **form) for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    )
    weights = *fc1[:3], *fc2[:3], *[None] * 7, fc1[3], fc2[3]
    session = support.session(node("QMoE", *tokens(1), *weights, **SWIGLU, **form)[0], provider)
    for count in (1, 7, 2):
        x, logits = tokens(count)
        assert_close(session.run(None, {"x0": x, "x1": logits})[0], reference(x, logits, [plain1, plain2]))


@pytest.mark.sweep
@pytest.mark.emulated
def test_float4_experts_stay_packed_on_the_gpu():
    """Both projections together take little more than their packed bytes."""
    experts, size = 64, 128
    packed, scales = np.ones((experts, size, size // 2), np.uint8), np.ones((experts, size, size // 32))
    fc, global_scales = (packed, scales.astype(ml_dtypes.float8_e8m0fnu), None), np.ones(experts, np.float32)
    inputs = normal(1, size), normal(1, experts), *fc, *fc, *[None] * 7, global_scales, global_scales
    model, feeds = node("QMoE", *inputs, quant_type="fp4", k=2)
    gc.collect()
    before, session = emulator.allocated_bytes(), support.session(model, support.CUDA)
    session.run(None, feeds)
    assert 2 * packed.nbytes < emulator.allocated_bytes() - before < 3 * packed.nbytes
