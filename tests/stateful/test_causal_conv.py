"""CausalConvWithState, against onnxruntime. ONNX's cases cover the standard operator's spelling."""

import ml_dtypes
import numpy as np
import pytest

import gpurt
from gpurt.prims.notes import NoteKind
from tests.stateful.support import CarriedState, as_type, contrib, normal, on_both_providers
from tests.support import (
    CPU,
    assert_matches_onnxruntime,
    assert_same,
    note_kinds,
    oracle_session,
    run,
    session,
)

CHANNELS = 6


def conv(*inputs, **attributes):
    return contrib("CausalConvWithState", *inputs, outputs=2, **attributes)


def expected(*inputs, **attributes):
    model, feeds = conv(*inputs, **attributes)
    return oracle_session(model).run(None, feeds)


@pytest.mark.parametrize("activation", ["none", "silu", "swish"])
@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (4, 1), (3, 7)])
@pytest.mark.parametrize("has_past", [False, True])
def test_many_shapes_in_one_session(provider, activation, taps, dilation, has_past):
    weight, bias = normal(CHANNELS, 1, taps), normal(CHANNELS) if has_past else None

    def case(batch, length):
        past = normal(batch, CHANNELS, (taps - 1) * dilation) if has_past else None
        x = normal(batch, CHANNELS, length)
        return conv(x, weight, bias, past, constant=[1, 2], activation=activation, dilation=dilation)

    model, _ = case(1, 1)
    ours, oracle = session(model, provider), oracle_session(model)
    for shape in [(1, 1), (2, 2), (3, 37), (3, 33), (2, 9)]:
        _, feeds = case(*shape)
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)


@pytest.mark.parametrize("channel_axes", [(6,), (2, 3)])
def test_channels_last(provider, channel_axes):
    inputs = normal(2, 5, *channel_axes), normal(6, 1, 3), normal(6), normal(2, 2, *channel_axes)
    assert_matches_onnxruntime(*conv(*inputs, channels_last=1), provider, atol=1e-5)


def test_a_longer_state_in_the_other_layout(provider):
    x, weight, past = normal(2, CHANNELS, 3), normal(CHANNELS, 1, 3), normal(2, CHANNELS, 5)
    attributes = {"channels_last": 1, "state_channels_last": 0, "state_length": 5}
    y, _ = expected(x, weight, None, past[..., 3:])
    present = np.concatenate([past, x], 2)[..., 3:]
    assert_same(run(*conv(x.mT, weight, None, past, **attributes), provider), [y.mT, present], atol=1e-5)


@pytest.mark.parametrize("length", [1, 3, 5])
def test_a_window_holds_the_state_after_each_of_the_last_positions(provider, length):
    x, weight, past = normal(2, CHANNELS, length), normal(CHANNELS, 1, 3), normal(3, 2, CHANNELS, 2)
    states = [expected(x[..., :end], weight, None, past[-1])[1] for end in range(1, length + 1)]
    window = np.stack([np.zeros_like(past[0])] * 3 + states)[-3:]
    wanted = [expected(x, weight, None, past[-1])[0], window]
    assert_same(run(*conv(x, weight, None, past, state_window=3), provider), wanted, atol=1e-5)


@on_both_providers
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_rounded_once(provider, dtype):
    inputs = as_type([normal(2, CHANNELS, 9), normal(CHANNELS, 1, 4), normal(CHANNELS), None], dtype)
    wanted = as_type(expected(*as_type(inputs, np.float32), activation="silu"), dtype)
    assert_same(run(*conv(*inputs, activation="silu"), provider), wanted, rtol=ml_dtypes.finfo(dtype).eps)


def test_a_shared_buffer_advances_in_place_once_a_run(provider):
    x, weight, past = normal(2, CHANNELS, 40), normal(CHANNELS, 1, 4), normal(2, CHANNELS, 9)
    ours = session(conv(x, weight, None, past, constant=[1], dilation=3)[0], provider)
    state = CarriedState(ours, "x3", past)
    pieces = [state.run({"x0": piece}) for piece in np.split(x, [1, 2, 3, 4, 6, 6, 30, 38], 2)]
    wanted = expected(x, weight, None, past, dilation=3)
    assert_same([np.concatenate(pieces, 2), state.buffer.numpy()], wanted, atol=1e-5)
    assert NoteKind.NOT_IN_PLACE not in note_kinds(ours)


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(1, 4, 3), (5, 1, 2)], {}, "the weight has shape"),
        ([(1, 4, 3), (4, 1, 0)], {}, "must be positive"),
        ([(1, 4, 3), (4, 1, 2), (3,)], {}, "the bias has shape"),
        ([(1, 4, 3), (4, 1, 2), (4,), (1, 4, 2)], {}, "the past state has shape"),
        ([(4, 3), (4, 1, 2)], {}, "the input has shape"),
        ([(1, 4, 3), (4, 1, 2)], {"dilation": 0}, "must be positive"),
        ([(1, 4, 3), (4, 1, 2)], {"activation": "relu"}, "activation must be"),
        ([(1, 4, 3), (4, 1, 3)], {"state_length": 1}, "state_length must be at least 2"),
        ([(1, 4, 3), (4, 1, 2)], {"state_window": 9}, "state_window must be"),
    ],
)
def test_bad_nodes(shapes, attributes, message):
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*conv(*(normal(*shape) for shape in shapes), **attributes), CPU)
