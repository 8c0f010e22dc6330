"""A session's sampled tokens, against a sort in float64."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from gpurt import errors
from tests import builds, emulator, support
from tests.support import CUDA

SAMPLED = {"session.sampled_output": "logits"}
GREEDY = np.zeros((1, 4))
TYPES = [
    np.float16,
    *(pytest.param(each, marks=pytest.mark.sweep) for each in (np.float32, ml_dtypes.bfloat16)),
]


def model_of(logits):
    return support.make_model([helper.make_node("Identity", ["x"], ["logits"])], {"x": logits}, ["logits"])


def sample(provider, logits, settings):
    """One row of logits may serve every row of settings."""
    logits = np.broadcast_to(logits, (max(len(settings), len(logits)), logits.shape[-1]))[:, None]
    session = support.session(model_of(logits), provider, SAMPLED)
    (tokens,) = session.run(["next_tokens"], {"x": logits, "sampling": np.array(settings, np.float64)})
    assert (tokens.dtype, tokens.shape) == (np.int64, (len(logits), 1))
    return tokens[:, 0]


def distribution(logits, temperature, top_k, top_p):
    logits = logits.astype(np.float64)
    ranked = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[ranked] - logits.max()) / temperature)
    count = len(ranked) if top_p == 1 else weights.cumsum().searchsorted(top_p * weights.sum()) + 1
    shares = np.zeros(len(logits))
    shares[ranked[:count]] = weights[:count] / weights[:count].sum()
    return shares


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [1, 41, 9001])
def test_greedy_takes_the_first_largest_logit(provider, dtype, size):
    logits = np.random.default_rng(0).normal([[-20], [-2], [0], [20]], 1, (4, size)).round().astype(dtype)
    logits[2] = np.minimum(logits[2], 0) * np.resize([-1, 1], size) * (logits[2] >= 0)  # zeros of both signs
    np.testing.assert_array_equal(sample(provider, logits, GREEDY), logits.astype(np.float64).argmax(-1))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [700, 9001, pytest.param(270_000, marks=pytest.mark.sweep)])
def test_a_draw_inverts_the_running_sum(provider, dtype, size):
    random = np.random.default_rng(size)
    logits = random.normal(0, 2, (1, size)).round(1).astype(dtype)  # with many ties
    logits[0, :300] = logits[0, -5:] = -np.inf
    cases = [(1, 0), (0.3, 0), (50, 0), (1, 1), (2, 2), (1, 30), (3, 500), (1, size - 1), (1, 10**12)]
    draws = [0, 1 - 2**-53, *random.random(1)]
    settings = [(temperature, top_k, 1, draw) for temperature, top_k in cases for draw in draws]
    for (temperature, top_k, _, draw), token in zip(
        settings, sample(provider, logits, settings), strict=True
    ):
        shares = distribution(logits[0], temperature, top_k, 1)
        assert shares[token] > 0
        assert shares[:token].sum() - 1e-5 <= draw <= shares[: token + 1].sum() + 1e-5


@pytest.mark.parametrize("draws", [300, pytest.param(4000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 0.6), (4, 0, 0.05), (1.5, 12, 0.7)])
def test_top_p_follows_the_distribution(provider, draws, temperature, top_k, top_p):
    random = np.random.default_rng(1)
    logits = random.normal(0, 3, (1, 520)).round().astype(np.float16)
    shares = distribution(logits[0], temperature, top_k, top_p)
    settings = [(temperature, top_k, top_p, draw) for draw in random.random(draws)]
    counts = np.bincount(sample(provider, logits, settings), minlength=len(shares))
    np.testing.assert_array_equal(counts > 0, shares > 0)
    expected, freedom = draws * shares[shares > 0], np.count_nonzero(shares) - 1
    assert freedom > 0
    assert ((counts[shares > 0] - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


def test_extreme_settings(provider):
    logits = np.array([[1, 7, -np.inf, 6.5, -60000]], np.float16)
    settings = [(1e-320, 0, 1, 0.99), (1, 0, 1e-300, 0.99), (1e300, 0, 1, 0.99), (1e300, 0, 1, 0.6)]
    assert sample(provider, logits, settings).tolist() == [1, 1, 4, 3]


@pytest.mark.parametrize("logits", [[1, np.inf], [1, np.nan], [-np.nan, 1], [-np.inf, -np.inf]])
def test_broken_logits_are_an_error(provider, logits):
    with pytest.raises(errors.NonFiniteLogits, match=r"largest logit .*found 1"):
        sample(provider, np.array([[0, 1], logits], np.float16), [(1, 0, 0.5, 0.5)])


@pytest.mark.parametrize(
    "row",
    [(-1, 0, 1, 0), (np.nan, 0, 1, 0), (np.inf, 0, 1, 0), (1, -1, 1, 0), (1, 1.5, 1, 0), (1, 0, 0, 0),
     (1, 0, 1.1, 0), (1, 0, 1, 1), (1, 0, 1, np.nan)],
)  # fmt: skip
def test_bad_settings_are_an_error(provider, row):
    with pytest.raises(errors.InvalidArgument, match=r"sampling settings .*found 1"):
        sample(provider, np.ones((1, 3), np.float16), [(0, 0, 0, 0), row])


@pytest.mark.emulated
@pytest.mark.parametrize(("top_k", "top_p", "most_reread"), [(0, 1, 0.05), (40, 0.9, 0.5), (0, 0.9, 0.1)])
def test_a_large_vocabulary_is_read_about_once_by_one_kernel(top_k, top_p, most_reread):
    """The logits are those of Zipf's law, in a random order."""
    logits = np.random.default_rng(0).permutation(-1.5 * np.log(np.arange(1, 128_257))).astype(np.float16)
    with emulator.measure() as measured:
        sample(CUDA, logits[None], GREEDY)
        (token,) = sample(CUDA, logits[None], [(0.8, top_k, top_p, 0.4)])
    assert distribution(logits, 0.8, top_k, top_p)[token] > 0
    greedy, drawing = measured.launches
    assert greedy.bytes_read <= 1.05 * logits.nbytes
    assert drawing.bytes_loaded - greedy.bytes_loaded <= most_reread * logits.nbytes


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_the_kernel_builds(architecture, monkeypatch):
    logits = np.ones((1, 1, 8), np.float16)
    monkeypatch.setattr(builds, "session", lambda model, provider: support.session(model, provider, SAMPLED))
    builds.build(
        model_of(logits), {"x": logits, "sampling": GREEDY}, architecture, "sampling/token_sampling.cu"
    )
