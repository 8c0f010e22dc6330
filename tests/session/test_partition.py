"""Strings stay on the host, so a model with strings in the middle is shared between the two providers."""

import numpy as np
import pytest

import gpurt
from tests.support import CPU, CUDA, assert_same, oracle_session, parse_model, session

MODEL = parse_model("""g (int64[n] x, string[n] names)
    => (int64[n] early, int64[n] late, string[n] text, int64[n] x_again) {
    [first] early = Add(x, x)
    [spell] text = Cast<to=8>(early)
    [compare] same = Equal(text, names)
    [choose] late = Where(same, early, x)
    x_again = Identity(x)
}""")


def feeds(count):
    return {
        "x": np.arange(count),
        "names": np.array([str(2 * i if i % 2 else -1) for i in range(count)], object),
    }


def test_nodes_that_cuda_declines_run_on_the_cpu_with_a_reason():
    ours, oracle = gpurt.InferenceSession(MODEL.SerializeToString()), oracle_session(MODEL)
    for count in (4, 7, 7, 6, 0):
        assert_same(ours.run(None, feeds(count)), oracle.run(None, feeds(count)))
    assert_same(ours.run(["late"], feeds(5)), oracle.run(["late"], feeds(5)))
    explanation = ours.explain()
    placed = {each.name: each.provider for each in explanation.placements if each.name}
    assert placed == {"first": CUDA, "spell": CPU, "compare": CPU, "choose": CUDA}
    assert "declines Cast 'spell': 'text' is tensor(string), which stays on the host" in str(explanation)


def test_an_output_waits_while_a_later_group_reads_its_buffer():
    ours, inputs = gpurt.InferenceSession(MODEL.SerializeToString()), feeds(6)
    binding, state = ours.io_binding(), gpurt.OrtValue.ortvalue_from_numpy(inputs["x"], "cuda")
    binding.bind_ortvalue_input("x", state)
    binding.bind_cpu_input("names", inputs["names"])
    binding.bind_ortvalue_output("early", state)
    binding.bind_output("late")
    ours.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), oracle_session(MODEL).run(["early", "late"], inputs))


def test_cpu_fallback_can_be_forbidden():
    with pytest.raises(gpurt.Fail, match=r"Cast node 'spell' falls to the CPU.*tensor\(string\)"):
        session(MODEL, CUDA)
    with pytest.raises(gpurt.InvalidArgument, match="disable_cpu_ep_fallback"):
        session(MODEL, CPU, {"session.disable_cpu_ep_fallback": "1"})
