"""Random operators: their distributions, and which runs and sessions repeat each other."""

import math

import ml_dtypes
import numpy as np
import pytest

from gpurt import dtypes
from gpurt.errors import InvalidArgument
from tests import emulator
from tests.ops.single_nodes import swept
from tests.support import CPU, CUDA, assert_same, parse_model, run, session, single_node

COUNT = 20_000


def draws(model, provider, lengths):
    ours = session(model, provider)
    return [ours.run(None, {"x0": np.zeros(length, np.float32)})[0] for length in lengths]


def assert_distributed(samples, cumulative):
    """The Kolmogorov-Smirnov test, at a level of one in a thousand."""
    levels = cumulative(np.sort(samples.astype(np.float64).ravel()))
    assert abs(levels - np.linspace(0, 1, samples.size)).max() < 1.95 / math.sqrt(samples.size)


def test_a_seed_gives_one_sequence_of_philox_streams(provider):
    model, _ = single_node("RandomUniformLike", np.zeros(1, np.float32), seed=3.0)
    lengths = [5, 5, 5, 5, 9, 14, 14, 14]
    key = int(np.float64(3).view(np.uint64))
    streams = [np.random.Philox(key=key, counter=[0, number, 0, 0]) for number in range(len(lengths))]
    expected = [(bits.random_raw(n) >> 40) / 2**24 for bits, n in zip(streams, lengths, strict=True)]
    assert_same(draws(model, provider, lengths), [each.astype(np.float32) for each in expected], 0, 0)


@pytest.mark.emulated
def test_a_replayed_graph_draws_new_values():
    ours = session(single_node("RandomUniform", shape=[8])[0], CUDA)
    results = [ours.run(None, {})[0] for _ in range(2)]
    with emulator.measure() as work:
        results += [ours.run(None, {})[0] for _ in range(3)]
    assert (work.graph_launches, work.graph_captures) == (3, 0)
    assert len({each.tobytes() for each in results}) == 5


def test_without_a_seed_sessions_and_nodes_differ():
    model = parse_model("""g () => (float[8] a, float[8] b) {
        zeros = Constant<value = float[8] {0, 0, 0, 0, 0, 0, 0, 0}>()
        a = RandomNormalLike(zeros)
        b = RandomNormalLike(zeros)
    }""")
    sessions = [session(model, CPU), session(model, CPU)]
    assert len({x.tobytes() for each in sessions * 2 for x in each.run(None, {})}) == 8


@swept
def test_a_draw_is_the_same_on_both_sides_of_a_graph_break(provider):
    model = parse_model("""g (float[N] chances) => (float[N] drawn, int64[1, M] where) {
        drawn = Bernoulli(chances)
        where = NonZero(drawn)
    }""")
    ours = session(model, provider)
    for length in (40, 40, 50, 60):
        drawn, where = ours.run(None, {"chances": np.full(length, 0.5, np.float32)})
        assert_same([where], [np.array(np.nonzero(drawn))])


@swept
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_and_uniform_distributions(provider, dtype):
    common = {"shape": [COUNT // 2, 2], "dtype": dtypes.to_onnx(np.dtype(dtype)), "seed": 1.0}
    (normal,) = run(*single_node("RandomNormal", mean=3.0, scale=2.0, **common), provider)
    (uniform,) = run(*single_node("RandomUniform", low=-1.0, high=3.0, **common), provider)
    assert normal.dtype == uniform.dtype == dtype
    assert_distributed(normal, np.vectorize(lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2))
    assert_distributed(uniform, lambda x: (x + 1) / 4)
    assert abs(np.corrcoef(normal.T)[0, 1]) < 0.04


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rounding_never_reaches_the_upper_bound(dtype):
    (y,) = run(*single_node("RandomUniformLike", np.zeros(COUNT, dtype), seed=1.0, opset=22), CPU)
    assert y.dtype == dtype and y.min() >= 0 and 0.99 < y.max() < 1


@swept
def test_bernoulli(provider):
    chances = np.tile(np.array([0, 0.25, 0.9, 1], np.float32), (COUNT, 1))
    (y,) = run(*single_node("Bernoulli", chances, seed=2.0, dtype=9), provider)
    assert y.dtype == bool and not y[:, 0].any() and y[:, 3].all()
    np.testing.assert_allclose(y.mean(0), chances[0], atol=0.01)


@swept
def test_multinomial(provider):
    model, _ = single_node("Multinomial", np.zeros((1, 1), np.float32), sample_size=COUNT, seed=4.0)
    ours = session(model, provider)
    for chances in ([[1]], [[0, 0.5, 0.5], [0.9, 0.1, 0]], [[0.1, 0, 0.2, 0.3, 0.4, 0]]):
        with np.errstate(divide="ignore"):
            (y,) = ours.run(None, {"x0": np.log(np.array(chances, np.float32)) + 500})
        shares = np.array([np.bincount(row, minlength=len(chances[0])) for row in y]) / COUNT
        assert y.dtype == np.int32 and ((shares == 0) == (np.array(chances) == 0)).all()
        np.testing.assert_allclose(shares, chances, atol=0.012)


@swept
def test_dropout_follows_its_mode(provider):
    x = np.arange(1, COUNT, dtype=np.float32)
    model, feeds = single_node("Dropout", x, np.float32(0.75), np.True_, outputs=2, seed=5)
    ours = session(model, provider)
    y, mask = ours.run(None, feeds)
    assert abs(mask.mean() - 0.25) < 0.01
    assert_same([y], [4 * x * mask])
    assert_same(ours.run(None, {**feeds, "x2": np.array(False)}), [x, np.ones(x.shape, bool)])
    with pytest.raises(InvalidArgument, match="ratio must be"):
        ours.run(None, {**feeds, "x1": np.array(1, np.float32)})
