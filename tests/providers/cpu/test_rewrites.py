"""The passes that the numpy provider folds into convolutions, or merges."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support import CPU, assert_same, oracle_session, parse_model, session

NORM = "BatchNormalization(c, k, k, k, positive)"
CASES = {
    "a batch norm": (f"c = Conv(x, w) y = {NORM}", ["convolve"]),
    "a bias and a batch norm": (f"c = Conv(x, w, k) y = {NORM}", ["convolve"]),
    "operands in either order": ("c = Conv(x, w) a = Add(channel, c) y = Mul(channel, a)", ["convolve"]),
    "one number": ("c = Conv(x, w, k) a = Mul(c, six) y = Add(a, six)", ["convolve"]),
    "a transposed bias": ("c = ConvTranspose(x, w) y = Add(c, channel)", ["convolve"]),
    "a transposed scale": ("c = ConvTranspose(x, w) y = Mul(c, channel)", ["convolve", "multiply"]),
    "read again": ("c = Conv(x, w) a = Mul(c, channel) y = Sub(a, c)", ["convolve", "multiply", "subtract"]),
    "a constant for each column": ("c = Conv(x, w) y = Add(c, k)", ["convolve", "add"]),
    "a constant that adds an axis": ("c = Conv(x, w) y = Add(c, deep)", ["convolve", "add"]),
    "an extreme scale": ("c = Conv(x, w) y = Mul(c, huge)", ["convolve", "multiply"]),
    "exact sums": ("c = Conv(x, whole) y = Mul(c, channel)", ["convolve", "multiply"]),
    "a clip": ("y = Clip(x, zero, six)", ["clip"]),
    "crossed bounds": ("y = Clip(x, six, zero)", ["clip"]),
    "half a clip": ("r = Relu(x) m = Min(r, six) y = Add(m, r)", ["maximum", "minimum", "add"]),
}  # fmt: skip


@pytest.mark.parametrize(("body", "steps"), CASES.values(), ids=CASES)
def test_what_is_folded(body, steps):
    random = np.random.default_rng(0)
    shapes = {"w": (4, 4, 3, 3), "k": (4,), "channel": (4, 1, 1), "deep": (1, 1, 4, 1, 1)}
    constants = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    constants |= {
        "positive": [1, 2, 3, 4],
        "whole": np.rint(constants["w"]),
        "zero": 0,
        "six": 6,
        "huge": 1e30,
    }
    model = parse_model(f"g (float[2, 4, 5, 6] x) => (y) {{ {body} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in constants.items()
    )
    ours, feeds = session(model, CPU), {"x": 4 * random.standard_normal((2, 4, 5, 6), np.float32)}
    assert_same(ours.run(None, feeds), oracle_session(model).run(None, feeds), rtol=1e-4, atol=1e-4)
    names = [step.split("(")[0] for step in ours.explain().plans[0].steps]
    assert [name for name in names if name != "reshape"] == steps
