"""Helpers that the `ai.onnx.ml` operators share, for registration, inputs and list attributes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, FLOAT64, INT64, STRING, NDArray
from gpurt.ops.registry import Function, operator
from gpurt.prims import Tensor

Floats: TypeAlias = Sequence[float]
Ints: TypeAlias = Sequence[int]
Strings: TypeAlias = Sequence[str]


def ml_operator(name: str, *, since: int = 1) -> Callable[[Function], Function]:
    """Registers a function as a host-only operator of the `ai.onnx.ml` domain."""
    return operator(name, since=since, domain="ai.onnx.ml", host_only=True)


def as_rows(x: Tensor) -> Tensor:
    """Returns the input as float64 [rows, features]. A vector is one row."""
    p.expect_type("the input", x, dtypes.NUMBERS)
    p.expect_rank("the input", x, 1, 2)
    return p.cast(x if x.rank == 2 else p.unsqueeze(x, 0), FLOAT64)


def one_list(name: str, *spellings: Sequence[Any] | NDArray | None) -> NDArray:
    """Returns, as an array, the one list that is given among alternative attributes of different types."""
    given = [each for each in spellings if each is not None and len(np.atleast_1d(each))]
    p.expect(len(given) == 1, f"{name} must be given in exactly one attribute, not in {len(given)}")
    (values,) = given
    if isinstance(values, np.ndarray):
        return values.ravel()
    return np.array(values, {int: INT64, float: FLOAT32, str: STRING}[type(values[0])])


def as_matrix(name: str, values: Floats, rows: int) -> NDArray:
    """Reshapes a flat list attribute to a float64 matrix with this many rows."""
    p.expect(rows > 0 and values and len(values) % rows == 0, f"{len(values)} {name} do not fill {rows} rows")
    return np.array(values, FLOAT64).reshape(rows, -1)


def affine(x: Tensor, weights: NDArray, biases: Floats = ()) -> Tensor:
    """Returns `x @ weights.T + biases`."""
    p.expect(len(biases) in (0, 1, len(weights)), f"there are {len(biases)} biases for {len(weights)} scores")
    scores = p.matmul(x, p.literal(weights.T))
    return scores + p.literal(biases, FLOAT64) if biases else scores
