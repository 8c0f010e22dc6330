"""BeamSearch on GPT-2 and T5, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import gpurt
from tests.search.cases import EOS, PAD, PROMPTS, SCORED, VOCABULARY, beam_feeds, gpt2, t5
from tests.support import CPU, assert_matches_onnxruntime, assert_same, declare, oracle_session, run, session

rng = np.random.default_rng(0)
ALLOWED = np.arange(VOCABULARY) % 3 > 0
OPTIONS = {
    "plain": ({}, {}),
    "one beam": ({"num_beams": 1, "num_return_sequences": 1}, {}),
    "one token": ({"input_ids": [[3]], "max_length": 3}, {}),
    "early stopping": ({"length_penalty": 2.0}, {"early_stopping": 1}),
    "penalties": ({"repetition_penalty": 1.7, "min_length": 9}, {"no_repeat_ngram_size": 2}),
    "masks": ({"vocab_mask": ALLOWED, "prefix_vocab_mask": rng.random((3, VOCABULARY)) < 0.8}, {}),
    "attention mask": ({"attention_mask": [[1, 0, 1, 1], [0, 1, 1, 1], [1, 1, 0, 1]]}, {}),
    "rewarded repetition": ({"repetition_penalty": 0.8}, {"vocab_size": VOCABULARY}),
    "ignored decoder prompt": ({"decoder_input_ids": PROMPTS}, {}),
}


T5_OPTIONS = ("plain", "attention mask", "ignored decoder prompt")  # the rest share GPT-2's code


@pytest.mark.parametrize(
    ("build", "option"),
    [(gpt2, each) for each in OPTIONS]
    + [pytest.param(t5, each, marks=() if each in T5_OPTIONS else pytest.mark.sweep) for each in OPTIONS],
)
def test_options(provider, build, option):
    inputs, attributes = OPTIONS[option]
    feeds = beam_feeds(**inputs)
    assert_matches_onnxruntime(build("BeamSearch", feeds, SCORED, **attributes), feeds, provider, atol=1e-4)


def test_each_prompt_of_a_batch_stops_when_it_does_in_onnxruntime():
    model = gpt2("BeamSearch", beam_feeds(), SCORED)
    ours, oracle = session(model, CPU), oracle_session(model)
    for penalty in (0.0, 1.0, 1.5, 2.0):
        prompts = rng.integers(0, VOCABULARY, (24, 3))
        feeds = beam_feeds(input_ids=prompts, length_penalty=penalty, num_beams=2, max_length=16)
        expected = oracle.run(None, feeds)
        assert (expected[0][:, :, -1] == PAD).mean() > 0.1
        assert_same(ours.run(None, feeds), expected, atol=1e-4)


def test_the_scores_of_each_step(provider):
    feeds = beam_feeds(min_length=12, vocab_mask=ALLOWED)
    assert_matches_onnxruntime(gpt2("BeamSearch", feeds, (*SCORED, "scores")), feeds, provider, atol=1e-4)


def test_the_scores_after_an_early_end_are_zero():
    feeds = beam_feeds(max_length=60, num_beams=2)
    model = gpt2("BeamSearch", feeds, ("sequences", "", "scores"), early_stopping=1)
    (_, scores), (_, expected) = run(model, feeds, CPU), oracle_session(model).run(None, feeds)
    steps = scores.any((1, 2, 3)).sum()
    assert 1 < steps < len(scores) == len(expected) and not scores[steps:].any()
    assert_same([scores[:steps]], [expected[:steps]], atol=1e-4)  # onnxruntime never writes the rest


def test_the_logits_past_vocab_size_are_never_chosen():
    feeds = beam_feeds(input_ids=PROMPTS % 8)
    assert run(gpt2("BeamSearch", feeds), feeds, CPU)[0].max() >= 8
    unpadded = gpt2(
        "BeamSearch", feeds, SCORED, vocabulary=8
    )  # only onnxruntime's CUDA provider skips padding
    expected = oracle_session(unpadded).run(None, feeds)
    assert_same(run(gpt2("BeamSearch", feeds, SCORED, vocab_size=8), feeds, CPU), expected, atol=1e-4)


@pytest.mark.parametrize("shared_inputs", [0, 1, 3], ids=["growing", "shared buffers", "cache indirection"])
def test_an_init_decoder_and_each_kind_of_cache(provider, shared_inputs):
    """onnxruntime's CPU provider cannot share buffers, so it runs the same model with growing caches."""
    feeds = beam_feeds(min_length=10)
    expected = oracle_session(gpt2("BeamSearch", feeds, SCORED, has_init=True)).run(None, feeds)
    model = gpt2("BeamSearch", feeds, SCORED, has_init=True, shared_inputs=shared_inputs)
    assert_same(run(model, feeds, provider), expected, atol=1e-4)


