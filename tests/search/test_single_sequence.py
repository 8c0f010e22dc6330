"""GreedySearch and Sampling, against onnxruntime."""

import numpy as np
import pytest

from tests.search.cases import EOS, PAD, VOCABULARY, beam_feeds, gpt2, greedy_feeds, t5
from tests.support import CPU, assert_same, oracle_session, run, session

ALLOWED = np.arange(VOCABULARY) % 3 > 0


def greedy_oracle(model, feeds):
    """onnxruntime's result, with pad tokens in the columns after the last step, which it never writes."""
    (sequences,) = oracle_session(model).run(None, feeds)
    start = feeds["input_ids"].shape[1]
    generated = sequences[:, start:]
    generated[:, np.logical_or.accumulate((generated == PAD).all(0))] = PAD
    return [sequences]


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ({}, {}),
        ({"max_length": 40}, {"has_init": True, "no_repeat_ngram_size": 1}),
        ({"min_length": 9, "repetition_penalty": 1.7}, {"no_repeat_ngram_size": 3}),
        (
            {
                "vocab_mask": ALLOWED,
                "prefix_vocab_mask": np.tri(3, VOCABULARY, 5, int),
                "attention_mask": np.ones((3, 4), int),
            },
            {},
        ),
    ],
)
def test_greedy_search(provider, inputs, attributes):
    feeds = greedy_feeds(**inputs)
    model = gpt2("GreedySearch", feeds, **attributes)
    assert_same(run(model, feeds, provider), greedy_oracle(model, feeds))


def test_greedy_search_with_shared_buffers(provider):
    feeds = greedy_feeds(min_length=10)
    expected = greedy_oracle(gpt2("GreedySearch", feeds), feeds)
    assert_same(run(gpt2("GreedySearch", feeds, shared_inputs=3, has_init=True), feeds, provider), expected)


def test_greedy_search_on_t5_is_a_search_of_one_beam():
    """onnxruntime's GreedySearch has no encoder."""
    feeds = beam_feeds(num_beams=1, num_return_sequences=1, min_length=6)
    (expected,) = oracle_session(t5("BeamSearch", feeds, early_stopping=1)).run(None, feeds)
    feeds = greedy_feeds(min_length=6)
    assert_same(run(t5("GreedySearch", feeds), feeds, CPU), [expected[:, 0]])


def frequencies(runner, feeds):
    """How often each pair of tokens follows the prompt."""
    (sequences,) = runner.run(None, feeds)
    return np.bincount(sequences[:, 1] * VOCABULARY + sequences[:, 2], minlength=VOCABULARY**2)


@pytest.mark.parametrize(
    "attributes",
    [
        {"top_p": 1.0},
        {"top_p": 0.6},
        {"top_p": 0.9, "temperature": 0.5},
        {"top_p": 0.1, "min_tokens_to_keep": 3},
        {"top_p": 0.6, "min_tokens_to_keep": 9, "custom": 1},
        {"top_p": 0.3, "filter_value": -1.0},
    ],
    ids=str,
)
def test_samples_have_onnxruntimes_distribution(attributes):
    feeds = greedy_feeds(input_ids=np.full((2000, 1), 3), max_length=3, repetition_penalty=1.5, seed=7)
    model = gpt2("Sampling", feeds, **attributes)
    ours, theirs = frequencies(session(model, CPU), feeds), frequencies(oracle_session(model), feeds)
    seen = ours + theirs > 0
    chi_square = ((ours - theirs)[seen] ** 2 / (ours + theirs)[seen]).sum()
    assert seen.sum() > 3 and chi_square < seen.sum() + 4 * np.sqrt(2 * seen.sum())


def test_the_seed_decides_the_samples(provider):
    model = gpt2("Sampling", greedy_feeds(seed=0, min_length=12), top_p=0.9)
    ours = session(model, provider)
    first, other, again = (ours.run(None, greedy_feeds(seed=seed, min_length=12))[0] for seed in (0, 1, 0))
    assert (first == again).all() and (first != other).any()
    unseeded = greedy_feeds(min_length=12)
    assert (run(gpt2("Sampling", unseeded, top_p=0.9), unseeded, CPU)[0] == first).all()


def test_a_top_p_of_zero_is_greedy(provider):
    feeds = greedy_feeds()
    expected = greedy_oracle(gpt2("GreedySearch", feeds), feeds)
    assert_same(run(gpt2("Sampling", feeds), feeds, provider), expected)


def test_filtered_logits_show_the_temperature_and_the_presence_penalty(provider):
    feeds = beam_feeds(max_length=5, num_beams=1, num_return_sequences=1)
    _, scores = oracle_session(gpt2("BeamSearch", feeds, ("sequences", "", "scores"))).run(None, feeds)
    feeds = greedy_feeds(max_length=5, presence_mask=[ALLOWED] * 3)
    settings = {"top_p": 0.8, "temperature": 0.5, "presence_penalty": 0.75, "filter_value": -np.inf}
    sequences, logits = run(gpt2("Sampling", feeds, ("sequences", "logits"), **settings), feeds, provider)
    for token, actual, expected in zip(
        sequences[:, -1], logits, scores[0, :, 0] / 0.5 - 0.75 * ALLOWED, strict=True
    ):
        shares = np.exp(expected) / np.exp(expected).sum()
        is_kept = np.array([shares[shares > each].sum() < 0.8 for each in shares])
        assert (np.isfinite(actual) == is_kept).all() and is_kept[
            EOS if token == PAD and not is_kept[PAD] else token
        ]
        assert (
            np.ptp((actual - expected)[is_kept]) < 1e-4
        )  # logits and log-probabilities differ by a constant
