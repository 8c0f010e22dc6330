"""WhisperBeamSearch, against onnxruntime. Where its CPU provider has no answer, the subgraphs run by hand."""

import re

import numpy as np
import pytest

import gpurt
from tests.search.cases import (
    SCORED,
    WHISPER_TOKENS,
    WHISPER_VOCABULARY,
    beam_feeds,
    t5,
    whisper,
    whisper_feeds,
    whisper_subgraphs,
)
from tests.search.graphs import Checkpoint, search_model
from tests.support import (
    CPU,
    assert_matches_onnxruntime,
    assert_same,
    make_model,
    oracle_session,
    run,
    session,
)

PROMPTS = np.array([[21, 23, 30], [21, 30, 3], [29, 4, 33]])
ENDS_OFTEN = 62  # a token that the seeded model likes
EOS = WHISPER_TOKENS["eos_token_id"]


@pytest.mark.parametrize(
    "inputs",
    [
        {},
        {"logits_processor": 1},
        {"logits_processor": 1, "decoder_input_ids": PROMPTS, "temperature": 0.7},
        {"logits_processor": 0, "decoder_input_ids": PROMPTS, "temperature": 1.5, "repetition_penalty": 1.3},
    ],
    ids=["plain", "timestamps", "timestamps after a prompt", "prompt"],
)
def test_tokens_and_the_scores_of_each_step(provider, inputs):
    feeds = whisper_feeds(min_length=12, **inputs)
    assert_matches_onnxruntime(whisper(feeds, (*SCORED, "scores")), feeds, provider, atol=1e-4)


def test_whisper_in_a_plain_beam_search():
    c, feeds = Checkpoint(WHISPER_VOCABULARY), whisper_feeds(decoder_input_ids=PROMPTS)
    tokens = {"eos_token_id": EOS, "pad_token_id": EOS, "decoder_start_token_id": 21}
    model = search_model("BeamSearch", c, feeds, SCORED, model_type=2, **tokens, **whisper_subgraphs(c))
    assert_matches_onnxruntime(model, feeds, CPU, atol=1e-4)


def test_shared_buffers_and_cache_indirection(provider):
    feeds = whisper_feeds(decoder_input_ids=PROMPTS)
    expected = oracle_session(whisper(feeds)).run(None, feeds)
    assert_same(run(whisper(feeds, masked=True), feeds, provider), expected, atol=1e-4)


@pytest.mark.parametrize("build", [whisper, t5])
def test_beams_share_their_cross_attention_at_any_batch_size(build):
    make_feeds = whisper_feeds if build is whisper else beam_feeds
    model = whisper(whisper_feeds()) if build is whisper else t5("BeamSearch", beam_feeds(), SCORED)
    ours, oracle = session(model, CPU), oracle_session(model)
    for batch, beams in [(1, 3), (3, 4), (2, 2)]:
        feeds = make_feeds(num_beams=beams, max_length=5)
        feeds["input_ids"] = feeds["input_ids"][:batch]
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-4)
    steps = [plan.steps for plan in ours.explain().plans if any("dense_attention" in x for x in plan.steps)]
    grouped = [
        plan for plan in steps if any(re.search(r"^dense_attention.*-> .*, 1, [468], 8\]", x) for x in plan)
    ]
    assert len(steps) - len(grouped) == 3  # the prompts' plans


def test_extra_decoding_ids_continue_the_prompt(provider):
    feeds = whisper_feeds(decoder_input_ids=PROMPTS, length_penalty=0.0)
    expected = oracle_session(whisper(feeds)).run(None, feeds)
    extra = np.hstack([PROMPTS[:, 1:], [[-1, 5]] * 3])
    feeds = whisper_feeds(decoder_input_ids=PROMPTS[:, :1], extra_decoding_ids=extra, length_penalty=0.0)
    assert_same(run(whisper(feeds), feeds, provider), expected, atol=1e-4)


