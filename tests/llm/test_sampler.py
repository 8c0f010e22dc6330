"""The sampler and `session.sampled_rows_output`, against float64 numpy and transformers' processors."""

import collections

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt import errors
from gpurt.llm import ModelError
from gpurt.llm.sampler import IDLE, SESSION_CONFIG, Sampler, SamplerTables, SamplingState
from gpurt.llm.settings import ReplySettings
from tests import builds, emulator, support
from tests.support import CPU, CUDA

NO_EXTRAS = (0, 0, 1, 0, 0, 1, 0, 0, 0, 0, -1, -1)
MIXED = [
    {},
    {"repetition_penalty": 1.7, "logprobs": 0},
    {"presence_penalty": 1.5, "frequency_penalty": -0.25, "logprobs": 20},
    {"logit_bias": {3: 4.0, 5: -100.0, 40: 6.0}, "repetition_penalty": 0.6, "frequency_penalty": 0.5},
    {"logit_bias": {7: 9.0}, "logprobs": 3},
]


def model_of(logits):
    return support.make_model([helper.make_node("Identity", ["x"], ["logits"])], {"x": logits}, ["logits"])


class Steps:
    """Runs a sampler on given logits."""

    def __init__(self, provider, logits):
        self.session = support.session(model_of(logits), provider, SESSION_CONFIG)
        self.binding = self.session.io_binding()
        self.binding.bind_cpu_input("x", logits)
        self.tables = SamplerTables(logits.shape[-1], "cuda" if provider == CUDA else "cpu")
        self.sampler = Sampler(self.binding, self.tables)

    def run(self, states, rows=None, drafts=None, options=None):
        self.sampler.prepare(states, list(range(len(states))) if rows is None else rows, drafts)
        self.session.run_with_iobinding(self.binding, options)
        return self.sampler.tokens()


def feeds_of(logits, settings, adjustments=(), masks=((0,),)):
    return {
        "x": logits,
        "sampled_rows": np.arange(len(settings)),
        "sampling": np.array(settings, np.float64),
        "token_adjustments": np.array(adjustments, np.float32).reshape(-1, 3),
        "token_masks": np.array(masks, np.int32),
    }


def run(provider, logits, *others):
    session = support.session(model_of(logits), provider, SESSION_CONFIG)
    return session.run(["next_tokens", "logprobs", "logprob_tokens"], feeds_of(logits, *others))


def processed(logits, settings, prompt, reply):
    x = logits.astype(np.float64)
    for token, bias in (settings.logit_bias or {}).items():
        x[token] += bias
    for token in {*prompt, *reply}:
        x[token] *= settings.repetition_penalty ** (-1 if x[token] > 0 else 1)
    for token, count in collections.Counter(reply).items():
        x[token] -= settings.presence_penalty + count * settings.frequency_penalty
    return x


def draws_of(seed, count):
    return np.random.default_rng(seed).random(count)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float16, 45),
        pytest.param(np.float32, 9001, marks=pytest.mark.sweep),
        pytest.param(ml_dtypes.bfloat16, 20_000, marks=pytest.mark.sweep),
    ],
)
def test_requests_with_different_extras_share_a_step(provider, dtype, size):
    random = np.random.default_rng(size)
    logits = random.normal(0, 2, (len(MIXED), size)).round(1).astype(dtype)
    settings = [ReplySettings(temperature=0.5, seed=row, **each) for row, each in enumerate(MIXED)]
    prompts = [np.argsort(-row.astype(np.float64))[:6:2].tolist() * 2 for row in logits]
    texts = [list(prompt) for prompt in prompts]
    states = list(map(SamplingState, settings, texts))
    steps = Steps(provider, logits)
    for step in range(6):
        for row, token in enumerate(steps.run(states)):
            x = processed(logits[row], settings[row], prompts[row], texts[row][6:])
            weights = np.exp((x - x.max()) / 0.5)
            ends = np.concatenate([[0], weights.cumsum()]) / weights.sum()
            assert ends[token] - 1e-5 <= draws_of(row, 6)[step] <= ends[token + 1] + 1e-5
            texts[row].append(token)
            if (count := settings[row].logprobs) is not None:
                raw = logits[row].astype(np.float64)
                expected = raw - np.logaddexp.reduce(raw)
                top = np.argsort(-raw, kind="stable")[:count].tolist()
                near = [(each, pytest.approx(expected[each], abs=1e-5)) for each in (token, *top)]
                assert steps.sampler.logprobs(row, count) == (*near[0], near[1:])


