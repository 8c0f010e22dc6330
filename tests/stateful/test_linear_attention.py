"""onnxruntime's LinearAttention, against onnxruntime. ONNX's cases cover the standard operator's spelling."""

import ml_dtypes
import numpy as np
import pytest

import gpurt
from gpurt.prims.notes import NoteKind
from tests import emulator
from tests.stateful.support import CarriedState, as_type, contrib, normal, on_both_providers, uniform, unit
from tests.support import (
    CPU,
    CUDA,
    assert_matches_onnxruntime,
    assert_same,
    note_kinds,
    oracle_session,
    run,
    session,
)

HEADS = (2, 2, 4)  # of queries, keys and values
TOLERANCES = {"rtol": 1e-4, "atol": 2e-5}


def operands(batch, length, heads=HEADS, key_size=12, value_size=5, decay_width=1):
    queries, keys, values = heads
    return [
        normal(batch, length, queries * key_size),
        unit(batch, length, keys, key_size).reshape(batch, length, keys * key_size),
        normal(batch, length, values * value_size),
        normal(batch, values, key_size, value_size),
        uniform(-0.3, 0, batch, length, values * decay_width),
        uniform(0, 1, batch, length, values),
    ]


def attention(inputs, heads=HEADS, **attributes):
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2]} | attributes
    return contrib("LinearAttention", *inputs, outputs=2, **attributes)


def expected(inputs, **attributes):
    model, feeds = attention(inputs, **attributes)
    return oracle_session(model).run(None, feeds)


def tokens(inputs, start, stop):
    return [each if index == 3 else each[:, start:stop] for index, each in enumerate(inputs)]


def test_many_shapes_in_one_session(provider):
    model, _ = attention(operands(1, 1))
    ours, oracle = session(model, provider), oracle_session(model)
    for shape in [(1, 1), (2, 3), (1, 65), (1, 70), (3, 17)]:
        _, feeds = attention(operands(*shape))
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), **TOLERANCES)


@on_both_providers
@pytest.mark.parametrize(
    ("rule", "decay_width"),
    [("linear", 1), ("delta", 1), ("gated", 1), ("gated", 12), ("gated_delta", 12)],
)
def test_update_rules(provider, rule, decay_width):
    inputs = operands(2, 70, decay_width=decay_width)
    assert_matches_onnxruntime(*attention(inputs, update_rule=rule, scale=0.2), provider, **TOLERANCES)


@on_both_providers
@pytest.mark.parametrize(
    ("heads", "key_size", "value_size"),
    [((2, 4, 4), 12, 5), ((1, 2, 4), 12, 5), ((6, 1, 2), 12, 40), ((1, 1, 1), 128, 64), ((1, 1, 1), 1, 1)],
)
def test_heads(provider, heads, key_size, value_size):
    inputs = operands(2, 19, heads, key_size, value_size)
    assert_matches_onnxruntime(*attention(inputs, heads), provider, **TOLERANCES)


def test_an_empty_batch(provider):
    wanted = [np.empty((0, 3, 20), np.float32), np.empty((0, 4, 12, 5), np.float32)]
    assert_same(run(*attention(operands(0, 3)), provider), wanted)


def test_no_past_and_one_rate_for_all_heads(provider):
    query, key, value, _, decay, beta = operands(2, 5)
    inputs = query, key, value, None, decay, beta[..., :1]
    assert_matches_onnxruntime(*attention(inputs), provider, **TOLERANCES)


@pytest.mark.sweep
@pytest.mark.parametrize("provider", [CUDA])
def test_keys_too_wide_for_the_kernel(provider):
    heads = (4, 1, 2)
    model, feeds = attention(operands(2, 2, heads, key_size=520, value_size=3), heads)
    ours = session(model, provider)
    assert_same(ours.run(None, feeds), oracle_session(model).run(None, feeds), **TOLERANCES)
    assert "its keys have 520 channels" in str(ours.explain())


