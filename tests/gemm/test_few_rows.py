"""The GEMV kernels: their formats, what is folded into them, replay, and their cost."""

import itertools

import numpy as np
import pytest

import gpurt
from tests import emulator
from tests.gemm.layers import BF16, F16, F32, F64, Layer, assert_close
from tests.support import CUDA, assert_matches_onnxruntime, parse_model, session

SWEEP = pytest.mark.sweep


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        (Layer(F16, 576, 100, norm="rms", bias=True), 1),
        (Layer(F16, 256, 9000, residual=True), 3),  # several tiles to a block
        (Layer(F16, 77, 35, norm="layer", gated=True), 7),  # no column starts on 16 bytes
        (Layer(F16, 8704, 20, gated=True), 8),  # several panels, in a K that is split over blocks
        (Layer(BF16, 1000, 1, norm="rms"), 4),
        (Layer(F32, 1, 17), 2),
        (Layer(F32, 2500, 40, norm="layer", gated=True, bias=True, residual=True), 8),
        (Layer(F16, 4096, 50, bits=4, norm="rms", gated=True), 1),
        (Layer(F16, 1000, 50, bits=4, block_size=128, zeros="packed", residual=True), 6),
        (Layer(F16, 200, 20, bits=2, block_size=16, zeros="packed"), 2),
        (Layer(F16, 300, 20, bits=8, block_size=64, norm="rms"), 5),
        (Layer(F16, 70, 33, bits=4, block_size=16, zeros="float"), 1),
        (Layer(BF16, 576, 24, bits=4, zeros="packed", bias=True), 1),
        (Layer(BF16, 300, 20, bits=2, block_size=64), 3),
        (Layer(BF16, 96, 20, bits=8, zeros="packed"), 1),
        (Layer(F32, 576, 24, bits=4, norm="rms", gated=True), 1),
        (Layer(F32, 600, 7, bits=2, block_size=512, zeros="float"), 4),
    ],
    ids=str,
)
def test_a_layer_is_one_kernel(provider, layer, rows):
    ours = session(layer.model(), provider)
    layer.check(ours, rows)
    if provider == CUDA:
        (step,) = ours.explain().plans[0].steps
        assert step.startswith("gemv")


def random_layer(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    k = pick(int(random.integers(2, 300)), 8 * int(random.integers(1, 400)), 1024 * pick(1, 3, 9))
    bits = pick(None, None, 2, 4, 4, 8)
    form = (bits, pick(16, 32, 64, 256), pick(None, "packed", "float")) if bits else (None, 32, None)
    flags = [pick(False, True) for _ in range(3)]
    norm = pick(None, "rms", "layer", "skip")
    return Layer(pick(F16, BF16, F32), k, pick(9, 16, 45, 130), *form, norm, *flags)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[SWEEP, *[pytest.mark.sample] * (seed < 4)]) for seed in range(60)]
)
def test_random_layers(seed):
    layer = random_layer(seed)
    ours = session(layer.model(), CUDA)
    for rows in (1, 2 + seed % 7, 9 + seed):
        layer.check(ours, rows)


@SWEEP
@pytest.mark.parametrize(
    ("dtype", "bits", "block_size", "zeros"),
    list(itertools.product([F16, BF16, F32], [2, 4, 8], [16, 32, 128], [None, "packed", "float"])),
    ids=str,
)
def test_every_quantized_form(dtype, bits, block_size, zeros):
    layer = Layer(dtype, 1100, 19, bits, block_size, zeros)
    ours = session(layer.model(), CUDA)
    for rows in (2, 17):
        layer.check(ours, rows)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_residual_sum_beyond_float16_is_normalised_first(provider, bits):
    layer = Layer(F16, 256, 24, bits, norm="skip")
    feeds = {"x": np.random.default_rng(0).uniform(-60000, 60000, (1, 1, 256)).astype(F16)}
    assert_close(session(layer.model(), provider).run(None, feeds)[0], layer.expected(feeds), F16)


def test_a_large_mean_does_not_spoil_a_layer_norm():
    layer = Layer(F16, 77, 35, norm="layer", gated=True)
    feeds = {"x": (2000 + np.random.default_rng(0).integers(-2, 3, (1, 7, 77))).astype(F16)}
    assert_close(session(layer.model(), CUDA).run(None, feeds)[0], layer.expected(feeds), F16)


def test_a_row_of_nan_stays_in_its_row():
    layer = Layer(F16, 300, 20, bits=8, block_size=64, norm="rms")
    feeds = layer.feeds(5)
    expected = layer.expected(feeds)
    feeds["x"][0, 4, 0] = np.nan
    (y,) = session(layer.model(), CUDA).run(None, feeds)
    assert np.isnan(y[0, 4]).all()
    assert_close(y[:, :4], expected[:, :4], F16)


NORM = "n = LayerNormalization(x, gamma)"


