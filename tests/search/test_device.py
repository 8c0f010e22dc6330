"""What a search costs on CUDA."""

import math
from unittest import mock

import pytest

from gpurt.runtime.host import HostTaskRunner
from tests import emulator
from tests.search import graphs
from tests.search.cases import SCORED, beam_feeds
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
