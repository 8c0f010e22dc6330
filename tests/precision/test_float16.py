"""`use_float16`: what it narrows, and what must keep the range of float32."""

import numpy as np
import pytest
from onnx import numpy_helper

import gpurt
from gpurt.backends.cuda.steps import weight_buffers
from gpurt.prims.notes import NoteKind
from tests import emulator
from tests.compiled.conftest import forbid_nvrtc  # noqa: F401
from tests.spatial.networks import lowered, played
from tests.support import CUDA, assert_same, note_kinds, oracle_session, parse_model, present_architecture

SWEEP = pytest.mark.sweep
RNG = np.random.default_rng(0)
OPTION = {"use_float16": "1"}


def normal(*shape, scale=1.0):
    return RNG.normal(0, scale, shape).astype(np.float32)


def model_of(graph, opset=21, **constants):
    model = parse_model(graph, opset)
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in constants.items())
    return model


def in_float16(model):
    return gpurt.InferenceSession(model.SerializeToString(), providers=[(CUDA, OPTION)])


def errors_of(ours, model, feeds):
    """For each output, the largest error over the largest value of onnxruntime's float32."""
    pairs = list(zip(ours.run(None, feeds), oracle_session(model).run(None, feeds), strict=True))
    assert all((actual.dtype, actual.shape) == (wanted.dtype, wanted.shape) for actual, wanted in pairs)
    return [abs(actual - wanted).max() / abs(wanted).max() for actual, wanted in pairs]


def is_half(error):
    assert error < 3e-3
    return error > 2e-5


def linear(weights):
    return model_of("g (float[rows, ?] x) => (y) { y = MatMul(x, w) }", w=weights)


def test_a_gemm_runs_in_float16_between_the_same_inputs_and_outputs():
    model = linear(normal(32, 16))
    ours = in_float16(model)
    for rows in (40, 50, 64):
        assert is_half(*errors_of(ours, model, {"x": normal(rows, 32)}))


@pytest.mark.emulated
def test_the_weights_take_half_the_memory():
    ours = in_float16(linear(normal(1024, 1024)))
    ours.run(None, {"x": normal(16, 1024)})
    with emulator.measure() as measured:
        ours.run(None, {"x": normal(16, 1024)})
    assert 2 << 20 < measured.bytes_read < 3 << 20
    # With more rows, split-K's partial sums are read too.
    plan = lowered(
        linear(normal(1024, 1024)),
        {"x": normal(40, 1024)},
        played(90, use_float16=True),
        {"use_float16": "1"},
    )
    assert sum(each.nbytes for each in weight_buffers(plan.steps)) == 2 << 20


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (normal(32, 16, scale=1e5), "do not fit"),
        (normal(32, 16, scale=1e-7), "do not fit"),
        (normal(1, 16), "fewer than 16 terms"),
    ],
)
def test_a_gemm_that_float16_would_spoil_stays_as_it_is(weights, reason):
    model = linear(weights)
    ours = in_float16(model)
    assert not is_half(*errors_of(ours, model, {"x": normal(40, len(weights))}))
    assert any(reason in note for note in ours.explain().plans[0].notes)


def test_a_gemm_of_two_activations_may_pass_the_range():
    model = model_of("g (float[?, ?] a, float[?, ?] b) => (y) { y = MatMul(a, b) }")
    feeds = {"a": normal(40, 32, scale=300), "b": normal(32, 40, scale=300)}
    assert not is_half(*errors_of(in_float16(model), model, feeds))


def test_a_value_that_a_gemm_rounds_keeps_every_bit_for_its_other_readers():
    graph = """g (float[?, 32] x) => (y, wave, whole) {
        t = Add(x, x)  y = MatMul(t, w)  later = Add(t, x)  wave = Sin(later)  whole = Cast<to=7>(t)
    }"""
    model, feeds = model_of(graph, w=normal(32, 16, scale=0.1)), {"x": normal(40, 32, scale=2000)}
    gemm, wave, whole = errors_of(in_float16(model), model, feeds)
    assert is_half(gemm) and wave < 1e-5 and whole == 0


def test_masks_of_different_depths_stay_apart():
    """The first row is padding, and must still not see the future."""
    graph = "g (float[1, 1, 4, 16] x, float[4, 4] mask) => (y) { y = Attention(x, x, x, mask) }"
    model, mask = model_of(graph, 23), np.triu(np.full((4, 4), np.finfo(np.float32).min), 1)
    mask[:, 0] = -1e9
    assert is_half(*errors_of(in_float16(model), model, {"x": normal(1, 1, 4, 16), "mask": mask}))


