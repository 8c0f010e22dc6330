"""The numpy provider holds half-precision values in float32, and rounds only where it must."""

import ml_dtypes
import numpy as np
import pytest

from gpurt.prims.half_casts import cast_array, round_array
from tests.support import CPU, parse_model, run, session

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
FINITE = EVERY_HALF[np.isfinite(EVERY_HALF)]
halves = pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)], ids=["fp16", "bf16"]
)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def ties_and_neighbours():
    """Every finite float16, every midpoint of two, and the float32 values on either side of those."""
    ordered = np.sort(FINITE.astype(np.float32))
    points = np.concatenate([ordered, (ordered[1:] + ordered[:-1]) / 2, np.float32([1e-45, -1e-30, 65519])])
    return np.stack([points, np.nextafter(points, np.float32(1e9)), np.nextafter(points, np.float32(-1e9))])


@pytest.mark.parametrize("x", [EVERY_HALF, FINITE, FINITE.reshape(-1, 4).T], ids=["all", "finite", "strided"])
def test_widening_is_numpys(x):
    assert_same_bits(cast_array(x, np.dtype(np.float32)), x.astype(np.float32))


@pytest.mark.parametrize("special", [0, 65520, -1e30, np.inf, np.nan])
def test_narrowing_and_rounding_are_numpys(special):
    x = ties_and_neighbours().T
    x[5] = special
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
        assert_same_bits(cast_array(x, expected.dtype), expected)
        assert_same_bits(round_array(x, precision=expected.dtype), expected.astype(np.float32))


@halves
def test_a_cast_rounds_but_arithmetic_does_not(name, dtype):
    model = parse_model(f"""g (float[N] x, {name}[N] big) => (float[N] y) {{
        half = Cast<to = {10 if dtype is np.float16 else 16}>(x)
        more = Add(half, big)
        less = Sub(more, big)
        y = Cast<to = 1>(less)
    }}""")
    x = np.random.default_rng(0).uniform(1, 2, 10_000).astype(np.float32)
    (y,) = run(model, {"x": x, "big": np.full(x.shape, 1024, dtype)}, CPU)
    np.testing.assert_array_equal(y, x.astype(dtype).astype(np.float32))


@halves
def test_a_value_equals_its_own_rounding(name, dtype):
    """Converters put casts around operators such as TopK, whose result is then compared with its input."""
    model = parse_model(f"""g ({name}[N] x) => (bool[N] y) {{
        square = Mul(x, x)
        wide = Cast<to = 1>(square)
        back = Cast<to = {10 if dtype is np.float16 else 16}>(wide)
        y = Equal(square, back)
    }}""")
    assert run(model, {"x": np.linspace(1, 2, 99).astype(dtype)}, CPU)[0].all()


@halves
def test_layers_convert_only_the_input_and_the_output(name, dtype):
    numbers = ", ".join(["15360"] * 4)
    model = parse_model(f"""g ({name}[3, 4] x) => ({name}[4, 6] y)
        <{name}[4] b = {{{numbers}}}, {name}[4, 4] w = {{{", ".join([numbers] * 4)}}}> {{
        product = MatMul(x, w)
        shifted = Add(product, b)
        normed = LayerNormalization(shifted, b, b)
        joined = Concat<axis = 0>(normed, shifted)
        turned = Transpose(joined)
        y = Relu(turned)
    }}""")
    opened = session(model, CPU)
    opened.run(None, {"x": np.ones((3, 4), dtype)})
    steps = [line for line in str(opened.explain()).splitlines() if f"{name}[" in line and "->" in line]
    assert [line.split("(")[0].split()[-1] for line in steps] == ["cast", "cast", "reshape"]
