"""Merged matmuls and the chains in a norm's kernel, on CUDA, against onnxruntime on the same graph."""

import numpy as np
import pytest

from tests import emulator
from tests.builds import build
from tests.exports.graphs import Checked, Graph, feeds_for
from tests.support import CUDA, MICROSOFT

pytestmark = [pytest.mark.sweep, pytest.mark.emulated]

WIDTH = 64
SIZES = (2, 3), (3, 19), (1, 1)


def checked(formula, dtype=np.float32, width=WIDTH):
    g = Graph(dtype)
    results = formula(g, g.input("x", "B", "S", width))
    return Checked(g.model(*results), CUDA, 2e-5 if dtype == np.float32 else 1e-2)


def gemms(steps):
    return sum(
        count
        for name, count in steps.items()
        if name.startswith(("cublasLt", "gemv", "mma_gemm", "wgmma_gemm"))
    )


def plain(g, x, columns):
    return x @ g.weight(WIDTH, columns, scale=0.1)


def quantized(g, x, columns, *, block=32, zeros=True):
    rng, blocks = np.random.default_rng(columns), WIDTH // block
    codes = rng.integers(0, 256, (columns, blocks, block // 2), np.uint8)
    points = [rng.integers(0, 256, (columns, (blocks + 1) // 2), np.uint8)] if zeros else []
    scales = g.weight(columns, blocks, scale=0.02)
    return g.MatMulNBits(x, codes, scales, *points, K=WIDTH, N=columns, block_size=block, domain=MICROSOFT)


def joined(g, *parts):
    return [g.Concat(*parts, axis=-1)]


@pytest.mark.parametrize("layer", [plain, quantized])
def test_matmuls_of_the_same_rows_are_one_gemm(layer):
    def formula(g, x):
        return joined(g, layer(g, x, 64) + g.weight(64), layer(g, x, 16), g.weight(1, 32) + layer(g, x, 32))

    assert [gemms(steps) for steps in checked(formula).run_each(SIZES)] == [1, 1, 1]


def with_tied_weights(g, x):
    table = g.weight(16, WIDTH, scale=0.1)
    looked_up = g.Gather(table, g.input("ids", "B", "S", dtype=np.int64))
    return joined(g, x @ table.transpose(1, 0), plain(g, x, 16), looked_up)


@pytest.mark.parametrize(
    "formula",
    [
        lambda g, x: [plain(g, x, 16), plain(g, x, 16)],
        lambda g, x: joined(g, plain(g, x, 16), plain(g, g.Abs(x), 16)),
        lambda g, x: joined(g, g.Relu(plain(g, x, 16)), plain(g, x, 16)),
        lambda g, x: joined(g, quantized(g, x, 16), quantized(g, x, 16, zeros=False)),
        lambda g, x: joined(g, quantized(g, x, 16), quantized(g, x, 16, block=64)),
        with_tied_weights,
    ],
)
def test_other_matmuls_stay_apart(formula):
    assert gemms(checked(formula).run(B=3, S=19)) == 2


def test_merged_weights_are_stored_once_for_all_plans():
    width = 1024
    weight_bytes = 3 * width * width * 4
    model = checked(
        lambda g, x: joined(g, *(x @ g.weight(width, width, scale=0.02) for _ in range(3))), width=width
    )
    before = emulator.allocated_bytes()
    model.run_each([(1, 1), (2, 2), (1, 3)])
    assert weight_bytes <= emulator.allocated_bytes() - before < 1.3 * weight_bytes


def norm(g, x, width=WIDTH):
    return g.LayerNormalization(x, g.weight(width), g.weight(width))


def residual(g, x, width=WIDTH):
    return x + g.weight(width) + g.input("skip", "S", width)


def skip_norm(g, x):
    inputs = x, g.input("skip", "B", "S", WIDTH), g.weight(WIDTH), g.weight(WIDTH)
    y, _, _, total = g.SkipLayerNormalization(*inputs, outputs=4, domain=MICROSOFT)
    return y, total


def heads_of_a_wider_row(g, x):
    return [norm(g, g.Slice(x, [8], [44], [2]).reshape(0, 0, 3, 12), 12)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "formula",
    [
        lambda g, x: [norm(g, residual(g, x))],
        lambda g, x: [norm(g, total := residual(g, x)), total],
        lambda g, x: [g.Tanh(norm(g, total := residual(g, x))) + total],
        lambda g, x: [norm(g, x) * g.input("scale", "B", 1, WIDTH) + x],
        skip_norm,
        heads_of_a_wider_row,
    ],
)
@pytest.mark.sample
def test_a_norm_and_its_chains_are_one_kernel(formula, dtype):
    for steps in checked(formula, dtype).run_each(SIZES):
        assert steps == {"normalize": 1}


def test_a_sum_that_is_read_before_the_norm_runs_apart():
    def formula(g, x):
        total = residual(g, x)
        early = g.Softmax(total)
        return [norm(g, total) + early]

    model = checked(formula)
    assert model.run(B=2, S=3) == {"softmax": 1, "normalize": 1, "map": 1}
    assert "something reads the rows before" in model.notes


def test_rows_too_long_for_registers_are_summed_once():
    model = checked(lambda g, x: [norm(g, residual(g, x, 8203), 8203)], width=8203)
    assert model.run(B=1, S=2) == {"map": 1, "normalize": 1}
    assert "too long to hold in registers" in model.notes


def test_the_reshapes_around_gemm_do_not_part_it_from_its_neighbours():
    def formula(g, x):
        flat = g.Gemm(norm(g, x).reshape(-1, WIDTH), g.weight(WIDTH, WIDTH, scale=0.1), g.weight(WIDTH))
        return [g.Reshape(flat, g.Shape(x)) + x]

    few, many = checked(formula).run_each([(1, 2), (3, 19)])
    assert (few.total(), many.total()) == (1, 2)


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_chained_norm_builds_and_stays_in_registers(dtype, architecture):
    g = Graph(dtype)
    total = residual(g, g.input("x", "B", "S", WIDTH))
    model = g.model(g.Tanh(norm(g, total)), total)
    build(model, feeds_for(model, B=2, S=3), architecture, "norms/layer_norm.cu")