BLOCK = """g (float[batch, length, 32] x) => (y, stream) {
    normed = LayerNormalization(x, gain, bias)
    up = MatMul(normed, w)  biased = Add(up, bias)  active = Gelu(biased)  down = MatMul(active, w)
    scaled = Mul(down, large)  stream = Add(scaled, x)
    again = LayerNormalization(stream, gain, bias)  y = MatMul(again, w)
}"""


def block():
    constants = {"w": normal(32, 32, scale=0.2), "gain": normal(32), "bias": normal(32)}
    return model_of(BLOCK, **constants, large=np.float32(1e6))


@SWEEP
def test_a_residual_stream_and_its_norms_may_pass_the_range():
    model = block()
    ours = in_float16(model)
    for shape in ((1, 1), (2, 3), (3, 20), (4, 21)):
        assert all(map(is_half, errors_of(ours, model, {"x": normal(*shape, 32, scale=1e6)})))


@SWEEP
@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -1e9, -np.inf])
def test_attention_takes_any_mask(hidden):
    graph = """g (float[?, ?, ?, 32] x, float[?, 1, ?, ?] mask) => (y) {
        q = MatMul(x, w)  y = Attention(q, x, x, mask)
    }"""
    model, mask = model_of(graph, 23, w=normal(32, 32, scale=0.2)), normal(2, 1, 20, 20)
    mask[0, ..., 13:] = hidden
    feeds, ours = {"x": normal(2, 2, 20, 32), "mask": mask}, in_float16(model)
    assert is_half(*errors_of(ours, model, feeds))
    mask[1, :, 4] = hidden
    assert np.isfinite(ours.run(None, feeds)[0]).all()


@SWEEP
def test_a_convolutional_block():
    graph = """g (float[?, 8, ?, ?] x) => (y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w, bias)  b = Relu(a)  pooled = MaxPool<kernel_shape=[2, 2]>(b)
        c = Conv<pads=[1, 1, 1, 1]>(pooled, w, bias)  d = Add(c, pooled)  both = Concat<axis=0>(d, pooled)
        e = Conv(both, w)  y = GlobalAveragePool(e)
    }"""
    model = model_of(graph, w=normal(8, 8, 3, 3, scale=0.2), bias=normal(8))
    assert is_half(*errors_of(in_float16(model), model, {"x": normal(2, 8, 7, 6)}))


@SWEEP
@pytest.mark.parametrize("rows", [1, 40])
def test_quantized_weights(rows):
    graph = """g (float[?, 64] x) => (y) {
        y = com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32>(x, codes, scales)
    }"""
    model = model_of(graph, codes=RNG.integers(0, 256, (16, 2, 16), np.uint8), scales=normal(32, scale=0.1))
    assert is_half(*errors_of(in_float16(model), model, {"x": normal(rows, 64)}))


@SWEEP
def test_state_is_still_updated_in_place_and_keeps_every_bit():
    graph = """g (float[50, 16] state, int64[40, 1] at, float[40, 32] x) => (updated) {
        rows = MatMul(x, w)  updated = ScatterND(state, at, rows)
    }"""
    model = model_of(graph, w=normal(32, 16))
    feeds = {"state": normal(50, 16), "at": np.arange(40)[:, None], "x": normal(40, 32)}
    ours, state = in_float16(model), gpurt.OrtValue.ortvalue_from_numpy(feeds["state"], "cuda")
    binding = ours.io_binding()
    for name in ("at", "x"):
        binding.bind_cpu_input(name, feeds[name])
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("updated", state)
    ours.run_with_iobinding(binding)
    assert_same([state.numpy()], oracle_session(model).run(None, feeds), rtol=0, atol=0.03)
    np.testing.assert_array_equal(state.numpy()[40:], feeds["state"][40:])
    assert NoteKind.NOT_IN_PLACE not in note_kinds(ours)


@SWEEP
def test_a_compiled_model_brings_the_option_and_its_kernels(forbid_nvrtc):  # noqa: F811
    model, options = block(), gpurt.SessionOptions()
    options.add_provider_for_devices([gpurt.get_virtual_device(present_architecture())], OPTION)
    compiler = gpurt.ModelCompiler(options, model.SerializeToString(), embed_compiled_data_into_model=True)
    compiled = compiler.compile_to_bytes()
    forbid_nvrtc()
    ours = gpurt.InferenceSession(compiled, providers=[CUDA])
    for shape in ((1, 1), (2, 3), (3, 20)):
        assert all(map(is_half, errors_of(ours, model, {"x": normal(*shape, 32)})))
