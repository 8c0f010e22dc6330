"""What a decode step costs and how it fails, on seeded decoders of the model builder's form."""

import dataclasses

import numpy as np
import pytest

import gpurt
from gpurt.llm.writer import SMOLLM2_135M, Architecture, write_seeded_model
from tests import emulator
from tests.support import CUDA, oracle_session, session
from tests.support.decoding import Decoder

TINY = Architecture(layers=2, hidden_size=64, mlp_size=96, heads=4, kv_heads=2, head_size=16, vocab_size=64)
# Wide enough that weights, and not activations, make up the bytes.
WIDE = dataclasses.replace(SMOLLM2_135M, layers=3, vocab_size=2048)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_seeded_model(tmp_path_factory.mktemp("tiny"), TINY, "float32")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_seeded_model(tmp_path_factory.mktemp("wide"), WIDE, "float16")


def matrix_bytes(model):
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    return 2 * model.hidden_size * (model.layers * (attention + 3 * model.mlp_size) + model.vocab_size)


@pytest.mark.emulated
@pytest.mark.parametrize("layout", ["BNSH", "BNHS"])
@pytest.mark.parametrize("capacity", [128, 8192])
def test_a_steady_step_on_a_shared_cache(record_property, wide, layout, capacity):
    ours = session(wide, CUDA, {"session.gqa_value_layout": layout})
    decoder = Decoder(ours, WIDE.head_size, 1, layout, capacity, "cuda")
    for row in (range(70), [1], [2]):
        decoder.feed([row])
    with emulator.measure() as step:
        decoder.feed([[3]])
    assert (step.graph_launches, step.graph_captures, step.module_loads, step.allocations) == (1, 0, 0, 0)
    assert step.kernel_launches == 5 * WIDE.layers + 4
    if emulator.played_hardware().capability >= 90:
        assert step.dependent_launches >= 0.9 * step.kernel_launches
    else:
        assert step.dependent_launches == 0
    live_cache = 2 * 2 * WIDE.layers * WIDE.kv_heads * WIDE.head_size * 73
    assert 1 <= step.bytes_read / (matrix_bytes(WIDE) + live_cache) <= 1.1
    assert step.bytes_written < live_cache + 100_000 * WIDE.layers  # so no cache is copied
    record_property("read over weights and live cache", step.bytes_read / (matrix_bytes(WIDE) + live_cache))


@pytest.mark.parametrize(("layout", "prompt"), [("BNSH", 1), ("BNHS", 16)])
def test_two_hundred_tokens_on_a_growing_cache_take_few_plans(
    record_property, tiny, provider, layout, prompt
):
    ours = session(tiny, provider, {"session.gqa_value_layout": layout})
    decoder, oracle = (
        Decoder(ours, TINY.head_size, layout=layout),
        Decoder(oracle_session(tiny), TINY.head_size),
    )
    tokens = np.random.default_rng(0).integers(TINY.vocab_size, size=prompt + 200)
    captures = emulator.stats()["graph_captures"] if emulator.installed() else 0
    for row in (tokens[:prompt], *tokens[prompt:, None]):
        np.testing.assert_allclose(decoder.feed([row])[0], oracle.feed([row])[0], rtol=0, atol=1e-4)
    assert len(ours.explain().plans) <= 10
    record_property("plans", len(ours.explain().plans))
    if provider == CUDA and emulator.installed():
        captures = emulator.stats()["graph_captures"] - captures
        assert 0 < captures <= 10
        record_property("captures", captures)


@pytest.mark.parametrize("layout", ["BNSH", "BNHS"])
def test_a_bad_token_and_a_full_cache_are_errors_that_spoil_nothing(tiny, provider, device, layout):
    ours = session(tiny, provider, {"session.gqa_value_layout": layout})
    decoder = Decoder(ours, TINY.head_size, 1, layout, 8, device)
    oracle = Decoder(oracle_session(tiny), TINY.head_size)
    for row in ([1, 2, 3], [4], [5], [6], [7], [8]):
        with pytest.raises(gpurt.InvalidArgument, match=r"Gather.* out of range \(found 64\)"):
            decoder.feed([[*row[:-1], TINY.vocab_size]])
        np.testing.assert_allclose(decoder.feed([row])[0], oracle.feed([row])[0], rtol=0, atol=1e-4)
    with pytest.raises(gpurt.InvalidArgument, match=r"output 'present\.0\.key' has shape \[1, 2, 8, 16\]"):
        decoder.feed([[9]])
    decoder.mask = decoder.mask[:, :0]
    fresh = Decoder(oracle.session, TINY.head_size)
    np.testing.assert_allclose(decoder.feed([[9, 1]])[0], fresh.feed([[9, 1]])[0], rtol=0, atol=1e-4)
