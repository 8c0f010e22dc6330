"""GatedDeltaNet, against onnxruntime."""

import numpy as np
import pytest

import gpurt
from gpurt.prims.notes import NoteKind
from tests.stateful.support import CarriedState, contrib, normal, on_both_providers, uniform, unit
from tests.support import (
    CPU,
    assert_matches_onnxruntime,
    assert_same,
    note_kinds,
    oracle_session,
    run,
    session,
)

KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 12, 5
TOLERANCES = {"rtol": 1e-4, "atol": 2e-5}
QWEN = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1}


def operands(tokens, sequences):
    return {
        "query": normal(*tokens, KEY_HEADS, KEY_SIZE),
        "key": unit(*tokens, KEY_HEADS, KEY_SIZE),
        "value": normal(*tokens, HEADS, VALUE_SIZE),
        "cu_seqlens": None,
        "decay": uniform(-0.3, 0, *tokens, HEADS),
        "beta": uniform(0, 1, *tokens, HEADS),
        "state": normal(sequences, HEADS, VALUE_SIZE, KEY_SIZE),
        "a_log": None,
        "dt_bias": None,
    }


def delta_net(inputs, **attributes):
    return contrib("GatedDeltaNet", *inputs.values(), outputs=2, **attributes)


def ragged(*starts, tokens=None):
    inputs = operands((tokens or starts[-1],), len(starts) - 1)
    return inputs | {"cu_seqlens": np.array(starts, np.int32)}


@pytest.mark.parametrize("tokens", [(2, 7), (14,)])
def test_spellings_of_a_batch(provider, tokens):
    inputs = operands(tokens, 2)
    assert_matches_onnxruntime(*delta_net(inputs, scale=0.5), provider, **TOLERANCES)
    packed = np.concatenate([inputs[name].reshape(*tokens, -1) for name in ("query", "key", "value")], -1)
    inputs |= {"query": packed, "key": None, "value": None}
    assert_matches_onnxruntime(*delta_net(inputs), provider, **TOLERANCES)


@on_both_providers
@pytest.mark.parametrize("has_state", [False, True])
def test_ragged_sequences(provider, has_state):
    cases = [ragged(0, 3, 3, 4, 24), ragged(0, 2, 9), ragged(0, 8, 10, 11), ragged(0, 1)]
    cases = [delta_net(inputs if has_state else inputs | {"state": None}) for inputs in cases]
    ours, oracle = session(cases[0][0], provider), oracle_session(cases[0][0])
    for _, feeds in cases:
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), **TOLERANCES)


@on_both_providers
@pytest.mark.parametrize("starts", [(1, 2, 5), (0, 2, 4), (0, 2, 9), (0, 7, 5), (0, -3, 5)])
def test_bad_starts(provider, starts):
    with pytest.raises(gpurt.InvalidArgument, match="cu_seqlens must rise from 0"):
        run(*delta_net(ragged(*starts, tokens=5)), provider)


@on_both_providers
@pytest.mark.parametrize(
    ("attributes", "decay_shape", "bias_shape"),
    [
        (QWEN, (), (HEADS,)),
        ({"gate_activation": "softplus"}, (KEY_SIZE,), (HEADS,)),
        ({"gate_activation": "kda"}, (KEY_SIZE,), (HEADS, KEY_SIZE)),
        ({"gate_activation": "sigmoid", "gate_lower_bound": -1.0}, (KEY_SIZE,), (HEADS * KEY_SIZE,)),
    ],
)
def test_activations(provider, attributes, decay_shape, bias_shape):
    inputs = operands((2, 6), 2)
    inputs |= {"decay": 3 * normal(2, 6, HEADS, *decay_shape), "a_log": normal(HEADS) - 1}
    inputs["dt_bias"] = normal(*bias_shape)
    inputs["query"][0, 0] = 0
    inputs["query"][0, 1] *= 1e-6
    assert_matches_onnxruntime(*delta_net(inputs, **attributes), provider, **TOLERANCES)


@on_both_providers
def test_half_precision_keeps_a_float32_state(provider):
    inputs = operands((1, 20), 1) | {"a_log": normal(HEADS), "dt_bias": normal(HEADS)}
    inputs |= {name: inputs[name].astype(np.float16) for name in ("query", "key", "value", "decay", "beta")}
    model, feeds = delta_net(inputs, **QWEN)
    got, wanted = run(model, feeds, provider), oracle_session(model).run(None, feeds)
    assert_same(got[:1], wanted[:1], rtol=1e-3)
    assert_same(got[1:], wanted[1:], **TOLERANCES)


@pytest.mark.parametrize(
    ("rule", "unused"), [("linear", ["decay", "beta"]), ("gated", ["beta"]), ("delta", ["decay"])]
)
def test_update_rules(rule, unused):
    inputs = operands((2, 6), 2)
    assert_matches_onnxruntime(
        *delta_net(inputs | dict.fromkeys(unused), update_rule=rule), CPU, **TOLERANCES
    )
    with pytest.raises(gpurt.InvalidArgument, match=f"takes no {unused[0]}"):
        run(*delta_net(inputs, update_rule=rule), CPU)


def test_a_shared_buffer_advances_in_place_once_a_run(provider):
    model, feeds = delta_net(operands((2, 1), 2))
    ours, oracle, wanted_state = session(model, provider), oracle_session(model), feeds["x6"]
    state = CarriedState(ours, "x6", wanted_state)
    for length in (1, 1, 1, 9, 1):
        _, feeds = delta_net(operands((2, length), 2))
        wanted, wanted_state = oracle.run(None, feeds | {"x6": wanted_state})
        assert_same([state.run(feeds), state.buffer.numpy()], [wanted, wanted_state], **TOLERANCES)
    assert NoteKind.NOT_IN_PLACE not in note_kinds(ours)
