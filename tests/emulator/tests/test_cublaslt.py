"""The cuBLASLt stand-in. On a real GPU, the tests that expect no fault run on the real library."""

import ctypes
import re
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import cupy
import ml_dtypes
import numpy as np
import pytest
from cuda import pathfinder

from tests import emulator

from .support import synchronize

TYPES = {np.float32: 0, np.float64: 1, np.float16: 2, ml_dtypes.bfloat16: 14}
M, N, K, BATCH, WORKSPACE_BYTES = 24, 5, 16, 2, 1 << 20


class Failure(Exception):
    pass


def call(name: str, *arguments) -> None:
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    if status := getattr(library, f"cublasLt{name}")(*arguments):
        library.cublasLtGetStatusName.restype = ctypes.c_char_p
        raise Failure(library.cublasLtGetStatusName(status).decode())


def create(kind: str, *arguments, attributes=()) -> c_void_p:
    handle = c_void_p()
    call(f"{kind}Create", byref(handle), *arguments)
    for number, value in dict(attributes).items():
        call(f"{kind}SetAttribute", handle, number, byref(value), c_size_t(ctypes.sizeof(value)))
    return handle


@dataclass
class Linear:
    """y = 2 x w^T + y + bias in row-major terms, where the rows of x are padded and the batch shares w."""

    dtype: type = np.float16
    x_leading: int = K + 8
    x_offset: int = 0
    bias_offset: int = 0
    alignment: int = 16
    wanted: int = 1  # algorithms, of which the last is used

    def __post_init__(self):
        rng = np.random.default_rng(0)
        shapes = {"w": (M, K), "x": (BATCH, N, K + 8), "y": (BATCH, N, M), "bias": (M,)}
        host = {name: rng.integers(-2, 3, shape) for name, shape in shapes.items()}
        self.expected = 2 * host["x"][..., :K] @ host["w"].T + host["y"] + host["bias"]
        self.arrays = {name: cupy.asarray(each.astype(self.dtype).view("u1")) for name, each in host.items()}
        self.arrays["workspace"] = cupy.empty(WORKSPACE_BYTES, "u1")
        synchronize()

    def layout(self, rows, columns, leading, stride) -> c_void_p:
        sizes = (c_uint64(rows), c_uint64(columns), c_int64(leading))
        return create(
            "MatrixLayout", TYPES[self.dtype], *sizes, attributes={5: c_int32(BATCH), 6: c_int64(stride)}
        )

    def issue(self, stream: int = 0) -> None:
        w, x, y, bias, workspace = (c_void_p(array.data.ptr) for array in self.arrays.values())
        bias.value += self.bias_offset
        types, scale = ((70, 1), ctypes.c_double) if self.dtype == np.float64 else ((68, 0), c_float)
        handle = create("")
        operation = create("MatmulDesc", *types, attributes={3: c_int32(1), 7: c_uint32(4), 8: bias})
        a, b, d = (
            self.layout(K, M, K, 0),
            self.layout(K, N, self.x_leading, N * (K + 8)),
            self.layout(M, N, M, M * N),
        )
        promises = {1: c_uint64(WORKSPACE_BYTES)} | dict.fromkeys(range(5, 9), c_uint32(self.alignment))
        preference = create("MatmulPreference", attributes=promises)
        found, count = (c_uint64 * 12 * self.wanted)(), c_int32()
        call(
            "MatmulAlgoGetHeuristic",
            handle,
            operation,
            a,
            b,
            d,
            d,
            preference,
            self.wanted,
            found,
            byref(count),
        )
        assert 1 <= count.value <= self.wanted
        self.algorithms = {bytes(each)[:64] for each in found[: count.value]}
        operands = (byref(scale(2)), w, a, c_void_p(x.value + self.x_offset), b, byref(scale(1)), y, d, y, d)
        call(
            "Matmul",
            handle,
            operation,
            *operands,
            found[count.value - 1],
            workspace,
            c_size_t(WORKSPACE_BYTES),
            c_void_p(stream),
        )
        call("MatmulDescDestroy", operation)
        call("MatmulPreferenceDestroy", preference)
        for layout in (a, b, d):
            call("MatrixLayoutDestroy", layout)

    def result(self) -> np.ndarray:
        return self.arrays["y"].get().view(self.dtype).astype(int)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_batched_gemm_with_a_bias(dtype):
    linear = Linear(dtype)
    linear.issue()
    np.testing.assert_array_equal(linear.result(), linear.expected)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "wanted", "count"), [(np.float16, 8, 3), (np.float16, 2, 2), (np.float64, 8, 1)]
)
def test_the_heuristic_offers_several_algorithms(dtype, wanted, count):
    linear = Linear(dtype, wanted=wanted)
    linear.issue()
    assert len(linear.algorithms) == count
    np.testing.assert_array_equal(linear.result(), linear.expected)


