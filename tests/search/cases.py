"""Tiny seeded models with a search node, and their inputs."""

import numpy as np

from tests.search import graphs
from tests.search.graphs import Checkpoint, as_feeds, search_model

VOCABULARY, PAD, EOS = 11, 1, 4
WHISPER_VOCABULARY = 90
WHISPER_TOKENS = {
    "eos_token_id": 20,
    "pad_token_id": 20,
    "decoder_start_token_id": 21,
    "translate_token_id": 22,
    "transcribe_token_id": 23,
    "start_of_lm_token_id": 24,
    "no_speech_token_id": 25,
    "no_timestamps_token_id": 26,
    "beginning_timestamp_token_id": 27,
}
SCORED = ("sequences", "sequences_scores")
PROMPTS = np.array([[PAD, PAD, 7, 3], [2, 9, PAD, 5], [8, 8, 0, 10]])
BEAMS = {"min_length": 0, "num_beams": 3, "num_return_sequences": 2, "length_penalty": 1.0}


def greedy_feeds(**inputs):
    return as_feeds(**{"input_ids": PROMPTS, "max_length": 12} | inputs)


def beam_feeds(**inputs):
    return greedy_feeds(**BEAMS | inputs)


def whisper_feeds(**inputs):
    return beam_feeds(**{"input_ids": np.random.default_rng(0).normal(size=(3, 4, 10))} | inputs)


def gpt2(op_type, feeds, outputs=("sequences",), *, shared_inputs=0, has_init=False, **attributes):
    c = Checkpoint(attributes.pop("vocabulary", VOCABULARY), dtype=attributes.pop("dtype", np.float32))
    attributes = {"eos_token_id": EOS, "pad_token_id": PAD} | attributes
    attributes["decoder"] = graphs.gpt2(c, shared_inputs=shared_inputs, masked=shared_inputs == 3)
    if has_init:
        attributes["init_decoder"] = graphs.gpt2(c, "init_decoder", shared_inputs)
    return search_model(op_type, c, feeds, outputs, **attributes)


def t5(op_type, feeds, outputs=("sequences",), *, runs_prompt=True, new=1, **attributes):
    c = Checkpoint(VOCABULARY)
    subgraphs = {
        "encoder": graphs.t5_encoder(c, runs_prompt),
        "decoder": graphs.t5_decoder(c, new, runs_prompt),
    }
    tokens = {"eos_token_id": EOS, "pad_token_id": PAD, "decoder_start_token_id": PAD}
    return search_model(op_type, c, feeds, outputs, **{"model_type": 1} | subgraphs | tokens | attributes)


def whisper_subgraphs(c, **options):
    return {"encoder": graphs.whisper_encoder(c), "decoder": graphs.whisper_decoder(c, **options)}


def whisper(feeds, outputs=SCORED, *, masked=False, **attributes):
    c, outputs_cross_qk = Checkpoint(WHISPER_VOCABULARY), "decoder_output_cross_qk" in attributes
    attributes |= whisper_subgraphs(c, masked=masked, outputs_cross_qk=outputs_cross_qk)
    return search_model("WhisperBeamSearch", c, feeds, outputs, **WHISPER_TOKENS | attributes)
