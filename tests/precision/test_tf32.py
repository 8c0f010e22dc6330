"""`use_tf32`, and how compiled models record the precision options."""

import numpy as np
import pytest

import gpurt
from gpurt import errors
from tests.support import CUDA, present_architecture, single_node

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 256, 256), np.float32)
MODEL, FEEDS = single_node("MatMul", A, B, constant=(1,))


def error_of(source, options):
    (y,) = gpurt.InferenceSession(source, providers=[(CUDA, options)]).run(None, FEEDS)
    return np.abs(y - A.astype(np.float64) @ B).max()


def compiled(options):
    settings = gpurt.SessionOptions()
    settings.add_provider_for_devices([gpurt.get_virtual_device(present_architecture())], options)
    compiler = gpurt.ModelCompiler(settings, MODEL.SerializeToString(), embed_compiled_data_into_model=True)
    return compiler.compile_to_bytes()


def is_tf32(error):
    assert error < 2e-4 or 2e-3 < error < 5e-2
    return error > 2e-3


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, False), ({"use_tf32": "0"}, False), ({"use_tf32": "1"}, True), ({"use_tf32": True}, True)],
)
def test_tf32_is_used_only_when_asked_for(options, expected):
    assert is_tf32(error_of(MODEL.SerializeToString(), options)) == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_types_do_not_change(dtype):
    model, feeds = single_node("MatMul", A.astype(dtype), B.astype(dtype))
    plain, asked = (
        gpurt.InferenceSession(model.SerializeToString(), providers=[(CUDA, options)]).run(None, feeds)
        for options in ({}, {"use_tf32": "1"})
    )
    np.testing.assert_array_equal(asked, plain)


def test_a_value_that_is_not_a_switch_is_refused():
    with pytest.raises(errors.InvalidArgument, match="use_tf32 must be '1' or '0', not 'yes'"):
        error_of(MODEL.SerializeToString(), {"use_tf32": "yes"})


@pytest.mark.sweep
@pytest.mark.parametrize(("recorded", "opposite"), ["10", "01"])
def test_a_session_follows_its_payload_or_fails(recorded, opposite):
    model = compiled({"use_tf32": recorded})
    assert is_tf32(error_of(model, {})) == is_tf32(error_of(model, {"use_tf32": recorded})) == int(recorded)
    with pytest.raises(errors.Fail, match=f"use_tf32 is '{opposite}', but the model was compiled with"):
        error_of(model, {"use_tf32": opposite})
