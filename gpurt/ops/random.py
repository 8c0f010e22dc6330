"""Random operators. Each run draws new values, and a `seed` makes the sequence the same in every session."""

import math
from collections.abc import Sequence

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Shape
from gpurt.dtypes import BOOL, FLOAT64, INT64, DType
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.options import next_seed
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along
from gpurt.prims.random import random_bits


def _unit_uniform(shape: Shape, dtype: DType, seed: float | None) -> Tensor:
    """Draws uniform values in [0, 1), in the dtype that `dtype` is computed in."""
    p.expect(dtype in dtypes.FLOATS, f"random numbers cannot be {dtypes.type_name(dtype)}")
    p.expect(all(extent >= 0 for extent in shape), f"the shape {dims.show(shape)} has a negative size")
    wide = dtypes.widened(dtype)
    digits = np.finfo(wide).nmant + 1
    if isinstance(seed, float):
        seed = int(np.float64(seed).view(np.uint64))
    bits = random_bits(shape, next_seed() if seed is None else seed % 2**64)
    return p.cast(p.elementwise("shift_right", bits, 64 - digits), wide) * 2.0**-digits


def _dtype_or_that_of(code: int | None, like: Tensor) -> DType:
    return like.dtype if code is None else dtypes.from_onnx(code)


def _uniform(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Tensor:
    fractions = _unit_uniform(shape, dtype, seed)
    values = p.cast(2 * (low / 2 + fractions * (high / 2 - low / 2)), dtype)  # the whole span may overflow
    if low >= high:
        return values
    with np.errstate(over="ignore"):  # rounding may reach `high`, which is left out
        return p.minimum(values, p.literal(np.nextafter(dtype.type(high), dtype.type(low))))


def _normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Tensor:
    """Draws normal values by the Box-Muller transform."""
    pairs = _unit_uniform((2, *shape), dtype, seed)
    size, turn = p.select(pairs, 0, 0), p.select(pairs, 0, 1)
    return p.cast(p.sqrt(-2 * p.log(1 - size)) * p.elementwise("cos", turn * math.tau) * scale + mean, dtype)


@operator("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return _uniform(tuple(shape), dtypes.from_onnx(dtype), low, high, seed)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return _uniform(x.shape, _dtype_or_that_of(dtype, x), low, high, seed)


@operator("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _normal(tuple(shape), dtypes.from_onnx(dtype), mean, scale, seed)


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    return _normal(x.shape, _dtype_or_that_of(dtype, x), mean, scale, seed)


@operator("Bernoulli", since=15)
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    draws = _unit_uniform(chances.shape, chances.dtype, seed)
    return p.cast(draws < p.widen(chances), _dtype_or_that_of(dtype, chances))


@operator("Multinomial", since=7)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Tensor:
    """Samples classes from logits, by a binary search of each row's cumulative probabilities."""
    p.expect_rank("the input", logits, 2)
    p.expect(dtypes.from_onnx(dtype) in dtypes.INDICES, "dtype must be int32 or int64")
    batch, classes = logits.shape
    p.expect(classes > 0, "there are no classes to choose from")
    logits = p.cast(logits, FLOAT64)
    sums = p.running_sum(p.exp(logits - p.reduce("max", logits, [1])))
    targets = _unit_uniform((batch, sample_size), FLOAT64, seed) * p.narrow(sums, 1, classes - 1, 1)
    chosen = p.full(targets.shape, 0, INT64)
    for bit in reversed(range((dims.upper_bound(classes) - 1).bit_length())):
        later = p.minimum(chosen + 2**bit, classes - 1)
        chosen = p.where(gather_along(sums, later - 1) <= targets, later, chosen)
    return p.cast(chosen, dtypes.from_onnx(dtype))


@operator("Dropout", since=7)
def dropout_with_numeric_mask(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return x, p.full(x.shape, 1, x.dtype)


@operator("Dropout", since=10)
def dropout_for_inference(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return x, p.full(x.shape, True, BOOL)


@operator("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    if training_mode is None or not p.known_value(p.reshape(training_mode, ())).item():
        return dropout_for_inference(x)
    share = 0.5 if ratio is None else float(p.known_value(p.reshape(ratio, ())).item())
    p.expect(0 <= share < 1, f"ratio must be at least 0 and less than 1, not {share}")
    kept = _unit_uniform(x.shape, x.dtype, seed) >= share
    return p.cast(p.widen(x) * p.cast(kept, dtypes.widened(x.dtype)) / (1 - share), x.dtype), kept


@operator("BiasDropout", domain=MICROSOFT, allows_unknown_attributes=True)
def bias_dropout(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    y, kept = dropout(x + p.broadcast(bias, x.shape), ratio, training_mode, seed=seed)
    return (y if residual is None else y + p.broadcast(residual, x.shape)), kept
