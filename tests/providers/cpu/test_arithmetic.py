"""numpy's shortcuts, against exact arithmetic."""

import math

import numpy as np
import pytest

from gpurt.prims.attention.kv_quantization import dequantize_kv_array
from tests.support import CPU, run, single_node

WIDE = np.logspace(-30, 38, 500)
POINTS = np.concatenate([np.linspace(-12, 12, 20_001), WIDE, -WIDE]).astype(np.float32)
EXACT = POINTS.astype(np.float64)


def computed(op_type, **attributes):
    return run(*single_node(op_type, POINTS, **attributes), CPU)[0]


def test_erf_is_within_two_units_everywhere():
    np.testing.assert_allclose(computed("Erf"), [math.erf(x) for x in EXACT], rtol=2.4e-7)


@pytest.mark.parametrize(
    ("approximate", "curve"),
    [
        ("none", lambda x: math.erf(x / math.sqrt(2))),
        ("tanh", lambda x: math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ],
)
def test_gelu_is_within_two_units_of_its_argument(approximate, curve):
    exact = [x * (1 + curve(x)) / 2 for x in EXACT]
    assert (abs(computed("Gelu", approximate=approximate) - exact) <= 2.4e-7 * abs(EXACT)).all()


@pytest.mark.parametrize("is_finite", [True, False])
def test_a_cache_widens_every_half_exactly(is_finite):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)] if is_finite else halves
    assert dequantize_kv_array(halves, None).tobytes() == halves.astype(np.float32).tobytes()
