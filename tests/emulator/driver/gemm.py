"""The GEMM of the emulated cuBLASLt: its descriptors, its bounds checks and its arithmetic."""

import ctypes
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..accounting import LaunchRecord
from .device import gpu
from .errors import Violation
from .memory import POISON, Permissions, fill
from .overlap import Footprint, RunningKernels

F32, F64, F16, BF16 = 0, 1, 2, 14  # cudaDataType_t
DTYPES = {F32: np.float32, F64: np.float64, F16: np.float16, BF16: ml_dtypes.bfloat16}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
NO_EPILOGUE, RELU, BIAS, GELU = 1, 2, 4, 32
EPILOGUES = (NO_EPILOGUE, RELU, BIAS, RELU | BIAS, GELU, GELU | BIAS)
WIDEST_ACCESS = 16


@dataclass
class MatmulDesc:
    """A `cublasLtMatmulDesc_t`."""

    compute_type: int
    scale_type: int
    transpose_a: int = 0
    transpose_b: int = 0
    epilogue: int = NO_EPILOGUE
    bias: int = 0


@dataclass
class MatrixLayout:
    """A `cublasLtMatrixLayout_t`: a batch of column-major matrices."""

    type: int
    rows: int
    columns: int
    leading: int
    batch: int = 1
    batch_stride: int = 0

    @property
    def item_bytes(self) -> int:
        return np.dtype(DTYPES[self.type]).itemsize

    @property
    def span_bytes(self) -> int:
        last = (self.batch - 1) * self.batch_stride + (self.columns - 1) * self.leading + self.rows
        return last * self.item_bytes if self.rows and self.columns else 0

    @property
    def distinct_bytes(self) -> int:
        """The bytes of its elements, counting a broadcast matrix once."""
        return self.rows * self.columns * (self.batch if self.batch_stride else 1) * self.item_bytes

    @property
    def stride_alignment(self) -> int:
        strides = (self.leading, self.batch_stride * (self.batch > 1))
        return math.gcd(WIDEST_ACCESS, *(stride * self.item_bytes for stride in strides))

    def shape(self, transposed: int = 0) -> tuple[int, int]:
        return (self.columns, self.rows) if transposed else (self.rows, self.columns)


@dataclass
class Matrix:
    name: str
    address: int
    layout: MatrixLayout

    def overlaps(self, other: "Matrix") -> bool:
        ends = (self.address + self.layout.span_bytes, other.address + other.layout.span_bytes)
        return max(self.address, other.address) < min(ends)

    def view(self, write: bool, permissions: Permissions) -> np.ndarray:
        """Returns its device memory as a numpy array, after checking the access."""
        layout = self.layout
        host = layout.span_bytes and _host_address(
            self.name, self.address, layout.span_bytes, write, permissions
        )
        return np.ndarray(
            (layout.batch, layout.rows, layout.columns),
            DTYPES[layout.type],
            (ctypes.c_char * layout.span_bytes).from_address(host) if host else None,
            strides=[layout.item_bytes * step for step in (layout.batch_stride, 1, layout.leading)]
            if host
            else None,
        )


@dataclass
class Gemm:
    """D = epilogue(alpha op(A) op(B) + beta C), with its arguments as they were when it was issued."""

    operation: MatmulDesc
    alpha: float
    beta: float
    a: Matrix
    b: Matrix
    c: Matrix
    d: Matrix
    workspace: tuple[int, int]  # the address and size of the part that is used
    permissions: Permissions

    @property
    def bias(self) -> Matrix | None:
        rows = self.d.layout.rows
        layout = MatrixLayout(self.d.layout.type, rows, 1, rows)
        return Matrix("the bias", self.operation.bias, layout) if self.operation.epilogue & BIAS else None

    def run(self, overlap: RunningKernels) -> LaunchRecord:
        inputs = [self.a, self.b, *([self.c] if self.beta else []), *filter(None, [self.bias])]
        address, nbytes = self.workspace
        if nbytes:
            fill(_host_address("the workspace", address, nbytes, True, self.permissions), nbytes, POISON)
        with np.errstate(all="ignore"):
            self.d.view(True, self.permissions)[...] = self._result()
        read = sum(matrix.layout.distinct_bytes for matrix in inputs)
        written = self.d.layout.distinct_bytes
        # The library's kernels may signal early, so a dependent launch overlaps them too.
        *sources, result = ((matrix.address, matrix.layout.span_bytes) for matrix in (*inputs, self.d))
        overlap.add(Footprint.of_ranges("cublasLtMatmul", sources, [result, self.workspace]))
        return LaunchRecord("cublasLtMatmul", (1, 1, 1), (1, 1, 1), 0, read, read, written, 0)

    def _result(self) -> np.ndarray:
        operation = self.operation
        a, b = self._read(self.a), self._read(self.b)
        if operation.compute_type == COMPUTE_32F_FAST_TF32 and gpu.hardware.capability >= 80:
            a, b = _to_tf32(a), _to_tf32(b)
        result = self.alpha * (
            (a.mT if operation.transpose_a else a) @ (b.mT if operation.transpose_b else b)
        )
        if self.beta:
            result += self.beta * self._read(self.c)
        if self.bias:
            result += self._read(self.bias)
        if operation.epilogue & RELU:
            return np.fmax(result, 0)  # the library's turns NaN into 0
        if operation.epilogue & GELU:
            return result / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (result + 0.044715 * result**3)))
        return result

    def _read(self, matrix: Matrix) -> np.ndarray:
        return matrix.view(False, self.permissions).astype(DTYPES[self.operation.scale_type], copy=False)


def _to_tf32(x: np.ndarray) -> np.ndarray:
    """Keeps 10 bits of the fraction, with ties away from zero, as `cvt.rna.tf32.f32` does."""
    rounded = (x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(x), rounded.view(np.float32), x)


def _host_address(name: str, address: int, nbytes: int, write: bool, permissions: Permissions) -> int:
    try:
        return gpu.memory.window(address, nbytes, write, permissions).host_address(address)
    except Violation as violation:
        raise Violation(f"{violation}, in cublasLtMatmul, for {name}") from None