@pytest.mark.parametrize("length", [1, 3, 20])
def test_a_window_holds_the_state_after_each_of_the_last_tokens(provider, length):
    inputs = operands(2, length)
    states = [expected(tokens(inputs, 0, end))[1] for end in range(max(length - 2, 1), length + 1)]
    wanted = [expected(inputs)[0], np.stack([np.zeros_like(inputs[3])] * 3 + states)[-3:]]
    inputs[3] = np.stack([np.full_like(inputs[3], np.nan)] * 2 + [inputs[3]])
    assert_same(run(*attention(inputs, state_window=3), provider), wanted, **TOLERANCES)


@on_both_providers
@pytest.mark.parametrize(
    ("dtype", "state_type"), [(np.float16, np.float16), (ml_dtypes.bfloat16, np.float32)]
)
def test_half_precision_is_rounded_once(provider, dtype, state_type):
    inputs = as_type(operands(1, 40), dtype)
    y, state = expected(as_type(inputs, np.float32))
    inputs[3] = inputs[3].astype(state_type)
    got = run(*attention(inputs), provider)
    assert_same(got[:1], [y.astype(dtype)], rtol=ml_dtypes.finfo(dtype).eps, atol=1e-5)
    assert_same(got[1:], [state.astype(state_type)], rtol=np.finfo(state_type).eps, atol=1e-5)


def test_a_long_prompt_of_alike_keys_does_not_drift():
    """Keys that nearly repeat, at a rate near 2, are the worst case for solving a chunk at once."""
    inputs = operands(1, 2000)
    keys = unit(1, 1, 2, 12) + 0.05 * normal(1, 2000, 2, 12)
    inputs[1] = (keys / np.linalg.norm(keys, axis=-1, keepdims=True)).reshape(1, 2000, 24)
    inputs[4], inputs[5] = inputs[4] / 100, uniform(1.5, 1.9, 1, 2000, 4)
    assert_matches_onnxruntime(*attention(inputs), CPU, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize(("operand", "value"), [(1, np.nan), (2, np.inf), (4, -np.inf), (4, -1e30)])
def test_an_extreme_token_reaches_only_later_ones(provider, operand, value):
    inputs = operands(1, 12)
    inputs[operand][0, 7, 0] = value
    assert_matches_onnxruntime(*attention(inputs), provider, **TOLERANCES)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.sweep)])
def test_a_shared_buffer_advances_in_place_once_a_run(provider, dtype):
    inputs = as_type(operands(2, 30), dtype)
    ours = session(attention(inputs)[0], provider)
    state, ends = CarriedState(ours, "x3", inputs[3]), [1, 2, 3, 4, 4, 22, 30]
    pieces = [state.run(attention(tokens(inputs, *span))[1]) for span in zip([0, *ends], ends, strict=False)]
    wanted = as_type(expected(as_type(inputs, np.float32)), dtype)
    tolerances = TOLERANCES if dtype == np.float32 else {"rtol": 0, "atol": 5e-3}
    assert_same([np.concatenate(pieces, 1), state.buffer.numpy()], wanted, **tolerances)
    assert NoteKind.NOT_IN_PLACE not in note_kinds(ours)


@pytest.mark.parametrize(
    ("changes", "attributes", "message"),
    [
        ({4: None}, {}, "needs decay"),
        ({5: None}, {"update_rule": "delta"}, "needs beta"),
        ({}, {"update_rule": "other"}, "update_rule must be one of"),
        ({}, {"q_num_heads": 0}, "does not divide into 0 heads"),
        ({0: normal(1, 3, 36)}, {"q_num_heads": 3}, "do not form groups"),
        ({1: normal(1, 2, 24)}, {}, "key has shape"),
        ({2: normal(1, 2, 20)}, {}, "value has shape"),
        ({3: normal(1, 4, 5, 12)}, {}, "the past state has shape"),
        ({4: normal(1, 3, 8)}, {}, "decay has shape"),
        ({5: normal(1, 3, 2)}, {}, "beta has shape"),
    ],
)
def test_bad_nodes(changes, attributes, message):
    inputs = [changes.get(index, each) for index, each in enumerate(operands(1, 3))]
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*attention(inputs, **attributes), CPU)


@pytest.mark.emulated
def test_a_prompt_of_any_length_is_one_launch():
    ours = session(attention(operands(1, 1))[0], CUDA)
    for length in (1, 5, 40):
        with emulator.measure() as measured:
            ours.run(None, attention(operands(1, length))[1])
        assert measured.kernel_launches == 1
