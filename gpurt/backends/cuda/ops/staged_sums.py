"""Keeps `x @ weights * 0.01` in range in the kernels that round their sums to float16 before the epilogue.

They multiply each sum by a power of two first, which the epilogue undoes in float32.
"""

import math
from collections.abc import Sequence

from gpurt import prims
from gpurt.dtypes import FLOAT16, FLOAT32
from gpurt.plan.excess_precision import GEMMS
from gpurt.plan.fusion import Chain, is_immediate
from gpurt.plan.rewrites.matching import kind_of
from gpurt.prims import Tensor

# The members of such a `Chain`, and the overload of `to_stage` in `kernels/staged_sums.cuh`.
MEMBERS = (
    "Value<float> shrink, grow;",
    "__device__ float unstaged(float sum) const { return sum; }",
    "__device__ float unstaged(f16 sum) const { return widen(sum) * grow.value; }",
)
OVERLOAD = (
    "__device__ inline float to_stage(const Chain& chain, float sum) { return sum * chain.shrink.value; }"
)


def shrink_factor(chain: Chain, accumulated: Sequence[Tensor]) -> float | None:
    """The power of two at or below the constant that the chain scales its sums down by, after any bias."""
    if len(accumulated) != 1 or (x := accumulated[0]).dtype != FLOAT16 or not any(map(x.made_by, GEMMS)):
        return None
    while len(readers := [node for node in chain.nodes if x in node.operands]) == 1:
        (node,) = readers
        if node.outputs[0].dtype != FLOAT32:
            return None
        if node.primitive is prims.CAST or kind_of(node) in ("add", "subtract"):
            x = node.outputs[0]
            continue
        other = node.operands[1] if len(node.operands) == 2 and node.operands[0] is x else node.operands[0]
        if not is_immediate(other) or not (value := abs(float(prims.known_value(other).flat[0]))):
            return None
        if kind_of(node) == "divide" and other is node.operands[1]:
            value = 1 / value
        elif kind_of(node) != "multiply":
            return None
        return 2.0 ** math.floor(math.log2(value)) if 2**-24 <= value < 1 else None
    return None
