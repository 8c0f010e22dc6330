"""The narrow storage types, on all of their bit patterns and at every boundary between two of them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt import dtypes
from tests.support import CPU, CUDA, assert_same, make_model, run, session, single_node

E4M3, E5M2, E8M0 = map(np.dtype, ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"))
INT4 = np.dtype("int4")
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def on_both(types, *, quick=()):
    """Each case on CUDA is a kernel to compile, so plain runs take only the `quick` ones."""
    cases = []
    for dtype in sorted(types, key=str):
        marks = [] if dtype in quick else [pytest.mark.sweep]
        cases += [
            pytest.param(dtype, CPU, id=f"{dtype}-cpu"),
            pytest.param(dtype, CUDA, id=f"{dtype}-cuda", marks=marks),
        ]
    return pytest.mark.parametrize(("dtype", "provider"), cases)


def all_codes(dtype):
    return np.arange(2 ** dtypes.bit_width(dtype), dtype=np.uint8).view(dtype)


def cast(x, dtype, provider, **attributes):
    (y,) = run(*single_node("Cast", x, to=dtypes.to_onnx(np.dtype(dtype)), opset=28, **attributes), provider)
    assert y.dtype == dtype
    return y


def assert_identical(actual, expected):
    """The same numbers, NaNs in the same places, and zeros of the same sign."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def finite_magnitudes(dtype):
    values = all_codes(dtype).astype(np.float64)
    return np.unique(abs(values[np.isfinite(values)]))


def rounded(x, dtype, saturate):
    """The tables in Cast's specification, by a search among the type's values."""
    grid = finite_magnitudes(dtype)
    largest = grid[-1]
    grid = np.append(grid, 2 * largest - grid[-2])
    with np.errstate(invalid="ignore"):
        x = x.astype(np.float64)
    above = np.searchsorted(grid, abs(x)).clip(1, len(grid) - 1)
    middle = (grid[above - 1] + grid[above]) / 2
    y = grid[above - ((abs(x) < middle) | ((abs(x) == middle) & (above % 2 == 1)))]
    if saturate or dtype not in dtypes.FLOAT8S:
        y = np.minimum(y, largest)
    y = np.copysign(np.where(y > largest, np.inf if dtype == E5M2 else np.nan, y), x)
    return np.where(np.isnan(x), np.nan, y + 0.0 if dtype.name.endswith("uz") else y)


def around(points, dtype):
    points = points.astype(dtype)
    return np.concatenate([np.nextafter(points, 0), points, np.nextafter(points, np.inf)])


@on_both(dtypes.NARROW, quick=[E5M2])
def test_every_bit_pattern_widens_exactly(dtype, provider):
    codes = all_codes(dtype)
    assert_identical(cast(codes, np.float32, provider), codes.astype(np.float32))


@on_both(dtypes.NARROW_FLOATS - {E8M0}, quick=[E4M3])
def test_every_float16_rounds_as_specified(dtype, provider):
    x = HALVES if dtype in dtypes.FLOAT8S else HALVES[~np.isnan(HALVES)]
    for saturate in (0, 1) if dtype in dtypes.FLOAT8S else (0,):
        assert_identical(cast(x, dtype, provider, saturate=saturate), rounded(x, dtype, saturate))


@on_both(dtypes.NARROW_FLOATS - {E8M0})
def test_float64_rounds_once(dtype, provider):
    grid = finite_magnitudes(dtype)
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    x = np.concatenate([around((grid[1:] + grid[:-1]) / 2, np.float64), [5e-324, 1e-60, 1e300, np.inf]])
    x = np.concatenate([x, -x])
    assert_identical(cast(x, dtype, provider, saturate=0), rounded(x, dtype, saturate=False))


