"""Tensors that are large enough to run in blocks and in place."""

import numpy as np
import pytest

from gpurt.prims.cache_blocking import block_indices
from tests.support import (
    CPU,
    assert_matches_onnxruntime,
    assert_same,
    oracle_session,
    parse_model,
    session,
    single_node,
)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("shape", [(), (0, 9), (9, 0), (23,), (3, 5, 2), (2, 3, 11), (1, 1, 6)])
@pytest.mark.parametrize("max_size", [0, 1, 4, 10, 100])
def test_blocks_cover_every_element_once(shape, max_size):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    parts = [np.ravel(numbers[index]) for index in block_indices(shape, max_size)]
    assert [each for part in parts for each in part] == list(range(numbers.size))
    assert all(part.size <= max(max_size, 1) for part in parts)


CHAINS = {
    "broadcasts": "s = Exp(column) a = Mul(x, s) b = Add(a, row) y = Relu(b)",
    "a value read twice": "a = Add(x, row) b = Sigmoid(a) c = Neg(a) d = Mul(b, c) y = Sub(d, a)",
    "other types": "m = Less(x, row) f = Cast<to = 1>(m) a = Add(f, x) y = Where(m, a, column)",
    "a matmul overwritten": "p = MatMul(column, row) a = Tanh(p) b = Mul(a, x) y = Sub(b, p)",
    "a matmul read later": "p = MatMul(column, row) a = Add(p, x) s = Softmax(a) y = Add(s, p)",
    "a view": "p = MatMul(column, row) t = Transpose(p) a = Add(p, x) u = Transpose(a) y = Add(u, t)",
    "a transposed operand": "t = Transpose(x) r = Transpose(row) a = Min(t, r) y = Erf(a)",
    "a norm": "w = Squeeze(row) n = LayerNormalization(x, w, w) a = Gelu(n) y = Add(a, x)",
}  # fmt: skip


@pytest.mark.parametrize("body", CHAINS.values(), ids=CHAINS)
def test_fused_elementwise_chains(body):
    model = parse_model(f"g (float[N, M] x, float[1, M] row, float[N, 1] column) => (y) {{ {body} }}")
    ours, oracle = session(model, CPU), oracle_session(model)
    for rows, columns in [(300, 301), (3, 40_000), (257, 290), (140, 270), (2, 3)]:
        feeds = {"x": noise(rows, columns), "row": noise(1, columns), "column": noise(rows, 1)}
        for array in feeds.values():
            array.flags.writeable = False
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)
    assert any(step.startswith("chain") for plan in ours.explain().plans for step in plan.steps)


def test_an_output_is_not_overwritten():
    model = parse_model("g (float[N, M] x) => (a, y) { a = Softmax(x) y = Add(a, x) }")
    assert_matches_onnxruntime(model, {"x": noise(300, 300)}, CPU)


def test_half_precision_is_rounded_once():
    model = parse_model("g (float16[N] x) => (y) { a = Mul(x, x) b = Add(a, x) y = Relu(b) }")
    x = noise(70_000, dtype=np.float16)
    wide = x.astype(np.float32)
    expected = np.maximum(wide * wide + wide, 0).astype(np.float16)
    np.testing.assert_array_equal(session(model, CPU).run(None, {"x": x})[0], expected)


def test_a_nan_survives_a_clip():
    x = noise(70_000)
    x[::1000] = np.nan
    model, feeds = single_node("Clip", x, np.float32(-1), np.float32(1), constant=(1, 2))
    np.testing.assert_array_equal(session(model, CPU).run(None, feeds)[0], np.clip(x, -1, 1))


@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ((2, 5, 9, 70), (5, 1, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 3, 20, 90), (6, 1, 5, 4), {"pads": [2, 0, 1, 3], "strides": [2, 3], "dilations": [1, 2]}),
        ((1, 2, 400, 300), (2, 1, 3, 3), {"strides": [3, 1]}),
        ((1, 2, 12, 70), (2, 1, 3, 3), {"dilations": [2, 1]}),
        ((2, 40, 30, 14), (40, 1, 5, 5), {"pads": [2, 2, 2, 2]}),
        ((2, 6, 3, 40), (12, 1, 5, 5), {"pads": [2, 2, 2, 2]}),
        ((1, 6, 4, 41), (6, 1, 5, 3), {"pads": [4, 1, 1, 0], "strides": [2, 2]}),
        ((2, 6, 9, 7), (6, 1, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((3, 6, 1, 1), (4, 6, 1, 1), {}),
        ((2, 16, 70, 66), (8, 16, 3, 3), {"pads": [1, 0, 1, 0]}),
        ((1, 64, 120, 90), (4, 32, 1, 1), {"strides": [2, 2]}),
    ],
)
def test_each_im2col_form(shape, weights, attributes):
    operands = noise(*shape), noise(*weights), noise(weights[0])
    model, feeds = single_node("Conv", *operands, group=shape[1] // weights[1], **attributes)
    assert_matches_onnxruntime(model, feeds, CPU, atol=5e-5)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.int64])
def test_where_selects_every_bit_pattern(dtype):
    size = np.dtype(dtype).itemsize
    patterns = np.random.default_rng(0).integers(
        0, 2 if dtype is np.bool_ else 256, (2, 90, 80 * size), np.uint8
    )
    chosen, other = patterns.view(dtype)
    for operands in [(noise(90, 80) > 0, chosen, other), (noise(90, 80) > 0, chosen[0], other[:1, 0])]:
        model, feeds = single_node("Where", *operands)
        assert session(model, CPU).run(None, feeds)[0].tobytes() == np.where(*operands).tobytes()


@pytest.mark.parametrize("scale", [2, 3, 5])
def test_nearest_upsampling(scale):
    x = noise(2, 5, 60, 70)
    model, feeds = single_node("Resize", x, None, np.float32([1, 1, scale, scale]), constant=(2,))
    assert_matches_onnxruntime(model, feeds, CPU)
