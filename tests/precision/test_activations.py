"""The device's own float32 GELU and sigmoid, against float64."""

import math

import numpy as np
import pytest

from tests.support import CUDA, run, single_node

ULP = 2.0**-23
X = np.float32([*np.linspace(-12, 12, 4001), *np.geomspace(1e-30, 1e30, 61), -85, -1e30])


@pytest.mark.parametrize(
    ("op_type", "exact", "floor"),
    [
        ("Gelu", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2, ULP / 2),
        ("Sigmoid", lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))), 0),
    ],
)
def test_it_is_within_a_few_roundings(op_type, exact, floor):
    x = np.float32([*X, np.inf, np.nan])
    (y,) = run(*single_node(op_type, x), CUDA)
    np.testing.assert_allclose(y, [exact(float(each)) for each in x], rtol=3 * ULP, atol=floor)