@pytest.mark.parametrize("extras", [{}, MIXED[2], MIXED[3]])
def test_speculation_changes_no_token(extras):
    logits = np.tile(np.random.default_rng(0).normal(0, 2, 50).astype(np.float32), (100, 1))
    steps, settings = Steps(CPU, logits), ReplySettings(temperature=2, seed=5, **extras)
    text = [1, 2, 3]
    state = SamplingState(settings, text)
    for _ in range(90):
        text += steps.run([state])
    guessing = text[:3]
    state = SamplingState(settings, guessing)
    steps.run([state], [0, 1, 2], [[9, 9]])  # wrong guesses leave no trace
    guessing += text[3:10]
    assert steps.run([IDLE, state], list(range(84)), [[], text[10:-1]])[1:] == text[10:]


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 1, 0.2), (0, 0.8, 0.05), (9, 0.7, 0.3), (0, 1, 1)])
def test_min_p_comes_after_top_p(provider, top_k, top_p, min_p):
    random = np.random.default_rng(2)
    x = random.normal(0, 3, 300).astype(np.float16)
    ranked = np.argsort(-x, kind="stable")[: top_k or None]
    weights = np.exp((x[ranked].astype(np.float64) - x.max()) / 1.5)
    kept = (weights.cumsum() - weights < top_p * weights.sum()) & (weights >= min_p)
    settings = [(1.5, top_k, top_p, draw, min_p) for draw in (np.arange(150) + 0.5) / 150]
    tokens, *_ = run(provider, np.tile(x, (150, 1)), settings)
    assert set(tokens) == set(ranked[kept])
    shares = np.bincount(tokens, minlength=300)[ranked[kept]] / 150
    np.testing.assert_allclose(shares, weights[kept] / weights[kept].sum(), atol=0.06)
    np.testing.assert_array_equal(tokens, run(CPU, np.tile(x, (150, 1)), settings)[0])


@pytest.mark.oracles
def test_the_order_is_that_of_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = np.random.default_rng(3).normal(0, 2, (1, 200)).astype(np.float32)
    prompt = np.argsort(-logits[0])[:8:2].tolist()
    biases = {prompt[0]: 1.0, 17: 5.0}
    processors = transformers.LogitsProcessorList([
        transformers.SequenceBiasLogitsProcessor({(token,): bias for token, bias in biases.items()}),
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(1.2),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.8),
        transformers.MinPLogitsWarper(0.15),
    ])  # fmt: skip
    expected = processors(torch.tensor([prompt]), torch.tensor(logits)).softmax(-1)[0].numpy()
    options = {"temperature": 1.2, "top_k": 30, "top_p": 0.8, "min_p": 0.15, "repetition_penalty": 1.3}
    states = [
        SamplingState(ReplySettings(seed=seed, logit_bias=biases, **options), prompt) for seed in range(4000)
    ]
    shares = np.bincount(Steps(CPU, logits.repeat(4000, 0)).run(states), minlength=200) / 4000
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_a_mask_outranks_a_bias_and_leaves_the_logprobs_raw(provider):
    logits = np.tile(np.arange(70, dtype=np.float16), (4, 1))
    rows = [(*NO_EXTRAS[:8], 0, 5, mask, 1) for mask in (0, 1, 2, -1)]
    adjustments = [(token, -1, 100) for token in (2, -1, 70, 1e9, np.nan)]  # only the first exists
    tokens, logprobs, listed = run(provider, logits, rows, adjustments, [(-(2**31), 0), (1, 2), (0, 0)])
    assert tokens.tolist() == [31, 33, -1, 2]
    assert listed[:, :3].tolist() == [[31, 69, -1], [33, 69, -1], [-1, -1, -1], [2, 69, -1]]
    expected = np.where(listed < 0, -np.inf, listed - np.logaddexp.reduce(np.arange(70.0)))
    np.testing.assert_allclose(logprobs, expected, atol=1e-5)


