"""Operators on float8, float4 and packed weights, against float64 where onnxruntime has no CPU kernel."""

import gc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import gpurt
from gpurt import dtypes
from tests import emulator
from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import (
    CPU,
    CUDA,
    MICROSOFT,
    assert_same,
    make_model,
    oracle_session,
    run,
    session,
    single_node,
)

E4M3, E5M2, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
FLOAT4_VALUES = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
rng = np.random.default_rng(0)


def f(*shape, dtype=np.float32):
    return normal(rng, *shape, dtype=dtype)


def codes(*shape, below=256):
    return rng.integers(below, size=shape, dtype=np.uint8)


def wide(*arrays):
    return [np.asarray(each).astype(np.float64) for each in arrays]


def check(provider, op_type, runs, expect=None, **options):
    assert_runs_match(provider, op_type, runs, expect, domain=MICROSOFT, **options)


def block_scaled_product(a, values, scales, block_size, bias):
    """The weights and the product are rounded to the activations' dtype, as the schemas say."""
    weights = (values * scales.repeat(block_size, 1)[:, : values.shape[1]]).astype(a.dtype)
    x, weights, shift = wide(a, weights, 0 if bias is None else bias)
    return (x @ weights.T + shift).astype(a.dtype)


HALVES = pytest.mark.parametrize(
    ("dtype", "k", "block_size", "is_full", "tolerance"),
    [(np.float16, 48, 16, False, 2e-3), pytest.param(BFLOAT16, 22, 5, True, 2e-2, marks=pytest.mark.sweep)],
)


