"""The kernels that rewriting gives an ordinary export are all in its compiled model."""

import numpy as np
import pytest

from tests.compiled.support import embedded, launches, load
from tests.exports.bert import bert, requests
from tests.exports.graphs import feeds_for
from tests.exports.test_attention import Layer
from tests.support import assert_same, oracle_session


@pytest.mark.sweep
@pytest.mark.emulated
def test_bert_needs_no_nvrtc_at_any_size(forbid_nvrtc):
    model = bert(np.float32, layers=1)
    compiled, oracle = embedded(model), oracle_session(model)
    forbid_nvrtc()
    shared = load(compiled)
    for shape in ((1, 1), (1, 4), (2, 3), (3, 1), (3, 20), (1, 33)):
        feeds = requests(*shape)
        for ours in (shared, load(compiled)):
            assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=2e-5)
            assert launches(lambda ours=ours, feeds=feeds: ours.run(None, feeds)) <= 8 + 6


@pytest.mark.sweep
@pytest.mark.emulated
def test_masked_attention_and_its_guard_need_no_nvrtc(forbid_nvrtc):
    g = Layer()
    model = g.model(g.guarded(g.Where(g.And(g.causal(), g.keep()), g.scores(), -np.inf)))
    compiled, oracle = embedded(model), oracle_session(model)
    forbid_nvrtc()
    ours = load(compiled)
    for batch, length in ((2, 1), (1, 5), (3, 20)):
        feeds = feeds_for(model, B=batch, S=length)
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=2e-5)