def test_a_short_leading_dimension_is_rejected():
    with pytest.raises(Failure, match="CUBLAS_STATUS_INVALID_VALUE"):
        Linear(x_leading=K - 8).issue()


def test_an_attribute_of_the_wrong_size_is_rejected():
    with pytest.raises(Failure, match="CUBLAS_STATUS_INVALID_VALUE"):
        create("MatmulDesc", 68, 0, attributes={3: c_int64(1)})


@pytest.mark.emulated
def test_a_gemm_is_captured_and_counted():
    linear, stream = Linear(), cupy.cuda.Stream(non_blocking=True)
    with emulator.measure() as measured:
        stream.begin_capture()
        linear.issue(stream.ptr)
        stream.end_capture().launch(stream)
    np.testing.assert_array_equal(linear.result(), linear.expected)
    assert [launch.name for launch in measured.launches] == ["cublasLtMatmul"]
    assert measured.bytes_read == 2 * (M * K + BATCH * N * (K + M) + M)
    assert measured.bytes_written == 2 * BATCH * N * M


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"x_offset": 8}, "B is misaligned: the preference promised 16"),
        ({"bias_offset": 8}, "the bias is misaligned"),
        ({"x_offset": 32}, "out-of-bounds .* for B"),
    ],
)
def test_what_a_gpu_might_let_pass_is_a_fault(changes, fault):
    with emulator.expect_fault(fault):
        Linear(**changes).issue()
        synchronize()


@pytest.mark.emulated
def test_a_gemm_is_confined():
    linear = Linear()
    y = linear.arrays["y"]
    emulator.confine(y.data.ptr, y.nbytes, [(y.data.ptr, y.nbytes, False)])
    with emulator.expect_fault("may only read, in cublasLtMatmul, for D"):
        linear.issue()
        synchronize()


@pytest.mark.emulated
def test_the_numbers_are_those_of_the_headers_and_the_real_library_takes_the_sizes():
    from ..driver import cublaslt, gemm

    folder = Path(pathfinder.find_nvidia_header_directory("cublas"))
    text = "".join((folder / name).read_text() for name in ("cublasLt.h", "cublas_api.h", "library_types.h"))
    declared = {name: int(number) for name, number in re.findall(r"(CU\w+) *= *(\d+)", text)}
    believed = {
        **{
            f"CUBLASLT_{name}": n for table in cublaslt.ATTRIBUTES.values() for n, (name, *_) in table.items()
        },
        **{f"CUBLAS_STATUS_{status.name}": status for status in cublaslt.Status},
        **{f"CUBLASLT_EPILOGUE_{name}": getattr(gemm, name) for name in ("RELU", "BIAS", "GELU")},
        "CUBLAS_COMPUTE_32F": cublaslt.COMPUTE_32F,
        "CUBLAS_COMPUTE_64F": cublaslt.COMPUTE_64F,
        "CUBLAS_COMPUTE_32F_FAST_TF32": cublaslt.COMPUTE_32F_FAST_TF32,
        "CUDA_R_32F": gemm.F32,
        "CUDA_R_64F": gemm.F64,
        "CUDA_R_16F": gemm.F16,
        "CUDA_R_16BF": gemm.BF16,
    }
    assert believed == {name: declared[name] for name in believed}

    real = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib.__wrapped__("cublasLt").abs_path)
    arguments = {"MatmulDesc": (68, 0), "MatrixLayout": (0, *[c_uint64(1)] * 3), "MatmulPreference": ()}
    for (kind, creation), table in zip(arguments.items(), cublaslt.ATTRIBUTES.values(), strict=True):
        handle, size = c_void_p(), c_size_t()
        assert getattr(real, f"cublasLt{kind}Create")(byref(handle), *creation) == 0
        for number, (name, _, layout) in table.items():
            getattr(real, f"cublasLt{kind}GetAttribute")(handle, number, None, c_size_t(0), byref(size))
            assert size.value == np.dtype(layout).itemsize, name
        getattr(real, f"cublasLt{kind}Destroy")(handle)