@swept
@HALVES
def test_block_quantized_float8(provider, dtype, k, block_size, is_full, tolerance):
    def expect(a, b, scales, a_scale, bias):
        if a_scale is not None:
            a = (np.float32(np.clip(np.float32(a) / a_scale, -448, 448).astype(E4M3)) * a_scale).astype(dtype)
        return block_scaled_product(a, *wide(b, scales), block_size, bias)

    weights = f(9, k, dtype=E4M3), abs(f(9, -(-k // block_size))) / 4
    rest = (np.float32(0.004), f(9, dtype=dtype)) if is_full else (None, None)
    runs = [(f(2, rows, k, dtype=dtype), *weights, *rest) for rows in (1, 3)]
    options = {"block_size": block_size, "constant": [1, 2, 3, 4], "rtol": tolerance, "atol": tolerance}
    check(provider, "MatMulBlockQuantizedFp8Weight", runs, expect, **options)


@HALVES
def test_block_quantized_float4(provider, dtype, k, block_size, is_full, tolerance):
    def expect(a, b, scales, global_scale, _input_scale, bias):
        values = FLOAT4_VALUES[np.stack([b & 15, b >> 4], -1).reshape(9, k)]
        return block_scaled_product(a, values, wide(scales.view(E4M3))[0] * global_scale, block_size, bias)

    weights = codes(9, k // 2), abs(f(9, -(-k // block_size))).astype(E4M3).view(np.uint8), np.float32([0.1])
    rest = (np.float32(3), f(9, dtype=dtype)) if is_full else (None, None)
    options = {"block_size": block_size, "rtol": tolerance, "atol": tolerance}
    runs, constant = [(f(3, k, dtype=dtype), *weights, *rest)], [] if is_full else [1, 2, 3]
    check(provider, "MatMulBlockQuantizedFp4Weight", runs, expect, constant=constant, **options)


def tanh_gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


@swept
@pytest.mark.parametrize(
    ("types", "constant", "attributes"),
    [
        ((E4M3, E5M2, np.float32), [1, 4], {"transB": 1, "activation": "GELU", "alpha": 0.5, "beta": 2.0}),
        ((E5M2, E4M3, E4M3), [], {"transB": 1, "activation": "RELU"}),
        ((np.float16, np.float16, np.float16), [1], {"transA": 1, "beta": 1.0}),
    ],
)
def test_gemm_float8(provider, types, constant, attributes):
    """The operands are small integers, so that the sums are exact. A float8 result saturates."""

    def expect(*operands):
        a, b, c, scale_a, scale_b, scale_y = wide(*operands)
        a, b = (x.T if attributes.get(key) else x for x, key in ((a, "transA"), (b, "transB")))
        y = attributes.get("alpha", 1) * scale_a * scale_b * a @ b + attributes.get("beta", 0) * c
        y = {"GELU": tanh_gelu(y), "RELU": np.maximum(y, 0), None: y}[attributes.get("activation")] * scale_y
        return (np.minimum(y, 448) if types[2] is E4M3 else y).astype(types[2])

    a, b = (rng.integers(-4, 5, (11, 11)).astype(dtype) for dtype in types[:2])
    runs = [(a, b, np.float16(codes(11, below=4)), *np.float32([0.5, 0.25, 128]))]
    result = dtypes.to_onnx(np.dtype(types[2]))
    check(provider, "GemmFloat8", runs, expect, constant=constant, dtype=result, atol=1e-4, **attributes)


@swept
@pytest.mark.parametrize(("kind", "block_size"), [(0, 32), (1, 32), (2, 64)])
def test_matmul_fp_q4(provider, kind, block_size):
    """onnxruntime's kernel needs AVX-512, so the blob is packed here."""
    k, blocks = 2 * block_size + 7, 3
    values, scales = codes(5, blocks, block_size, below=16), f(5, blocks, 1)
    zeros = codes(5, blocks, 1, below=16) if kind == 1 else np.uint8(8)
    halves = values.reshape(5, blocks, -1, 2, 16)
    packed = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(5, blocks, -1)
    blob = np.concatenate([scales.view(np.uint8), *([zeros] if kind == 1 else []), packed], -1).ravel()
    weights = ((np.float64(values) - zeros) * scales).reshape(5, -1)[:, :k]
    runs = [(f(2, 3, k), blob, np.int64([k, 5]))]
    options = {"blk_quant_type": kind, "constant": [1, 2], "atol": 1e-4}
    check(provider, "MatMulFpQ4", runs, lambda a, *_: np.float32(a @ weights.T), **options)


@swept
@pytest.mark.parametrize(
    ("packed_type", "row_bytes"),
    [
        *[(0, 1024), (1, 512), (30, 512), (2, 144), (6, 176), (8, 272)],
        *[(13, 176), (14, 210), (20, 144), (23, 136), (42, 72)],
        *[(16, 66), (17, 74), (18, 98), (22, 82)],
    ],
)
def test_gather_packed(provider, packed_type, row_bytes):
    table = codes(5, row_bytes) & 0xBF  # without this exponent bit, every float is finite
    runs = [(table, np.int64(indices)) for indices in ([[4, 1], [-1, 5]], [[2, 3, 2**40]])]
    check(provider, "GatherPacked", runs, K=256, packed_type=packed_type, output_dtype=1, constant=[0])


SIZE = 256
STORED = {
    "GemmFloat8": lambda: [f(SIZE, SIZE, dtype=E4M3)],
    "MatMulBlockQuantizedFp8Weight": lambda: [f(SIZE, SIZE, dtype=E4M3), f(SIZE, 2) / 16],
    "MatMulBlockQuantizedFp4Weight": lambda: [
        *(codes(SIZE, SIZE // 2), codes(SIZE, SIZE // 16, below=64), np.float32(0.01))
    ],
    "MatMulFpQ4": lambda: [codes(SIZE * SIZE // 32 * 21, below=16), np.int64([SIZE, SIZE])],
}


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("op_type", STORED)
def test_weights_stay_narrow_on_the_gpu(op_type):
    """Each further layer costs little more than its stored bytes."""
    dtype = np.float16 if "Weight" in op_type else np.float32

    def held(layers):
        nodes, weights = [], {}
        for layer in range(layers):
            own = {f"w{layer}_{index}": array for index, array in enumerate(STORED[op_type]())}
            nodes.append(helper.make_node(op_type, [f"h{layer}", *own], [f"h{layer + 1}"], domain=MICROSOFT))
            weights |= own
        feeds = {"h0": f(1, SIZE, dtype=dtype)}
        gc.collect()
        before = emulator.allocated_bytes()
        ours = session(make_model(nodes, feeds, [f"h{layers}"], weights), CUDA)
        ours.run(None, feeds)
        return emulator.allocated_bytes() - before

    assert 0 < held(6) - held(2) < 4 * 1.25 * sum(each.nbytes for each in STORED[op_type]())


def fused_and_unfused(op_type, dtype, *, has_skip, has_norm=True, has_bias=False):
    """Returns a model of one fused node, the nodes that it stands for, and their feeds for one token."""
    widths = {"q": 64, "k": 32, "v": 32} if op_type == "MatMulNBitsQkv" else {"gate": 96, "up": 96}
    sizes = {"Nq": 64, "Nkv": 32} if op_type == "MatMulNBitsQkv" else {"N": 96, "activation": "silu"}
    feeds = {name: f(1, 1, 128, dtype=dtype) for name in ["a", "skip"][: 1 + has_skip]}
    weights = {"gamma": f(128, dtype=dtype)} if has_norm else {}
    inputs = ["a", "skip" * has_skip, "gamma" * has_norm]
    if has_skip:
        parts = [
            "x, m, d, sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.01>(a, skip, gamma)"
        ]
    else:
        parts = [
            "x = SimplifiedLayerNormalization<epsilon=0.01>(a, gamma)" if has_norm else "x = Identity(a)"
        ]
    for name, n in widths.items():
        own = {f"{name}_b": codes(n, 4, 16), f"{name}_scales": f(n, 4, dtype=dtype) / 50}
        own |= {f"{name}_bias": f(n, dtype=dtype)} if has_bias else {}
        weights, inputs = weights | own, [*inputs, *own, ""][: len(inputs) + 3]
        operands = f'{name}_b, {name}_scales, "", "", {name}_bias' if has_bias else ", ".join(own)
        parts.append(f"{name} = com.microsoft.MatMulNBits<K=128, N={n}, block_size=32>(x, {operands})")
    outputs = list(widths)
    if op_type == "MatMulNBitsMlp":
        parts, outputs = [*parts, "s = Sigmoid(gate)", "g = Mul(gate, s)", "y = Mul(g, up)"], ["y"]
    outputs += ["sum"] * has_skip
    fused = helper.make_node(
        op_type, inputs, outputs, domain=MICROSOFT, K=128, block_size=32, epsilon=0.01, **sizes
    )
    readers = []
    if op_type == "MatMulNBitsQkv":  # a matmul that writes a graph's output is never merged with others
        readers, outputs = [helper.make_node("Concat", ["v", "k", "q"], ["y"], axis=-1)], ["y", *outputs[3:]]
    graphs = [fused], list(map(onnx.parser.parse_node, parts))
    return *(make_model([*nodes, *readers], feeds, outputs, weights) for nodes in graphs), feeds


@swept
@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("MatMulNBitsQkv", {"has_skip": False}),
        ("MatMulNBitsQkv", {"has_skip": True, "has_bias": True}),
        ("MatMulNBitsMlp", {"has_skip": True, "has_bias": True}),
        ("MatMulNBitsMlp", {"has_skip": False, "has_norm": False}),
    ],
)
def test_fused_projections_match_their_parts_in_onnxruntime(provider, op_type, options):
    fused, unfused, feeds = fused_and_unfused(op_type, np.float32, **options)
    assert_same(run(fused, feeds, provider), oracle_session(unfused).run(None, feeds), atol=2e-5)


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("has_skip", [False, True])
@pytest.mark.parametrize("op_type", ["MatMulNBitsQkv", "MatMulNBitsMlp"])
def test_the_norm_and_the_projections_are_one_gemv(op_type, has_skip):
    fused, unfused, feeds = fused_and_unfused(op_type, np.float16, has_skip=has_skip)
    ours = session(fused, CUDA)
    assert_same(ours.run(None, feeds), oracle_session(unfused).run(None, feeds), rtol=5e-3, atol=5e-3)
    kernels = [step.partition("<<<")[0] for step in ours.explain().plans[0].steps]
    assert [name for name in kernels if name not in ("map", "copy", "concat")] == ["gemv"]


A, FLOAT8_B = f(1, 32, dtype=np.float16), f(4, 32, dtype=E4M3)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("MatMulBlockQuantizedFp8Weight", [A, FLOAT8_B, f(4, 2)], {}, "block scales has shape"),
        ("MatMulBlockQuantizedFp8Weight", [A, FLOAT8_B, f(4, 1)], {"block_size": 0}, "block_size must be"),
        ("MatMulBlockQuantizedFp4Weight", [A, codes(4, 32), codes(4, 4), f()], {}, "rows of 64 values"),
        ("GemmFloat8", [A, FLOAT8_B, None, f(2)], {"transB": 1}, "scaleA has shape"),
        ("GemmFloat8", [A, FLOAT8_B], {"transB": 1, "dtype": 7}, "the result cannot be"),
        ("MatMulFpQ4", [f(1, 32), codes(20), np.int64([32, 1])], {}, "B has shape"),
        ("MatMulFpQ4", [f(1, 32), codes(21) | 16, np.int64([32, 1])], {}, "does not fit 4 bits"),
        ("GatherPacked", [codes(2, 17), np.int64([0])], {"K": 32, "packed_type": 2}, "data has shape"),
        ("GatherPacked", [codes(2, 18), np.int64([0])], {"K": 32, "packed_type": 99}, "is not a format"),
    ],
)
def test_bad_operands(op_type, inputs, attributes, message):
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*single_node(op_type, *inputs, domain=MICROSOFT, **attributes), CPU)
