"""What a search costs on CUDA."""

import math
from unittest import mock

import numpy as np
import pytest

from gpurt.runtime.host import HostTaskRunner
from tests import emulator
from tests.search import graphs
from tests.search.cases import SCORED, WHISPER_TOKENS, beam_feeds, gpt2, greedy_feeds, whisper_feeds
from tests.support import CUDA, assert_same, oracle_session, session

VOCABULARY = 1000


@pytest.mark.sweep
@pytest.mark.sample
@pytest.mark.emulated
def test_a_token_is_one_graph_launch_and_no_logits_or_caches_cross_to_the_host():
    c, feeds = graphs.Checkpoint(VOCABULARY, layers=1), beam_feeds(max_length=9, repetition_penalty=1.5)
    model = graphs.search_model(
        "BeamSearch", c, feeds, SCORED, decoder=graphs.gpt2(c), eos_token_id=0, pad_token_id=1
    )
    ours, expected = session(model, CUDA), oracle_session(model).run(None, feeds)
    for _ in range(3):
        assert_same(ours.run(None, feeds), expected, atol=1e-4)
    reads = mock.patch.object(HostTaskRunner, "read", autospec=True, side_effect=HostTaskRunner.read)
    with emulator.measure() as spent, reads as read:
        ours.run(None, feeds)
    assert spent.graph_captures == 0 and 5 <= spent.graph_launches <= 5 + 2  # two for inputs and outputs
    assert max(math.prod(call.args[1].shape) for call in read.call_args_list) == 3 * 6 * 3  # the candidates
    guards = [guard for plan in ours.explain().plans for guard in plan.guards]
    caches = [guard for guard in guards if "float32[2, " in guard]
    assert caches and all(guard.endswith("on cuda:0") for guard in caches)


def bytes_written_by(ours, feeds):
    with emulator.measure() as spent:
        ours.run(None, feeds)
    return spent.bytes_written


@pytest.mark.sweep
@pytest.mark.emulated
def test_a_token_is_written_into_shared_buffers_in_place():
    feeds = [greedy_feeds(min_length=length, max_length=length) for length in (20, 40)]
    ours = session(gpt2("GreedySearch", feeds[0], shared_inputs=3, has_init=True), CUDA)
    short, long = (bytes_written_by(ours, each) for each in feeds)
    one_position = 2 * 2 * 3 * 16 * 4  # of two layers' keys and values, for three prompts
    assert (long - short) / 20 < 15 * one_position  # a copy of the buffers would be 40


@pytest.mark.sweep
@pytest.mark.emulated
def test_beams_share_the_cross_attention_caches():
    c, frames = graphs.Checkpoint(90, layers=1), 400
    audio = np.random.default_rng(0).normal(size=(2, 4, frames))
    feeds = [whisper_feeds(input_ids=audio, min_length=6, max_length=6, num_beams=n) for n in (2, 4)]
    subgraphs = {"encoder": graphs.whisper_encoder(c, frames=frames), "decoder": graphs.whisper_decoder(c)}
    model = graphs.search_model("WhisperBeamSearch", c, feeds[0], SCORED, **subgraphs, **WHISPER_TOKENS)
    ours = session(model, CUDA)
    assert_same(ours.run(None, feeds[1]), oracle_session(model).run(None, feeds[1]), atol=1e-4)
    two, four = (bytes_written_by(ours, each) for each in feeds)
    one_copy = 2 * 2 * (frames // 2) * c.hidden * 4  # of two prompts' keys and values
    assert four - two < 2 * one_copy  # the two further beams' own work is included