def subgraph_oracles():
    c = Checkpoint(WHISPER_VOCABULARY)
    for graph in whisper_subgraphs(c, outputs_cross_qk=True).values():
        model = make_model([], {}, [], c.used)
        model.graph.MergeFrom(graph)
        yield oracle_session(model)


@pytest.mark.parametrize(("masked", "pairs"), [(False, None), (True, [[1, 0], [0, 1], [1, 1]])], ids=str)
def test_cross_qk_and_the_probability_of_no_speech(provider, masked, pairs):
    feeds = whisper_feeds(decoder_input_ids=PROMPTS, **{"cross_qk_layer_head": pairs} if pairs else {})
    outputs = ("sequences", "", "", "cross_qk", "non_speech_probs")
    ends_often = {"eos_token_id": ENDS_OFTEN, "pad_token_id": ENDS_OFTEN, "decoder_output_cross_qk": 1}
    sequences, cross_qk, no_speech = run(
        whisper(feeds, outputs, masked=masked, **ends_often), feeds, provider
    )
    lengths = (sequences != ENDS_OFTEN).sum(2)
    assert lengths.min() < lengths.max() and cross_qk.shape == (3, 2, len(pairs or range(4)), 8, 5)

    encoder, decoder = subgraph_oracles()
    names, expected = [each.name for each in decoder.get_inputs()], np.zeros_like(cross_qk)
    for index, beam in np.ndindex(lengths.shape):
        tokens = sequences[index, beam, None]
        prompt = {"encoder_input_ids": feeds["input_ids"][index, None], "decoder_input_ids": tokens[:, :3]}
        logits, _, *caches = encoder.run(None, prompt)
        weights = np.exp(logits[0, -1].astype(np.float64))
        assert no_speech[index] == pytest.approx(weights[25] / weights.sum(), rel=1e-4)
        for step in range(min(lengths[index, beam] - 3, 8)):
            _, *results = decoder.run(
                None, dict(zip(names, [tokens[:, 3 + step, None], *caches], strict=True))
            )
            caches[:4], scores = results[:4], np.stack(results[4:])[:, 0, :, 0]
            expected[index, beam, :, step] = scores[*np.transpose(pairs)] if pairs else scores.reshape(4, 5)
    assert_same([cross_qk], [expected], atol=1e-4)


def test_cross_qk_has_no_rows_if_the_first_token_ends_the_search(provider):
    one_beam = {"num_beams": 1, "num_return_sequences": 1}
    feeds = whisper_feeds(extra_decoding_ids=[[EOS]] * 3, cross_qk_layer_head=[[1, 0]], **one_beam)
    model = whisper(feeds, ("sequences", "", "", "cross_qk"), decoder_output_cross_qk=1, early_stopping=1)
    sequences, cross_qk = run(model, feeds, provider)
    assert (sequences[:, :, 1:] == EOS).all() and cross_qk.shape == (3, 1, 1, 0, 5)


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes", "message"),
    [
        ({"temperature": 0.0}, SCORED, {}, "temperature is 0"),
        ({"decoder_input_ids": [[21]]}, SCORED, {}, "decoder_input_ids has shape"),
        (
            {"logits_processor": 1},
            SCORED,
            {"beginning_timestamp_token_id": -1},
            "timestamp_token_id -1 is not",
        ),
        (
            {},
            ("sequences", "", "", "", "no_speech"),
            {"no_speech_token_id": -1},
            "no_speech_token_id -1 is not",
        ),
        ({}, ("sequences", "", "", "cross_qk"), {}, "needs decoder_output_cross_qk"),
        (
            {"cross_qk_layer_head": [[2, 0]]},
            ("sequences", "", "", "qk"),
            {"decoder_output_cross_qk": 1},
            "out of range",
        ),
    ],
)
def test_bad_input_is_refused(inputs, outputs, attributes, message):
    feeds = whisper_feeds(**inputs)
    with pytest.raises((gpurt.InvalidArgument, gpurt.InvalidGraph), match=message):
        run(whisper(feeds, outputs, **attributes), feeds, CPU)
