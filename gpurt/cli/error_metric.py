"""The error between two results, and the default tolerances."""

import argparse
import math
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType, NDArray

_MASKED = 1e4  # from this size on a value is likely a mask's, and says nothing of the others' scale


def add_tolerance_argument(parser: argparse.ArgumentParser) -> None:
    def positive(text: str) -> float:
        if not 0 <= (value := float(text)) < math.inf:
            raise ValueError(text)
        return value

    parser.add_argument(
        "--tolerance",
        type=positive,
        metavar="T",
        help="the largest relative error that agrees (default: 0.001, 0.06 in float16, 0.18 in bfloat16)",
    )


def tolerance_for(types: Iterable[DType]) -> float:
    """Returns the default tolerance: half the digits of the narrowest of these dtypes."""
    return max(
        [1e-3, *(2 * float(ml_dtypes.finfo(each).eps) ** 0.5 for each in types if each in dtypes.HALVES)]
    )


def dtypes_of(values: Iterable[Any]) -> set[DType]:
    tensors = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return {each.dtype for each in tensors if isinstance(each, np.ndarray)}


def error_between(actual: Any, expected: Any) -> float:
    """Returns the largest error relative to |expected| + RMS, or infinity for any other mismatch."""
    if isinstance(expected, Mapping):
        if not (isinstance(actual, Mapping) and actual.keys() == expected.keys()):
            return math.inf
        return error_between(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(expected, list):
        if not (isinstance(actual, list) and len(actual) == len(expected)):
            return math.inf
        return max(map(error_between, actual, expected), default=0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not any(kind in expected.dtype.name for kind in ("float", "complex")):
        return 0 if np.array_equal(actual, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide).ravel(), expected.astype(wide).ravel()
    is_finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    gaps, sizes = np.abs(actual[is_finite] - expected[is_finite]), np.abs(expected[is_finite])
    ordinary = sizes[sizes < _mask_threshold(expected[is_finite].real)]
    scales = sizes + (np.sqrt(np.square(ordinary).mean()) if ordinary.size else 0)
    return float((gaps / np.where(scales > 0, scales, 1)).max(initial=0))


def mean_error(actual: Any, expected: Any, least_fill: float = math.inf) -> float:
    """Returns the mean difference over the mean magnitude, or for integers, the share that differ.

    Unlike an RMS, it lets no few outliers hide what became of the other elements. Elements that reach
    `least_fill` in both tensors are a mask's, and are left out.
    """
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max((mean_error(*pair) for pair in zip(actual, expected, strict=True)), default=0)
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return error_between(actual, expected)
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype not in dtypes.FLOATS:
        return int(np.count_nonzero(actual != expected)) / max(expected.size, 1)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_masked = (np.abs(expected) >= least_fill) & (np.abs(actual) >= least_fill)
    is_masked &= np.sign(actual) == np.sign(expected)
    counts = ~is_masked & ~(np.isnan(actual) & np.isnan(expected))
    actual, expected = actual[counts], expected[counts]
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    sizes = np.abs(expected)
    return float(np.abs(actual - expected).sum() / (sizes[sizes < least_fill].sum() or max(sizes.size, 1)))


def _mask_threshold(values: NDArray) -> float:
    """Returns the magnitude from which a value counts as a mask's, and is left out of the RMS.

    Masks have one sign, so large values of both signs are the tensor's real scale.
    """
    positive, negative = values[values > 0], -values[values < 0]
    usual = min(np.median(positive), np.median(negative)) if positive.size and negative.size else 0
    return max(_MASKED, 100 * float(usual))


def error_for_json(error: float) -> float | None:
    """Returns the error, or None for infinity, which JSON cannot hold."""
    return error if math.isfinite(error) else None


def format_error(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "unequal"
