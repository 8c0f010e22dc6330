"""GEMMs on the wgmma main loop."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda.ops.gemm import FAMILY
from gpurt.backends.cuda.ops.gemm.problem import GemmProblem
from gpurt.backends.cuda.ops.gemm.weights import WeightFormat
from gpurt.backends.cuda.ops.wgmma.tiling import WgmmaConfig
from gpurt.backends.cuda.target import Feature
from tests import emulator
from tests.gemm.layers import BF16, F16, F32, Layer, assert_close
from tests.spatial.networks import Net, launches, lowered, played
from tests.support import CUDA, session
from tests.wgmma import (
    FLOAT32_TILES,
    QUANTIZED_TILES,
    TILES,
    WIDENING_TILES,
    assert_builds_cleanly,
    name_of,
    on_wgmma,
    skip_without_wgmma,
)

SWEEP, SAMPLE = pytest.mark.sweep, pytest.mark.sample


def check(layer, rows, config=None, blocks=None):
    skip_without_wgmma()
    with on_wgmma("gemm", config, blocks):
        layer.check(session(layer.model(), CUDA), rows)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("layer", "config"),
    [
        (Layer(F16, 328, 136, bias=True, residual=True), WgmmaConfig(32, 64, ping_pong=True)),
        (Layer(F16, 648, 72, 4, zeros="packed", gated=True), WgmmaConfig(32, 128, split_k=2)),
        pytest.param(Layer(F32, 328, 72, gated=True), WgmmaConfig(32, 128), marks=[SWEEP, SAMPLE]),
    ],
    ids=name_of,
)
def test_a_layer_is_one_kernel_with_no_bank_conflict(layer, config):
    with emulator.measure() as measured:
        check(layer, 70, config, blocks=2)
    (launch,) = measured.launches
    assert launch.wgmma_instructions and not launch.mma_instructions
    assert not launch.conflicts


@SWEEP
@pytest.mark.parametrize(
    ("tile", "split_k"),
    [(tile, splits) for tile in TILES for splits in (1, 3)[: 1 + tile.has_spare_registers]],
    ids=name_of,
)
def test_every_tile_of_dense_weights(tile, split_k):
    """No tile divides any side, and a block takes several tiles and laps its ring."""
    layer = Layer(F16, 328, tile.n + 8, bias=True, residual=True) if split_k == 1 else None
    layer = layer or Layer(BF16, 384, tile.n // 2 + 3, gated=True)
    check(layer, tile.m + 9, replace(tile, split_k=split_k), blocks=1 if split_k == 1 else 5)


@SWEEP
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("tile", QUANTIZED_TILES, ids=name_of)
def test_every_tile_of_quantized_weights(tile, split_k):
    layer = Layer(F16, 456, tile.n + 8, 4, residual=True) if split_k == 1 else None
    layer = layer or Layer(BF16, 456, tile.n // 2 + 3, 4, 64, "packed", gated=True)
    check(layer, tile.m + 9, replace(tile, split_k=split_k), blocks=1 if split_k == 1 else 5)


@SWEEP
@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("tile", FLOAT32_TILES, ids=name_of)
def test_every_tile_of_float32(tile, split_k):
    layer = Layer(F32, 164, tile.n + 4, bias=True, residual=True) if split_k == 1 else None
    layer = layer or Layer(F32, 196, tile.n // 2 + 3, None if tile.ping_pong else 4, gated=True)
    check(layer, tile.m + 9, replace(tile, split_k=split_k), blocks=1 if split_k == 1 else 5)


@SWEEP
@pytest.mark.parametrize(
    "layer",
    [
        Layer(F32, 328, 40, 8, 16, "float", bias=True),
        Layer(F32, 600, 40, 2, 16, "packed"),
        Layer(F32, 77, 20, 4, 128, "packed"),
    ],
    ids=str,
)
def test_quantized_weights_in_float32(layer):
    check(layer, 13)


@SWEEP
@pytest.mark.parametrize("rows", [16, 256])
@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(Layer(F16, 328, 40, 8, 32, "packed", gated=True), marks=SAMPLE),
        Layer(F16, 328, 40, 8, 16, "float", bias=True),
        Layer(BF16, 704, 40, 8, 256),
        Layer(F16, 600, 40, 2, 32, "packed"),
        Layer(BF16, 600, 41, 2, 16, "float"),
        Layer(F16, 600, 40, 2, 128),
        Layer(F16, 77, 20, 4, 16, "packed"),
        Layer(BF16, 520, 1, 4, 256, "float"),
    ],
    ids=str,
)
def test_every_format(layer, rows):
    check(layer, rows - 3, WgmmaConfig(rows, 128))


@SWEEP
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("layer", "config"),
    [
        pytest.param(Layer(F16, 136, 72, residual=True), WgmmaConfig(96, 64, ping_pong=True), marks=SAMPLE),
        (Layer(F16, 256, 136, 4), WgmmaConfig(128, 128)),
        (Layer(F32, 40, 136), WgmmaConfig(64, 128)),
    ],
    ids=name_of,
)
def test_a_short_k_keeps_its_weights_in_shared_memory(layer, config):
    loaded = []
    for tiles in (7, 14):
        with emulator.measure() as measured:
            check(layer, tiles * config.m, config, blocks=2)
        loaded.append(measured.launches[-1].bytes_loaded)
    row_bytes = (2 * layer.k + layer.residual * layer.columns) * layer.dtype.itemsize
    assert loaded[1] - loaded[0] == 7 * config.m * row_bytes


@SWEEP
def test_tiles_in_several_bands():
    check(Layer(F16, 64, 136), 16 * 19 + 1, WgmmaConfig(16, 128), blocks=7)


@SWEEP
@SAMPLE
def test_one_graph_serves_changing_rows_and_repeats_exactly():
    skip_without_wgmma()
    layer = Layer(F16, 648, 72, 4, zeros="packed", gated=True)
    with on_wgmma("gemm", WgmmaConfig(32, 128, split_k=2)):
        ours = session(layer.model(), CUDA)
        for seed, rows in enumerate([128, 65, 97, 96]):
            layer.check(ours, rows, seed)
        feeds = layer.feeds(70)
        expected = layer.expected(feeds)
        feeds["x"][0, 69, 0] = np.nan  # just past the end of the row before it
        results = [ours.run(None, feeds)[0] for _ in range(4)]
    assert len(ours.explain().plans) == 2  # one for the first size alone, and one for all
    assert np.isnan(results[0][0, 69]).all()
    assert_close(results[0][:, :69], expected[:, :69], F16)
    assert len({result.tobytes() for result in results}) == 1


@SWEEP
@SAMPLE
@pytest.mark.emulated
def test_a_run_with_few_rows_splits_k_among_the_idle_blocks():
    skip_without_wgmma()
    layer, written = Layer(F16, 8192, 8, gated=True), {}
    with on_wgmma("gemm", WgmmaConfig(32, 64, ping_pong=True), blocks=8):
        ours = session(layer.model(), CUDA)
        for rows in (256, 250, 100, 40):
            with emulator.measure() as measured:
                layer.check(ours, rows)
            written[rows] = measured.launches[-1].bytes_written // (32 * 64 * 4)  # partial tiles
    assert len(ours.explain().plans) == 2
    assert written == {256: 0, 250: 0, 100: 8, 40: 8}


@SWEEP
@pytest.mark.emulated
def test_a_stalled_pipeline_fails_the_run():
    skip_without_wgmma()
    layer = Layer(F16, 128, 8)
    ring_init = "shared.ring.init((GATHERS ? WARPGROUP : 1) + 1"
    kernel = WeightFormat.kernel

    def short_of_an_arrival(*arguments, **constants):
        right = kernel(*arguments, **constants)
        assert ring_init in right.whole_source
        return replace(right, source=right.whole_source.replace(ring_init, f"{ring_init} + 1"))

    planted = mock.patch.object(WeightFormat, "kernel", short_of_an_arrival)
    with on_wgmma("gemm"), planted, emulator.expiring_waits(), pytest.raises(Exception, match="timed out"):
        session(layer.model(), CUDA).run(None, layer.feeds(9))


def estimate(m, n, k, bits=16, target=None, dtype=F16, **facts):
    form = WeightFormat(dtype, k, bits, 32 if bits < 16 else 0)
    problem = GemmProblem(dtype, m, n, k, weights=form, **facts)
    return FAMILY.candidates(problem, target or played(90))[0]


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("rows", [16, 64, 1024, 1 << 16])
def test_large_quantized_gemms_are_on_wgmma_and_fill_the_gpu(rows, bits):
    chosen = estimate(rows, 4096, 14336, bits)
    assert chosen.variant.name == "wgmma_gemm"
    assert -(-rows // chosen.config.m) * (4096 // chosen.config.n) * chosen.config.split_k >= 120


def test_dense_gemms_are_on_wgmma_where_the_library_cannot_fuse_their_epilogue():
    gelu = {"epilogue": "add+gelu", "is_affine": False}
    assert estimate(4096, 3072, 768, **gelu).variant.name == "wgmma_gemm"
    assert estimate(4096, 3072, 768, epilogue="add").variant.name == "cublaslt"
    assert estimate(64, 64, 64, **gelu).variant.name == "cublaslt"
    for target in (played(80), played(120), played(90, disabled={Feature.WGMMA: "its self-test failed"})):
        assert estimate(4096, 3072, 768, target=target, **gelu).variant.name == "cublaslt"


def test_large_float32_gemms_are_on_wgmma_unless_the_library_may_use_tf32():
    for bits in (32, 4):
        assert estimate(512, 1024, 1024, bits, dtype=F32).variant.name == "wgmma_gemm"
    assert estimate(512, 1024, 1024, 32, played(90, use_tf32=True), F32).variant.name == "cublaslt"


def convnext_mlp(dtype):
    """Exact GELU, and then a scale and a residual."""
    net = Net(dtype)
    hidden = net("Gelu", net("Add", net("MatMul", "x", net.normal(64, 256)), net.normal(256)))
    y = net("Add", net("MatMul", hidden, net.normal(256, 64)), net.normal(64))
    model = net.model([None, 64], net("Add", net("Mul", y, net.normal(64)), "x"))
    model.opset_import[0].version = 22
    return model, {"x": np.ones((256, 64), dtype)}


@SWEEP
@pytest.mark.parametrize(
    "tile", [pytest.param(each, marks=[SAMPLE] * (each == TILES[0])) for each in TILES], ids=name_of
)
def test_no_tile_spills_or_serialises(tile):
    layers = [
        Layer(BF16, 4096, 16, gated=True, bias=True, residual=True),
        Layer(F16, 4096, 17, residual=True),
    ]
    if tile in QUANTIZED_TILES:
        layers += [
            Layer(F16, 4096, 16, 4, zeros="packed", gated=True),
            Layer(BF16, 4096, 16, 8, 16, "float", residual=True),
            Layer(F16, 4096, 16, 2, 16, "packed", bias=True),
        ]
    scaled = convnext_mlp(F16 if tile in WIDENING_TILES else BF16)  # float16 needs float32 sums for the scale
    cases = [scaled, *((each.model(), each.feeds(256)) for each in layers)]
    if tile in FLOAT32_TILES:
        layer = Layer(F32, 4096, 16, None if tile.ping_pong else 4, zeros="packed", gated=True)
        cases += [convnext_mlp(F32), (layer.model(), layer.feeds(256))]
    for case in cases:
        with on_wgmma("gemm", tile):
            built = launches(lowered(*case), "wgmma_gemm")
        assert built
        for launch in built:
            assert_builds_cleanly(launch)


@SWEEP
@SAMPLE
@pytest.mark.emulated
@pytest.mark.parametrize(("rows", "gathers"), [(32, True), (192, False)])
def test_one_graph_serves_any_of_the_callers_buffers(rows, gathers):
    """A tile that is too large to gather has the input copied to where its tensor map points."""
    skip_without_wgmma()
    layer = Layer(F16, 136, 72, gated=True)
    with on_wgmma("gemm", WgmmaConfig(rows, 128, ping_pong=True)), emulator.measure() as measured:
        ours, held = session(layer.model(), CUDA), []
        for seed in range(5):
            feeds = layer.feeds(40, seed)
            held.append(gpurt.OrtValue.ortvalue_from_numpy(feeds["x"], "cuda", 0))
            (y,) = ours.run_with_ort_values(None, {"x": held[-1]})
            assert_close(y.numpy(), layer.expected(feeds), F16)
    assert measured.graph_captures == 1
    (step,) = ours.explain().plans[0].steps
    assert f"GATHERS = {str(gathers).lower()}" in step.source