@on_both([np.dtype(np.float32), np.dtype(np.float64)])
@pytest.mark.parametrize(("round_mode", "saturate"), [("up", 1), ("down", 1), ("nearest", 0)])
def test_e8m0_rounds_in_the_mode_asked_for(dtype, provider, round_mode, saturate):
    powers = 2.0 ** np.arange(-127, 128)
    x = np.concatenate([around(powers, dtype), around(1.5 * powers, dtype), [0, 1e-44, np.inf, np.nan]])
    x = x.astype(dtype)
    thresholds = {"up": powers[:-1], "down": powers[1:], "nearest": 1.5 * powers[:-1]}[round_mode]
    codes = np.searchsorted(thresholds, x, "left" if round_mode == "up" else "right")
    is_nan = np.isnan(x) if saturate else ~((x >= powers[0]) & (x <= powers[-1]))
    y = cast(x, E8M0, provider, saturate=saturate, round_mode=round_mode)
    np.testing.assert_array_equal(y.view(np.uint8), np.where(is_nan, 255, codes))


@on_both(dtypes.NARROW_INTEGERS)
def test_small_integers_wrap_and_truncate(dtype, provider):
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    whole = np.concatenate([np.arange(-40, 40), [2**53 + 1, -(2**62) - 3]])
    np.testing.assert_array_equal(
        cast(whole, dtype, provider).astype(int), (whole - low) % (high - low + 1) + low
    )
    real = HALVES[(low - 1 < HALVES) & (high + 1 > HALVES)]
    np.testing.assert_array_equal(cast(real, dtype, provider).astype(int), np.trunc(real))


def test_a_wide_integer_rounds_once_to_bfloat16(provider):
    tie = 2**40 + 2**32
    y = cast(np.array([tie + 1, tie, tie - 1, -tie - 1, 2**63 - 1]), ml_dtypes.bfloat16, provider)
    assert_identical(y, np.array([2**40 + 2**33, 2**40, 2**40, -(2**40) - 2**33, 2.0**63]))


@on_both([E5M2, INT4, E8M0], quick=[E5M2])
def test_narrow_values_move_untouched(dtype, provider):
    x = all_codes(dtype).reshape(4, -1)
    feeds = {"x": x, "mask": np.arange(8) % 3 == 0, "rows": np.array([3, -1, 0])}
    nodes = [
        helper.make_node("Concat", ["x", "weight"], ["joined"], axis=0),
        helper.make_node("Transpose", ["joined"], ["turned"]),
        helper.make_node("Where", ["mask", "turned", "fill"], ["chosen"]),
        helper.make_node("Gather", ["chosen", "rows"], ["y"]),
    ]
    constants = {"weight": x[::-1], "fill": x[-1, -2]}
    (y,) = run(make_model(nodes, feeds, ["y"], constants, opset=25), feeds, provider)
    bits = x.view(np.uint8)
    expected = np.where(feeds["mask"], np.concatenate([bits, bits[::-1]]).T, bits[-1, -2])[feeds["rows"]]
    assert y.dtype == dtype
    assert_same([y.view(np.uint8)], [expected])


@on_both([INT4])
def test_binding_keeps_narrow_values_on_the_device(dtype, provider, device):
    x = all_codes(dtype)
    runner = session(single_node("Cast", x, to=dtypes.to_onnx(E4M3))[0], provider)
    binding = runner.io_binding()
    binding.bind_ortvalue_input("x0", gpurt.OrtValue.ortvalue_from_numpy(x, device))
    binding.bind_output("y0", device)
    runner.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert (y.device_name(), y.data_type()) == (device, "tensor(float8e4m3fn)")
    assert_identical(y.numpy(), np.array([*range(8), *range(-8, 0)]))


@pytest.mark.parametrize(("source", "target"), [("uint16", "float16"), ("int4", "float4_e2m1fn")])
def test_bit_cast_keeps_every_bit(provider, source, target):
    x = HALVES.view(source) if source == "uint16" else all_codes(np.dtype(source))
    (y,) = run(*single_node("BitCast", x[::-1], to=dtypes.to_onnx(np.dtype(target)), opset=26), provider)
    assert (y.dtype, y.tobytes()) == (target, x[::-1].tobytes())


def test_bit_cast_refuses_another_width():
    with pytest.raises(gpurt.errors.InvalidArgument, match="differ in width"):
        run(*single_node("BitCast", all_codes(INT4), to=dtypes.to_onnx(dtypes.UINT8), opset=26), CPU)
