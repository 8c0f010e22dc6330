"""The tolerance within which a candidate must match the general variant, since they round differently."""

from dataclasses import dataclass

import ml_dtypes

from gpurt import dtypes, prims
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.target import CudaTarget
from gpurt.plan.plan import fused_nodes
from gpurt.prims import Node

COMPARED_FLOATS = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)
COMPARE_THREADS, TALLY_FIELDS = 256, 3
_TYPE_CODES = {dtype.name.upper(): code for code, dtype in enumerate(COMPARED_FLOATS)}
COMPARE = CudaKernel.of(
    "autotune/compare.cu", "compare", THREADS=COMPARE_THREADS, TALLY_FIELDS=TALLY_FIELDS, **_TYPE_CODES
)

_EPSILONS = 16
_LEAST_RELATIVE = 1e-4  # long float32 sums in two orders; a lost TF32 low part gives five times that
_OUTLIERS = 0.01
_WELL_CONDITIONED = {
    *("add", "subtract", "multiply", "negate", "abs", "maximum", "minimum", "maximum_number"),
    *("erf", "gelu", "gelu_tanh", "sigmoid", "tanh"),
}


@dataclass(frozen=True)
class Tolerance:
    relative: float  # to an element's size plus the root mean square of all
    outliers: float  # the share of elements that may lie outside that

    @classmethod
    def of(cls, node: Node, target: CudaTarget) -> "Tolerance":
        """Returns the tolerance for a node's least precise dtype, with outliers if it amplifies errors."""
        parts = fused_nodes(node)
        types = {
            x.dtype for part in parts for x in (*part.operands, *part.outputs) if x.dtype in COMPARED_FLOATS
        }
        if target.use_tf32 and dtypes.FLOAT32 in types:
            types.add(dtypes.FLOAT16)  # which has as many bits
        epsilon = max((float(ml_dtypes.finfo(each).eps) for each in types), default=0)
        return cls(max(_EPSILONS * epsilon, _LEAST_RELATIVE), _OUTLIERS * any(map(_amplifies_error, parts)))


def _amplifies_error(node: Node) -> bool:
    """Whether the node can make a last-bit difference large, as rounding to an integer or dividing can."""
    if node.primitive is prims.CAST:
        return node.outputs[0].dtype not in COMPARED_FLOATS
    if node.primitive is not prims.MAP:
        return False
    op = node.attributes["op"]
    return node.operands[1].constant is None if op == "divide" else op not in _WELL_CONDITIONED
