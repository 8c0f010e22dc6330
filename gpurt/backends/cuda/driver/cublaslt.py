"""cuBLASLt through ctypes. CuPy has no binding for it, and its cuBLAS calls refuse stream capture.

Only making a device's `handle` may allocate, so that comes before any capture.
Handles and descriptors are never changed once made, so threads share them. Numbers are from `cublasLt.h`.
"""

import ctypes
import functools
import math
import weakref
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from gpurt import dtypes, errors
from gpurt.dtypes import DType

DATA_TYPES = {dtypes.FLOAT32: 0, dtypes.FLOAT64: 1, dtypes.FLOAT16: 2, dtypes.BFLOAT16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
MATMUL_DESC_TRANSA, MATMUL_DESC_TRANSB, MATMUL_DESC_EPILOGUE, MATMUL_DESC_BIAS_POINTER = 3, 4, 7, 8
EPILOGUE_BIAS, EPILOGUE_GELU = 4, 32  # bits, which combine
MATRIX_LAYOUT_BATCH_COUNT, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
MATMUL_PREF_MAX_WORKSPACE_BYTES, MATMUL_PREF_REDUCTION_SCHEME_MASK = 1, 3
MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5  # those of B, C and D follow
REDUCTION_SCHEME_COMPUTE_TYPE = 2

_BEST_ALIGNMENT, _WIDEST_ACCESS = 256, 16
_MAX_BATCH = 65535  # the limit of gridDim.z, which is where the library's kernels put the batch
_CACHED_GEMMS = 4096
ALGORITHMS = 3  # how many of the library's best are asked for


class GemmFormula(NamedTuple):
    """What one cuBLASLt call computes: `activation(alpha * a @ b + beta * residual + bias)`."""

    dtype: DType
    use_tf32: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    gelu: bool = False
    widens: bool = False  # the residual and the result are float32, and `a` and `b` half precision

    @property
    def matrix_types(self) -> tuple[DType, ...]:
        """The dtypes of A, B, the residual and the output."""
        stored = dtypes.FLOAT32 if self.widens else self.dtype
        return self.dtype, self.dtype, stored, stored


class MatrixBatch(NamedTuple):
    """A batch of matrices, each contiguous along its rows or, if `transposed`, along its columns."""

    address: int
    transposed: int
    leading: int  # the stride of the other axis, in elements
    batch_stride: int


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int32),
        ("waves", ctypes.c_float),
        ("reserved", c_int32 * 4),
    )


