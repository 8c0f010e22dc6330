"""The tuning key of a GEMM: the dtypes, sizes and fused work that select its kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpurt import dims, prims
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.gemm.weights import MAX_K, WeightFormat
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm
from gpurt.backends.cuda.variants import KernelProblem
from gpurt.dims import Dim
from gpurt.dtypes import HALVES, DType
from gpurt.prims import Node

# Bucket limits for M. A plan is guarded to one bucket, because the best kernel changes at each limit.
GEMV_ROWS = (1, 4, 8)
_HALF_ROWS = (*GEMV_ROWS, 16, 32)
_QUANTIZED_ROWS = (*_HALF_ROWS, 64, 1024)
_MOST_LISTED_ROWS = 1 << 18
# By item size: about a millisecond of cuBLASLt's work, and for float64 of gpurt's simple kernel's.
_MOST_DYNAMIC_FLOP = {2: 1 << 39, 4: 1 << 37, 8: 1 << 31}

NEEDS_CONSTANT_WEIGHTS = f"it needs constant weights of up to 32 bits, and a K from 1 to {MAX_K}"


@dataclass(frozen=True)
class GemmProblem(KernelProblem):
    """The tuning key of `[batch, m, k] @ [batch, k, n]`.

    A size that changes between runs is its upper bound, rounded up to a power of two.
    """

    dtype: DType
    m: int
    n: int  # per weight matrix
    k: int
    batch: int = 1
    weights: WeightFormat | None = None  # None unless gpurt's own kernels can read the second operand
    matrices: int = 1  # of weights; 2 in a gated MLP
    norm: str = ""
    epilogue: str = ""
    is_affine: bool = True  # cuBLASLt can compute the epilogue
    is_dynamic: bool = False  # with cuBLASLt, each size would need a graph of its own
    is_on_callers_buffer: bool = False  # its rows change, so cuBLASLt would need a copy with room for more
    widens: bool = False  # half-precision operands give float32

    sizes = ("m", "batch")

    @classmethod
    def of(cls, gemm: FusedGemm, is_affine: bool, is_on_callers_buffer: bool) -> "GemmProblem":
        matmul = gemm.matmuls[0]
        (x, b, *_), result, weights = matmul.operands, matmul.outputs[0], WeightFormat.of(matmul)
        batch = result.shape[:-2] if weights is None and b.rank > 2 and b.constant is None else ()
        return cls(
            x.dtype,
            _row_bucket(dims.product(result.shape[len(batch) : -1]), weights),
            _bucket(result.shape[-1]),
            _bucket(x.shape[-1]),
            _bucket(dims.product(batch)),
            weights,
            len(gemm.matmuls),
            "" if gemm.norm is None else "layer" if gemm.norm.attributes["center"] else "rms",
            elementwise.op_names(gemm.epilogue),
            is_affine,
            is_dynamic(matmul),
            is_on_callers_buffer,
            matmul.attributes.get("widens", False),
        )

    @property
    def columns(self) -> int:
        """N summed over all weight matrices."""
        return self.n * self.matrices

    def other_buckets(self) -> Iterator["GemmProblem"]:
        """Yields this problem at each power-of-two M past the guarded buckets."""
        rows = 2 * _HALF_ROWS[-1] if self.dtype in HALVES else 2 * GEMV_ROWS[-1]
        if self.m >= rows:
            while rows <= _MOST_LISTED_ROWS:
                yield replace(self, m=rows)
                rows *= 2

    def work(self) -> float:
        weight_bytes = self.dtype.itemsize if self.weights is None else self.weights.bits / 8
        return self.batch * self.columns * self.k * max(2 * self.m, 300 * weight_bytes)


def is_dynamic(matmul: Node) -> bool:
    """Whether sizes other than M change between runs, and the GEMM is too short to hide a direct launch."""
    (a, b, *_), (result,) = matmul.operands, matmul.outputs
    is_one_matrix = dims.same(dims.product(b.shape[:-2]), 1)
    if matmul.primitive is not prims.MATMUL or dims.is_static((b.shape, () if is_one_matrix else a.shape)):
        return False
    flop = 2 * dims.upper_bound(result.size * a.shape[-1])
    return flop <= _MOST_DYNAMIC_FLOP.get(a.dtype.itemsize, 0)


def _bucket(size: Dim) -> int:
    """Returns a static size as it is, and a dynamic one's upper bound rounded up to a power of two."""
    return size if isinstance(size, int) else dims.next_power_of_two(dims.upper_bound(size))


def _row_bucket(rows: Dim, weights: WeightFormat | None) -> int:
    """Returns the M of the tuning key, and guards the plan to that bucket."""
    bound = dims.next_power_of_two(dims.upper_bound(rows))
    if weights is None:
        return bound
    if isinstance(rows, int) and rows > 2 * _HALF_ROWS[-1]:
        return rows  # the best tile is one whose last wave is full
    limits = (
        GEMV_ROWS if weights.dtype not in HALVES else _QUANTIZED_ROWS if weights.block_size else _HALF_ROWS
    )
    limit = next((limit for limit in limits if rows <= limit), bound)
    return min(limit, bound) if limit > _HALF_ROWS[-1] else limit
