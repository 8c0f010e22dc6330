"""Tests of fusions assert that steps of these names are absent, which proves nothing once a name changes."""

import re

import numpy as np
import pytest

from tests.spatial.networks import lowered
from tests.support import CPU, parse_model, session

FEEDS = {"x": np.ones((4, 40), np.float32), "indices": np.array([0, 2, 1]), "flags": np.ones(4, bool)}


@pytest.mark.parametrize(
    ("nodes", "cpu_step", "kernel"),
    [
        ("y = Softmax(x)", "softmax", "softmax"),
        ("y = ReduceSum(x, last)", "sum", "reduce_rows"),
        ("y = Erf(x)", "erf", "map"),
        ("y = Tanh(x)", "tanh", "map"),
        ("y = Neg(x)", "negate", "map"),
        ("y = And(flags, flags)", "and", "map"),
        ("y = Concat<axis=1>(x, x)", "concat", "concat"),
        ("y = Gather(x, indices)", "gather", "gather"),
        ("copies = Expand(x, twice)  y = Reshape(copies, last)", "broadcast", "map"),
        ("size = Size(x)  y = Range(zero, size, one)", "iota", "map"),
    ],
)
def test_an_unfused_operator_has_the_name_that_other_tests_rule_out(nodes, cpu_step, kernel):
    model = parse_model(f"""g (float[rows, 40] x, int64[3] indices, bool[4] flags) => (y)
        <int64[1] last = {{-1}}, int64[3] twice = {{2, 1, 1}}, int64 zero = {{0}}, int64 one = {{1}}>
        {{ {nodes} }}""")
    ours = session(model, CPU)
    for rows in (5, 4):  # the second plan is for any size, so it cannot fold a Range
        ours.run(None, FEEDS | {"x": np.ones((rows, 40), np.float32)})
    assert cpu_step in [re.match(r"\w+", step)[0] for step in ours.explain().plans[0].steps]
    assert kernel in [step.name for step in lowered(model, FEEDS).steps]