class LtDescriptor:
    """A `cublasLtMatmulDesc_t`, `cublasLtMatrixLayout_t` or `cublasLtMatmulPreference_t`."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind = kind
        self._as_parameter_ = c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, library()[f"cublasLt{kind}Destroy"], self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def library() -> ctypes.CDLL:
    from cuda import pathfinder  # a dry run imports this module with no CUDA library installed

    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)


def matmul(
    formula: GemmFormula,
    algorithm: int,
    stream: int,
    batch: int,
    rows: int,
    columns: int,
    k: int,
    a: tuple[int, ...],
    b: tuple[int, ...],
    residual: tuple[int, ...] | None,
    result: tuple[int, ...],
    bias: int | None,
    workspace: tuple[int, int],
) -> None:
    """Enqueues a batched GEMM on the current device, with that algorithm in cuBLASLt's ranking.

    The four tuples of ints have the fields of `MatrixBatch`.
    """
    from cupy.cuda import runtime

    device_id, dtype = runtime.getDevice(), formula.dtype
    scalar = ctypes.c_double if dtype == dtypes.FLOAT64 else ctypes.c_float
    alpha, beta = byref(scalar(formula.alpha)), byref(scalar(formula.beta))
    # The library is column-major, so it is asked for the transpose of the result: bᵀ @ aᵀ.
    operands = [MatrixBatch(*each) for each in (b, a, residual or result, result)]
    operation = describe_operation(formula, operands[0].transposed, operands[1].transposed, bias or 0)
    bias_alignment = math.gcd(bias, _BEST_ALIGNMENT) if bias else 0
    typed = list(zip(formula.matrix_types, operands, strict=True))
    for start in range(0, batch, _MAX_BATCH):
        addresses = [each.address + start * each.batch_stride * kind.itemsize for kind, each in typed]
        forms = tuple(
            each._replace(address=_alignment(kind, each, address))
            for (kind, each), address in zip(typed, addresses, strict=True)
        )
        sizes = (min(batch - start, _MAX_BATCH), columns, rows, k)
        layouts, ranked = _layouts_and_algorithms(
            device_id, formula, sizes, forms, bias_alignment, workspace[1]
        )
        chosen = ranked[min(algorithm, len(ranked) - 1)]
        left, right, added, out = zip(map(c_void_p, addresses), layouts, strict=True)
        _call(
            "Matmul",
            *(handle(device_id), operation, alpha, *left, *right, beta, *added, *out),
            *(byref(chosen.algorithm), c_void_p(workspace[0]), c_size_t(workspace[1]), c_void_p(stream)),
        )


@functools.lru_cache(_CACHED_GEMMS)
def describe_operation(
    formula: GemmFormula, left_transposed: int, right_transposed: int, bias: int
) -> LtDescriptor:
    float32 = COMPUTE_32F_FAST_TF32 if formula.use_tf32 else COMPUTE_32F
    compute_type = {dtypes.FLOAT64: COMPUTE_64F, dtypes.FLOAT32: float32}.get(formula.dtype, COMPUTE_32F)
    operation = LtDescriptor("MatmulDesc", compute_type, DATA_TYPES[dtypes.widened(formula.dtype)])
    operation.set(MATMUL_DESC_TRANSA, c_int32(left_transposed))
    operation.set(MATMUL_DESC_TRANSB, c_int32(right_transposed))
    if bias or formula.gelu:
        epilogue = EPILOGUE_BIAS * bool(bias) | EPILOGUE_GELU * formula.gelu
        operation.set(MATMUL_DESC_EPILOGUE, c_uint32(epilogue))
    if bias:
        operation.set(MATMUL_DESC_BIAS_POINTER, c_void_p(bias))
    return operation


def describe_layout(dtype: DType, batch: int, rows: int, columns: int, matrices: MatrixBatch) -> LtDescriptor:
    stored = (columns, rows) if matrices.transposed else (rows, columns)
    layout = LtDescriptor(
        "MatrixLayout", DATA_TYPES[dtype], *map(c_uint64, stored), c_int64(matrices.leading)
    )
    if batch > 1:
        layout.set(MATRIX_LAYOUT_BATCH_COUNT, c_int32(batch))
        layout.set(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(matrices.batch_stride))
    return layout


def describe_preference(workspace: int, alignments: list[int]) -> LtDescriptor:
    preference = LtDescriptor("MatmulPreference")
    preference.set(MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace))
    # The other schemes round each partial sum of split-K to the result's type.
    preference.set(MATMUL_PREF_REDUCTION_SCHEME_MASK, c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE))
    for attribute, alignment in enumerate(alignments, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES):
        preference.set(attribute, c_uint32(alignment))
    return preference


def _alignment(dtype: DType, matrices: MatrixBatch, address: int) -> int:
    """Returns the alignment in bytes that holds for the address and for both strides."""
    strides = math.gcd(matrices.leading, matrices.batch_stride) * dtype.itemsize
    return math.gcd(address, _BEST_ALIGNMENT, strides % _WIDEST_ACCESS)


@functools.lru_cache(_CACHED_GEMMS)
def _layouts_and_algorithms(
    device_id: int,
    formula: GemmFormula,
    sizes: tuple[int, ...],
    forms: tuple[MatrixBatch, ...],
    bias: int,
    workspace: int,
) -> tuple[list[LtDescriptor], list[HeuristicResult]]:
    """Returns the matrix layouts and cuBLASLt's best algorithms for a GEMM.

    Sizes are the library's own, column-major. Each address in `forms` is reduced to its alignment.
    """
    (batch, m, n, k), dtype = sizes, formula.dtype
    operation = describe_operation(formula, forms[0].transposed, forms[1].transposed, bias)
    shapes = ((m, k), (k, n), (m, n), (m, n))
    matrices = zip(formula.matrix_types, shapes, forms, strict=True)
    layouts = [describe_layout(kind, batch, *shape, form) for kind, shape, form in matrices]
    preference = describe_preference(workspace, [form.address for form in forms])
    ranked, found = (HeuristicResult * ALGORITHMS)(), c_int32()
    _call(
        "MatmulAlgoGetHeuristic",
        *(handle(device_id), operation, *layouts, preference, ALGORITHMS, ranked, byref(found)),
    )
    if not found.value:
        ending = " with an epilogue" if bias or formula.gelu else ""
        raise errors.EPFail(f"cuBLASLt cannot multiply {dtype} matrices {[n, k]} and {[k, m]}{ending}")
    return layouts, ranked[: found.value]


@functools.cache
def handle(device_id: int) -> c_void_p:
    """Returns the device's cuBLASLt handle, which lasts for the process. That device must be current."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


def _call(name: str, *arguments: Any) -> None:
    """Calls `cublasLt<name>`, and raises if it fails."""
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        status_name = library()["cublasLtGetStatusName"]
        status_name.restype = ctypes.c_char_p
        raise errors.EPFail(f"cublasLt{name} failed with {status_name(status).decode()}")
