"""`InferenceSession.warm_up`."""

import threading

import numpy as np
import pytest
from onnx import numpy_helper

import gpurt
from gpurt import errors
from tests import emulator
from tests.support import CPU, CUDA, assert_same, oracle_session, parse_model, session

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
SIZES = {"batch": (1, 4), "length": (9, 40)}


def model_of(body, inputs="float[batch, length, 8] x", outputs="y"):
    model = parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}")
    for name, shape in {"w": (8, 8), "bias": (8,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(RNG.standard_normal(shape, np.float32), name))
    return model


LAYERS = "p = MatMul(x, w)  z = Add(p, bias)  y = MatMul(z, w)"
MODEL = model_of(LAYERS, outputs="y, z")


def serve(ours, shapes, output_names=None):
    oracle = oracle_session(MODEL)
    for shape in shapes:
        feeds = {"x": RNG.standard_normal((*shape, 8), np.float32)}
        assert_same(ours.run(output_names, feeds), oracle.run(output_names, feeds), atol=1e-5)


EVERY_SHAPE = [(batch, length) for batch in range(1, 5) for length in range(9, 41)]


@pytest.mark.parametrize("output_names", [None, ["z"]])
def test_no_run_in_the_ranges_makes_a_plan(provider, output_names):
    ours = session(MODEL, provider)
    ours.warm_up(SIZES, output_names)
    assert len(ours.explain().plans) == 2
    serve(ours, EVERY_SHAPE[::5], output_names)
    assert len(ours.explain().plans) == 2
    serve(ours, [(5, 41), (0, 3)], output_names)


@pytest.mark.emulated
@pytest.mark.parametrize("earlier", [[], [(2, 9), (3, 17), (3, 17)]])
def test_it_executes_nothing_and_each_run_is_then_one_graph_launch(earlier):
    ours = session(MODEL, CUDA)
    serve(ours, earlier)
    with emulator.measure() as warming:
        ours.warm_up(SIZES)
    assert warming.kernel_launches == warming.graph_launches == 0 < warming.graph_captures
    with emulator.measure() as serving:
        ours.warm_up(SIZES)
        serve(ours, EVERY_SHAPE)
    assert (serving.graph_launches, serving.graph_captures, serving.allocations) == (len(EVERY_SHAPE), 0, 0)


@pytest.mark.sweep
@pytest.mark.emulated
def test_a_classifier_whose_gemms_have_two_row_counts():
    first_token = (
        "at = Constant<value_ints=[0]>()  end = Constant<value_ints=[1]>()  t = Slice(z, at, end, end)"
    )
    model = model_of(f"p = MatMul(x, w)  z = Add(p, bias)  {first_token}  y = MatMul(t, w)")
    ours, oracle = session(model, CUDA), oracle_session(model)
    ours.warm_up({"batch": (1, 32), "length": (8, 512)})
    with emulator.measure() as measured:
        for shape in np.random.default_rng(0).integers((1, 8), (33, 513), (40, 2)):
            feeds = {"x": RNG.standard_normal((*shape, 8), np.float32)}
            assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)
    assert (measured.graph_launches, measured.graph_captures) == (40, 0)


