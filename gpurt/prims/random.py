"""Random bits from Philox 4x64-10, a counter-based generator, so that every provider draws the same ones."""

import math
from typing import Any

import numpy as np

from gpurt.dims import Shape
from gpurt.dtypes import UINT64, NDArray
from gpurt.prims.tape import apply, run_number
from gpurt.prims.tensor import Primitive, Tensor


def _random_bits_reference(number: NDArray, *, key: int, shape: tuple[int, ...]) -> Any:
    generator = np.random.Philox(key=key, counter=int(number) << 64)
    return generator.random_raw(math.prod(shape)).reshape(shape)


RANDOM_BITS = Primitive("random_bits", _random_bits_reference)


def random_bits(shape: Shape, key: int) -> Tensor:
    """Returns random uint64 values that depend only on the 64-bit `key` and the number of earlier draws."""
    return apply(RANDOM_BITS, [run_number()], (UINT64, shape), key=key, shape=shape)