def test_bad_logits_fail_only_their_request(provider):
    logits = np.array([[1, np.nan], [2, 1], [np.inf, 0], [-np.inf, -np.inf], [0, 3]], np.float16)
    steps = Steps(provider, logits)
    for logprobs in (None, 5):
        state = SamplingState(ReplySettings(temperature=0.01, logprobs=logprobs), [0])
        assert steps.run([state] * 5) == [-1, 0, -1, -1, 1]
    assert [token for token, _ in steps.sampler.logprobs(4, 5).top] == [1, 0]
    assert isinstance(state.failure(), ModelError)


@pytest.mark.parametrize(
    ("column", "value"),
    [(8, -1), (8, 3), (9, 3), (9, 1e18), (9, np.nan), (10, 1), (10, -2), (11, 21), (11, -2), (11, np.nan)],
)
def test_bad_indices_are_an_error(provider, column, value):
    settings = np.array([NO_EXTRAS] * 2, np.float64)
    settings[1, column] = value
    with pytest.raises(errors.InvalidArgument, match=r"sampling settings .*found 1"):
        run(provider, np.ones((2, 3), np.float16), settings, [(0, 0, 0)] * 2)


@pytest.mark.parametrize("shape", [(6,), (1, 6), (6, 1), (2, 3)])
def test_rows_count_through_the_leading_axes(shape):
    steps = Steps(CPU, np.eye(6, dtype=np.float32).reshape(*shape, 6))
    for rows in ([4], [], [0, 2, 5], list(range(6))):
        assert steps.run([IDLE] * len(rows), rows) == rows
    with pytest.raises(errors.InvalidArgument, match="out of range"):
        steps.run([IDLE], [6])
    with pytest.raises(errors.InvalidArgument, match="more sampled rows"):
        steps.run([IDLE] * 7)


def test_tables_grow_for_every_sampler_that_shares_them(monkeypatch):
    monkeypatch.setattr("gpurt.llm.sampler._ADJUSTMENT_CAPACITY", 2)
    logits = np.zeros((1, 9), np.float32)
    first, second = Steps(CPU, logits), Steps(CPU, logits)
    second.sampler = Sampler(second.binding, first.tables)
    for steps, best in ((first, 3), (second, 7)):
        state = SamplingState(ReplySettings(logit_bias={0: -1, 1: -1, best: 1}), [0])
        assert steps.run([state]) == [best]


@pytest.mark.emulated
def test_steady_steps_replay_one_graph_and_call_the_hook():
    steps, texts = Steps(CUDA, np.zeros((3, 45), np.float16)), [[0], [0], [0]]
    options, calls = gpurt.RunOptions(), []
    options.on_launch = lambda: calls.append(None)
    plain = [IDLE] * 3
    extras = [SamplingState(ReplySettings(presence_penalty=1, logprobs=2), text) for text in texts]
    for states in (plain, extras) * 2:
        steps.run(states)
    for states, kernels in ((plain, 1), (extras, 3), ([*plain[1:], extras[0]], 3)):
        texts[0].append(len(texts[0]))
        with emulator.measure() as measured:
            steps.run(states, options=options)
        assert (measured.graph_launches, measured.kernel_launches) == (1, kernels)
    assert len(calls) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("kernel", ["logit_processing", "top_logprobs"])
def test_the_kernels_build(architecture, kernel, monkeypatch):
    logits = np.ones((1, 8), np.float16)
    monkeypatch.setattr(builds, "session", lambda *both: support.session(*both, SESSION_CONFIG))
    builds.build(model_of(logits), feeds_of(logits, [NO_EXTRAS]), architecture, f"sampling/{kernel}.cu")
