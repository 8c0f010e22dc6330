"""Attention reads keys and values that repeat along the batch only once."""

import numpy as np
import pytest

from tests.support import CPU, CUDA, assert_same, oracle_session, parse_model, session

MODEL = """g (float[e, 4, s, 8] q, float[b, 2, t, 8] k, float[b, 2, t, 8] v, float[w, x, y, t] mask)
        => (float[e, 4, s, 8] out)
        <int64[1] one = {1}, int64[5] copies = {1, 3, 1, 1, 1}, int64[1] any = {-1}> {
    inner = Shape<start = 1>(k)
    merged = Concat<axis = 0>(any, inner)
    k1 = Unsqueeze(k, one)  k2 = Expand(k1, copies)  keys = Reshape(k2, merged)
    v1 = Unsqueeze(v, one)  v2 = Expand(v1, copies)  values = Reshape(v2, merged)
    out = Attention(q, keys, values, mask)
}"""


@pytest.mark.parametrize(
    "provider", [CPU, pytest.param(CUDA, marks=[pytest.mark.emulated, pytest.mark.sweep])]
)
@pytest.mark.parametrize(("batch", "width"), [(1, 1), (2, 1), (2, 5)])
def test_every_broadcast_of_a_mask(provider, batch, width):
    model, random = parse_model(MODEL, opset=23), np.random.default_rng(0)
    ours, oracle = session(model, provider), oracle_session(model)
    for leading in [(1, 1), (1, 4), (3 * batch, 1), (3 * batch, 4)]:
        shapes = {"q": (3 * batch, 4, width, 8), "k": (batch, 2, 7, 8), "mask": (*leading, width, 7)}
        feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        feeds["v"] = random.standard_normal(shapes["k"], np.float32)
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)
    if provider == CPU:
        steps = [step for plan in ours.explain().plans for step in plan.steps if "dense_attention" in step]
        assert steps and all(", 12, 8]" in step for step in steps)  # three entries' heads together
