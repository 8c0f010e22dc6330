"""Operators that prepare numeric features."""

import math

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, FLOAT64
from gpurt.ops.ml.arguments import Floats, Ints, ml_operator
from gpurt.prims import Tensor


def _as_float64(x: Tensor) -> Tensor:
    p.expect_type("the input", x, dtypes.NUMBERS)
    return p.cast(x, FLOAT64)


def _per_feature(name: str, values: Floats, x: Tensor) -> Tensor:
    """Returns a list attribute as a constant: one value for all features of `x`, or one for each."""
    if len(values) == 1:
        return p.literal(values[0], x.dtype)
    p.expect(
        x.rank > 0 and len(values) == x.shape[-1],
        f"{name} has {len(values)} values for an input of shape {dims.show(x.shape)}",
    )
    return p.literal(values, x.dtype)


@ml_operator("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    indices = p.reshape(p.require(indices, indices >= 0, "an index is negative"), [indices.size])
    # onnxruntime makes a row of a vector, and converters rely on it.
    return p.gather(p.unsqueeze(x, 0) if x.rank == 1 else x, indices, -1)


@ml_operator("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return p.cast(_as_float64(x) > threshold, x.dtype)


@ml_operator("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Ints) -> Tensor:
    """Concatenates the inputs' features, each input cropped or zero-padded to its stated width."""
    p.expect(
        len(inputs) == len(inputdimensions) and min(inputdimensions, default=-1) >= 0,
        f"inputdimensions must have a width for each of {len(inputs)} inputs",
    )
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        count, length = (x.shape[0], dims.product(x.shape[1:])) if x.rank > 1 else (1, x.size)
        rows, kept = p.reshape(p.cast(_as_float64(x), FLOAT32), (count, length)), min(length, width)
        parts += [p.narrow(rows, 1, 0, kept), p.full((count, width - kept), 0, FLOAT32)]
    return p.concat(parts, 1)


@ml_operator("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    p.expect_type("the input", x, dtypes.NUMBERS)
    if x.dtype in dtypes.FLOATS:
        name, imputed, replaced = "imputed_value_floats", imputed_value_floats, replaced_value_float
    else:
        name, imputed, replaced = "imputed_value_int64s", imputed_value_int64s, replaced_value_int64
    is_missing = ~p.equal(x, x) if math.isnan(replaced) else p.equal(x, replaced)
    return p.where(is_missing, _per_feature(name, imputed, x), x)


@ml_operator("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    p.expect(norm in ("MAX", "L1", "L2"), f"norm must be MAX, L1 or L2, not {norm!r}")
    p.expect_rank("the input", x, 1, 2)
    x = _as_float64(x)
    if norm == "L2":
        divisor = p.sqrt(p.reduce("sum", x * x, [-1]))
    else:
        divisor = p.reduce("max", x, [-1]) if norm == "MAX" else p.reduce("sum", abs(x), [-1])
    return p.cast(p.where(p.equal(divisor, 0), x, x / divisor), FLOAT32)


@ml_operator("Scaler")
def scaler(x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Tensor:
    # float32 rounds after each step as it did in training, since a tree's threshold may lie in between.
    x = x if x.dtype == FLOAT32 else _as_float64(x)
    return p.cast((x - _per_feature("offset", offset, x)) * _per_feature("scale", scale, x), FLOAT32)
