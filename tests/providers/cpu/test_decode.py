"""The fast paths of numpy attention for one new token of each sequence, against float64 arithmetic."""

import pytest

from tests.support import CPU
from tests.support.attention_cases import BOTH, FLOAT16, LAYOUTS, make_case

FEATURES = {
    "growing": {},
    "in place": {"capacity": 50, "shared": BOTH, "pairs": 32},
    "keys in place": {"capacity": 50, "shared": ("key",), "pairs": 8, "rotary_interleaved": 1},
    "a window": {"capacity": 50, "shared": BOTH, "local_window_size": 20, "norms": True},
    "large groups": {"capacity": 50, "shared": BOTH, "heads": (10, 2)},
    "float16": {"capacity": 50, "shared": BOTH, "dtype": FLOAT16},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("held", [[37, 37, 37], [37, 1, 12]], ids=["equal", "unequal"])
@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_a_batch(features, held, layout):
    make_case(held, layout=layout, **features).verify(CPU)
