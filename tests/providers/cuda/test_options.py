"""CUDA's options, spelled as onnxruntime takes them."""

import numpy as np
import pytest

import gpurt
from tests.compiled.support import assert_is_the_layer, layer, options_with
from tests.support import CUDA


def session(config=None, **given):
    return gpurt.InferenceSession(layer().SerializeToString(), options_with(config), [(CUDA, given)])


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({"use_tf32": "TRUE"}, {}, "TRUE"),
        ({"ep.cuda.use_tf32": "1", "use_tf32": "0"}, {}, "1"),
        ({"ep.cudaexecutionprovider.use_tf32": "0", "ep.cuda.use_tf32": "1"}, {}, "0"),
        ({"ep.cuda.use_tf32": "1"}, {"use_tf32": "0"}, "0"),
    ],
)
def test_the_most_specific_spelling_wins(config, given, expected):
    options = session(config, **given).get_provider_options()
    assert options[CUDA]["use_tf32"] == expected and not options["CPUExecutionProvider"]


@pytest.mark.emulated
def test_the_short_prefix_names_the_device():
    assert session({"ep.cuda.device_id": 1}).get_provider_options()[CUDA]["device_id"] == "1"


@pytest.mark.parametrize("limit", ["0", "0x0", "0X40000000", str(2**64 - 1)])
def test_memory_limits_that_leave_room(limit):
    assert_is_the_layer(session(gpu_mem_limit=limit))


@pytest.mark.parametrize("key", ["ep.cuda.gpu_mem_limit", "ep.cuda.gpu_device_mem_limit"])
def test_a_limit_in_hex_holds(key):
    with pytest.raises(gpurt.Fail, match="gpu_mem_limit of 256"):
        assert_is_the_layer(session({key: "0x100"}))


@pytest.mark.parametrize("text", ["", "0x", "-1", "1_0", "\N{ARABIC-INDIC DIGIT ONE}", str(2**64)])
@pytest.mark.parametrize("name", ["gpu_mem_limit", "user_compute_stream"])
def test_a_malformed_number_is_named(name, text):
    with pytest.raises(gpurt.InvalidArgument, match=name):
        session(**{name: text})


@pytest.mark.parametrize("spell", [str, hex])
def test_a_run_follows_the_stream_of_a_config_entry(spell):
    import cupy

    stream, ones = cupy.cuda.Stream(non_blocking=True), np.ones((3, 64), np.float32)
    ours, x = session({"ep.cuda.user_compute_stream": spell(stream.ptr)}), cupy.asarray(ones * 0)
    for _ in range(3):
        (expected,) = ours.run(None, {"x": ones})
        ours.run(None, {"x": x})
    x.set(ones, stream)
    np.testing.assert_array_equal(ours.run(None, {"x": x})[0], expected)


def test_only_an_option_that_onnxruntime_lacks_too_draws_a_warning():
    with pytest.warns(UserWarning, match="'use_tf23' is unknown.* 'use_tf32'") as caught:
        session(use_tf23=1, cudnn_conv_algo_search="HEURISTIC", arena_extend_strategy="kSameAsRequested")
    assert len(caught) == 1
