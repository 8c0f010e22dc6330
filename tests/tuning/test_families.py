"""On whole models, the tuner's seeded data and tolerances pass every candidate of every family."""

import numpy as np
import pytest

import gpurt
from gpurt.llm.writer import Architecture, write_seeded_model
from tests.spatial.networks import mobilenet, resnet
from tests.support import CUDA, assert_same, oracle_session
from tests.support.decoding import Decoder
from tests.tuning.support import open_session

pytestmark = pytest.mark.sweep
SMALL = Architecture(
    layers=1, hidden_size=256, mlp_size=320, heads=4, kv_heads=2, head_size=64, vocab_size=200
)


def tuned_families(session):
    choices = [choice for plan in session.explain().plans for choice in plan.choices]
    assert not [choice.rejected for choice in choices if choice.rejected]
    assert not [
        choice.problem for choice in choices if len(choice.candidates) > 1 and not choice.microseconds
    ]
    return {choice.problem.partition("(")[0] for choice in choices}


@pytest.mark.parametrize(
    ("precision", "layout", "capacity"),
    [
        pytest.param("int4", "BNHS", 256, marks=pytest.mark.sample),
        ("float16", "BNSH", 0),
        ("float32", "BNSH", 256),
    ],
)
def test_a_decoder(clock, tmp_path, precision, layout, capacity):
    path, options = write_seeded_model(tmp_path, SMALL, precision), gpurt.SessionOptions()
    options.add_session_config_entry("session.gqa_value_layout", layout)
    session = gpurt.InferenceSession(path, options, [(CUDA, {"tuning": "exhaustive"})])
    ours = Decoder(session, SMALL.head_size, 1, layout, capacity, "cuda")
    oracle = Decoder(oracle_session(path), SMALL.head_size, 1)
    for tokens in (range(130), [1]):
        tolerance = 1e-4 if precision == "float32" else 0.03
        np.testing.assert_allclose(ours.feed([tokens]), oracle.feed([tokens]), rtol=0, atol=tolerance)
    assert tuned_families(session) >= {"gemm", "attention"}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "network", [mobilenet, lambda dtype: resnet(dtype, is_folded=True, width=16, stages=(1,))]
)
def test_a_convolutional_network(clock, network, dtype):
    session = open_session(network(dtype), tuning="exhaustive")
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 3, 30, 34)).astype(dtype)}
    tolerance = 1e-4 if dtype == np.float32 else 0.02
    expected = oracle_session(network(dtype)).run(None, feeds)
    assert_same(session.run(None, feeds), expected, rtol=tolerance, atol=tolerance)
    assert "conv" in tuned_families(session)