@pytest.mark.parametrize("form", [{"runs_prompt": False}, {"new": "sequence"}], ids=str)
def test_the_other_forms_of_t5(provider, form):
    feeds = beam_feeds(min_length=8)
    assert_matches_onnxruntime(t5("BeamSearch", feeds, SCORED, **form), feeds, provider, atol=1e-4)


def test_half_precision(provider):
    feeds = beam_feeds(max_length=7, num_return_sequences=1)
    expected = oracle_session(gpt2("BeamSearch", feeds, SCORED)).run(None, feeds)
    assert_same(
        run(gpt2("BeamSearch", feeds, SCORED, dtype=np.float16), feeds, provider), expected, atol=1e-2
    )


def test_a_subgraph_reads_an_input_of_the_main_graph(provider):
    feeds = beam_feeds()
    model = gpt2("BeamSearch", feeds, SCORED)
    head = next(each for each in model.graph.initializer if each.name == "head.weight.T")
    weights = numpy_helper.to_array(head)
    model.graph.input.append(declare("head.weight.T", np.float32, weights.shape))
    model.graph.initializer.remove(head)
    ours, oracle = session(model, provider), oracle_session(model)
    for sign in (1, -1):
        feeds["head.weight.T"] = sign * weights
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-4)


def test_a_decoder_with_a_graph_break(provider):
    feeds = beam_feeds()
    model = gpt2("BeamSearch", feeds, SCORED)
    decoder = helper.get_node_attr_value(model.graph.node[0], "decoder")
    lookup = next(each for each in decoder.node if "input_ids" in each.input)
    lookup.input[1] = "restored"
    detour = [
        helper.make_node("Unique", ["input_ids"], ["distinct", "", "places"]),
        helper.make_node("Gather", ["distinct", "places"], ["flat"]),
        helper.make_node("Shape", ["input_ids"], ["shape"]),
        helper.make_node("Reshape", ["flat", "shape"], ["restored"]),
    ]
    for node in reversed(detour):
        decoder.node.insert(0, node)
    expected = oracle_session(gpt2("BeamSearch", feeds, SCORED)).run(None, feeds)
    assert_same(run(model, feeds, provider), expected, atol=1e-4)


def test_other_settings_need_no_new_plans():
    ours = session(gpt2("BeamSearch", beam_feeds(repetition_penalty=1.1)), CPU)
    ours.run(None, beam_feeds(min_length=16, max_length=16, repetition_penalty=1.1))
    count = len(ours.explain().plans)
    ours.run(None, beam_feeds(min_length=7, max_length=13, repetition_penalty=1.4, length_penalty=0.5))
    assert len(ours.explain().plans) == count


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"max_length": 4}, "max_length is 4, but must be from 5"),
        ({"max_length": 2**31 - 1}, "max_length is 2147483647"),
        ({"max_length": [5, 6]}, "max_length has shape"),
        ({"num_beams": 0}, "num_beams is 0"),
        ({"num_return_sequences": 4}, "num_return_sequences is 4"),
        ({"repetition_penalty": 0.0}, "repetition_penalty is 0"),
        ({"logits_processor": 2}, "logits_processor is 2"),
        ({"vocab_mask": [1, 0]}, "vocab_mask has shape"),
        ({"prefix_vocab_mask": [ALLOWED]}, "prefix_vocab_mask has shape"),
        ({"attention_mask": [[1]]}, "attention_mask has shape"),
        ({"input_ids": np.zeros((1, 0), int)}, "is empty"),
        ({"input_ids": [[VOCABULARY]]}, "out of range"),
    ],
)
def test_bad_input_is_refused(inputs, message):
    feeds = beam_feeds(**inputs)
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(gpt2("BeamSearch", feeds), feeds, CPU)


@pytest.mark.parametrize(
    ("build", "attributes", "message"),
    [
        (gpt2, {"model_type": 3}, "model_type is 3"),
        (gpt2, {"model_type": 1}, "needs an encoder"),
        (gpt2, {"vocab_size": 99}, "vocab_size is 99"),
        (t5, {"model_type": 0}, "the decoder must return logits, and a present for each"),
        (t5, {"decoder_start_token_id": -1, "eos_token_id": EOS}, "needs a decoder_start_token_id"),
    ],
)
def test_a_node_that_does_not_fit_its_subgraphs_is_refused(build, attributes, message):
    with pytest.raises((gpurt.InvalidGraph, gpurt.InvalidArgument), match=message):
        run(build("BeamSearch", beam_feeds(), **attributes), beam_feeds(), CPU)