@pytest.mark.parametrize(
    ("body", "rows", "steps", "note"),
    [
        (f"{NORM}  p = MatMul(n, u)  t = MatMul(n, v)  q = Relu(t)  y = Concat<axis=0>(p, q)", 2, 3, None),
        (f"{NORM}  p = MatMul(n, u)  y = Add(p, n)", 2, 2, "something other than a matmul reads it"),
        ("p = MatMul(x, u)  q = Relu(p)  y = Concat<axis=0>(p, q)", 2, 2, None),
        ("p = MatMul(x, u)  s = Softmax(p)  y = Add(p, s)", 2, 3, "something else reads its result"),
        ("p = MatMul(x, column)  y = Add(p, x)", 2, 2, "it broadcasts its result"),
        ("p = MatMul(x, u)  r = Relu(x)  q = MatMul(r, v)  y = Add(p, q)", 2, 3, "another node"),
        ("p = MatMul(x, u)  q = MatMul(x, v)  r = MatMul(x, w)  y = Sum(p, q, r)", 2, 2, "another node"),
        ("p = MatMul(x, u)  y = Relu(p)", 9, 2, "more than a scale, a bias, a residual"),
    ],
)
def test_what_is_not_folded_says_why(body, rows, steps, note):
    random = np.random.default_rng(0)
    shapes = {"gamma": [8], "u": [8, 8], "v": [8, 8], "w": [8, 8], "column": [8, 1]}
    weights = ", ".join(
        f"float{shape} {name} = {{{', '.join(f'{x:.3f}' for x in random.normal(size=np.prod(shape)))}}}"
        for name, shape in shapes.items()
    )
    model = parse_model(f"g (float[r, 8] x) => (float[s, 8] y) <{weights}> {{ {body} }}")
    feeds = {"x": random.normal(size=(rows, 8)).astype(F32)}
    assert_matches_onnxruntime(model, feeds, CUDA, atol=1e-5)
    ours = session(model, CUDA)
    ours.run(None, feeds)
    (plan,) = ours.explain().plans
    assert len(plan.steps) == steps
    assert [note in each for each in plan.notes] == [True] * (note is not None)


def test_a_norm_in_float64_is_not_folded():
    model = parse_model("""g (double[1, 2] x) => (float[1, 2] y)
        <float[2] gamma = {1, 2}, float[2, 2] w = {1, 1, 0, 1}> {
        n = SimplifiedLayerNormalization(x, gamma)  y = MatMul(n, w)
    }""")
    ours = session(model, CUDA)
    assert_close(ours.run(None, {"x": np.array([[1e100, -1e100]])})[0], np.array([[1.0, -1.0]]), F32)
    (note,) = ours.explain().plans[0].notes
    assert "it is computed in float64" in note


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=[SWEEP, pytest.mark.sample])])
def test_replay_with_changing_rows(bits):
    layer = Layer(F16, 128, 40, bits, norm="rms", residual=True)
    ours = session(layer.model(), CUDA)
    for seed, rows in enumerate([1, 1, 1, 2, 3, 4, 2, 7, 8, 5, 16, 9, 12, 17, 30, 17, 17, 17, 0, 3, 1]):
        layer.check(ours, rows, seed)
    notes = [note for plan in ours.explain().plans for note in plan.notes]
    assert notes and all("more than 8 rows" in note for note in notes)


@pytest.mark.parametrize("rows", [3, 17])
def test_replay_with_changing_addresses(rows):
    layer = Layer(F16, 128, 40, norm="rms", residual=True)
    ours = session(layer.model(), CUDA)
    binding, kept = ours.io_binding(), []
    for seed in range(6):
        feeds = layer.feeds(rows, seed)
        values = {name: gpurt.OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in feeds.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        # Every other run writes over the residual that it reads.
        fresh = gpurt.OrtValue.ortvalue_from_shape_and_type([1, rows, 40], F16, "cuda")
        result = values["residual"] if seed % 2 else fresh
        binding.bind_ortvalue_output(ours.get_outputs()[0].name, result)
        ours.run_with_iobinding(binding)
        kept.append((values, result, layer.expected(feeds)))
    for _, result, expected in kept:
        assert_close(result.numpy(), expected, F16)


def test_results_repeat_exactly():
    layer = Layer(F32, 2500, 40, norm="layer", gated=True, bias=True, residual=True)
    ours, feeds = session(layer.model(), CUDA), layer.feeds(8)
    assert len({ours.run(None, feeds)[0].astype(F64).tobytes() for _ in range(4)}) == 1


@pytest.mark.emulated
@pytest.mark.parametrize(("bits", "rows"), [(None, 1), (None, 3), (4, 1)])
def test_each_weight_is_loaded_once_by_a_grid_that_fills_the_gpu(bits, rows):
    layer = Layer(F16, 4096, 4096, bits)
    ours, feeds = session(layer.model(), CUDA), layer.feeds(rows)
    with emulator.measure() as measured:
        assert_close(ours.run(None, feeds)[0], layer.expected(feeds), F16)
    (launch,) = measured.launches
    blocks = emulator.played_hardware().multiprocessors
    assert launch.grid == (blocks, 1, 1) and not launch.conflicts
    assert launch.bytes_read <= layer.weight_bytes + feeds["x"].nbytes + 64
    staged = blocks * (1 if rows == 1 else 4) * 4096 * F16.itemsize
    assert layer.weight_bytes <= launch.bytes_loaded - staged <= 1.05 * layer.weight_bytes
