"""4-bit weights that index a codebook, such as NF4's, instead of having a scale and a zero point."""

from gpurt.dtypes import FLOAT32, INT32
from gpurt.prims.gemm import unpack_bits
from gpurt.prims.generic import gather
from gpurt.prims.pointwise import cast
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import broadcast, flip, narrow, reshape, unsqueeze

CODEBOOK_SIZE = 16


def _dequantize_by_gather(
    packed: Tensor, scales: Tensor, levels: Tensor, *, count: int, block_size: int
) -> Tensor:
    pairs = flip(unpack_bits(unsqueeze(packed, 1), 4, 2), 1)
    values = gather(levels, cast(narrow(reshape(pairs, (pairs.size,)), 0, 0, count), INT32))
    spread = broadcast(unsqueeze(cast(scales, FLOAT32), 1), (scales.size, block_size))
    return cast(values * narrow(reshape(spread, (spread.size,)), 0, 0, count), scales.dtype)


DEQUANTIZE_CODEBOOK = Primitive("dequantize_codebook", None, decomposition=_dequantize_by_gather)


def dequantize_codebook(
    packed: Tensor, scales: Tensor, levels: Tensor, count: int, block_size: int
) -> Tensor:
    """Returns the vector of `levels[index] * scale`, in the scales' dtype. A byte's high nibble is first.

    A backend with a kernel for it keeps the weights packed, and expands them on each run.
    """
    inputs, result = [packed, scales, levels], (scales.dtype, (count,))
    return record(DEQUANTIZE_CODEBOOK, inputs, [result], count=count, block_size=block_size)[0]