@pytest.mark.emulated
def test_a_small_run_does_not_get_the_grid_of_the_largest():
    ours = session(model_of("y = Neg(x)"), CUDA)
    ours.warm_up({"batch": (2, 32), "length": range(8, 513, 8)})
    with emulator.measure() as measured:
        for shape in ((32, 512), (2, 8)):
            ours.run(None, {"x": np.ones((*shape, 8), np.float32)})
    large, small = (launch.grid[0] * launch.block[0] for launch in measured.launches)
    assert (large // small, small) == (64, 512)


@pytest.mark.emulated
def test_each_thread_gets_its_graphs():
    ours = session(MODEL, CUDA)
    ours.warm_up(SIZES, threads=9)
    feeds = {"x": np.ones((3, 33, 8), np.float32)}
    threads = [threading.Thread(target=lambda: [ours.run(None, feeds) for _ in range(9)]) for _ in range(4)]
    with emulator.measure() as measured:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (measured.graph_launches, measured.graph_captures) == (36, 0)


@pytest.mark.parametrize(
    ("inputs", "sizes"),
    [
        ("float[?, length, 8] x", {("x", 0): np.int64(2), "length": range(16, 65, 16)}),
        ("float[2, 32, 8] x", {}),
        pytest.param(
            "float[batch, length, 8] x", {"batch": [0, 300], "length": (1, 100_000)}, marks=pytest.mark.sweep
        ),
    ],
)
def test_the_ways_to_give_sizes(inputs, sizes):
    ours = session(model_of(LAYERS, inputs), CPU)
    ours.warm_up(sizes)
    plans = len(ours.explain().plans)
    ours.run(None, {"x": np.ones((2, 32, 8), np.float32)})
    assert len(ours.explain().plans) == plans


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sizes": {"batch": 1}}, r"open sizes are \['batch', 'length'\], not \['batch'\]"),
        ({"sizes": SIZES | {"width": 8}}, "open sizes are"),
        ({"sizes": SIZES | {"batch": (4, 1)}}, "must rise"),
        ({"sizes": SIZES | {"batch": range(4, 1, -1)}}, "must rise"),
        ({"sizes": SIZES | {"batch": -1}}, "must rise"),
        ({"sizes": SIZES | {"batch": (1, 2**70)}}, "must rise"),
        ({"sizes": SIZES | {"batch": (1, 2, 3)}}, "must be a size"),
        ({"sizes": SIZES | {"batch": 1.5}}, "must be a size"),
        ({"sizes": SIZES, "output_names": ["q"]}, "Invalid output name"),
        ({"sizes": SIZES, "threads": 0}, "threads must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        session(MODEL, CPU).warm_up(**arguments)


def test_sizes_that_the_model_does_not_take(provider):
    ours = session(model_of(LAYERS, "float[batch, length, width] x"), provider)
    with pytest.raises(
        errors.InvalidArgument, match=r"does not take the sizes .*'width': 9.*cannot multiply"
    ):
        ours.warm_up(SIZES | {"width": (8, 9)})


def test_sizes_that_do_not_fit_in_memory_fail_and_leave_the_session_working():
    ours = gpurt.InferenceSession(MODEL.SerializeToString(), providers=[(CUDA, {"gpu_mem_limit": 64 << 20})])
    with pytest.raises(errors.Fail, match="intermediate results"):
        ours.warm_up({"batch": (2, 1024), "length": (9, 4096)})
    serve(ours, [(2, 9), (3, 20)])


@pytest.mark.parametrize(
    ("body", "inputs", "reason"),
    [
        ("p = MatMul(x, w)  y = NonZero(p)", "", "depends on data"),
        ("p = MatMul(x, w)  y = Reshape(p, shape)", ", int64[2] shape", "depends on data"),
        ("p = MatMul(x, w)  y = SequenceInsert(s, p)", ", seq(float[]) s", "not a tensor of a declared rank"),
        ("p = MatMul(x, w)  y = Cast<to=8>(p)", "", "one built-in provider"),
    ],
)
def test_what_cannot_be_done_ahead_draws_a_warning(body, inputs, reason):
    model = model_of(body, f"float[batch, length, 8] x {inputs}")
    ours = gpurt.InferenceSession(model.SerializeToString(), providers=[CUDA, CPU])
    with pytest.warns(UserWarning, match=reason):
        ours.warm_up({"batch": (1, 4), "length": (9, 157)})


def test_more_graphs_than_a_session_keeps_draw_a_warning(monkeypatch):
    monkeypatch.setattr("gpurt.backends.cuda.runtime.warming.MAX_GRAPHS", 2)
    with pytest.warns(UserWarning, match="graphs, and a session keeps 2"):
        session(model_of("y = MatMul(x, w)"), CUDA).warm_up({"batch": (1, 4), "length": (9, 157)})


@pytest.mark.emulated
def test_a_gemm_of_two_changing_tensors_is_warm_at_every_size():
    ours = session(model_of("t = Transpose<perm=[0, 2, 1]>(x)  y = MatMul(x, t)"), CUDA)
    ours.warm_up({"batch": (1, 4), "length": (9, 157)})
    with emulator.measure() as measured:
        for shape in ((1, 9), (4, 157), (3, 31), (1, 100)):
            x = RNG.standard_normal((*shape, 8), np.float32)
            assert_same(ours.run(None, {"x": x}), [x @ x.swapaxes(1, 2)], atol=1e-5)
    assert (measured.graph_launches, measured.graph_captures) == (4, 0)


def test_it_draws_no_random_numbers():
    model = model_of("y = RandomUniformLike<seed=1.0>(x)")
    cold, warm = session(model, CPU), session(model, CPU)
    warm.warm_up(SIZES)
    feeds = {"x": np.ones((2, 9, 8), np.float32)}
    assert_same(warm.run(None, feeds), cold.run(None, feeds), rtol=0, atol=0)
