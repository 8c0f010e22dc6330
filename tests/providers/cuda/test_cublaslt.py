"""The calls to cuBLASLt, held to its header and to the real library."""

import ctypes
import re
from pathlib import Path

import numpy as np
from cuda import pathfinder

from gpurt.backends.cuda.driver import cublaslt
from tests.gemm.layers import BF16, F16, F32


def header_numbers():
    folder = Path(pathfinder.find_nvidia_header_directory("cublas"))
    text = "".join((folder / name).read_text() for name in ("cublasLt.h", "cublas_api.h", "library_types.h"))
    return {name: int(value) for name, value in re.findall(r"^\s*(\w+)\s*=\s*(\d+)\s*,", text, re.MULTILINE)}


def test_the_numbers_are_those_of_the_headers():
    numbers = header_numbers()
    ours = {
        name: value
        for name, value in vars(cublaslt).items()
        if re.match("COMPUTE|EPILOGUE|MAT|REDUCTION", name)
    }
    assert ours == {name: numbers.get(f"CUBLASLT_{name}", numbers.get(f"CUBLAS_{name}")) for name in ours}
    names = {"float16": "16F", "bfloat16": "16BF", "float32": "32F", "float64": "64F"}
    assert {np.dtype(key): numbers[f"CUDA_R_{name}"] for key, name in names.items()} == cublaslt.DATA_TYPES
    assert ctypes.sizeof(cublaslt.HeuristicResult) == 96


def test_the_real_library_takes_the_descriptors(monkeypatch):
    """Its descriptor calls need no driver, and they check each attribute's size."""
    load = getattr(pathfinder.load_nvidia_dynamic_lib, "__wrapped__", pathfinder.load_nvidia_dynamic_lib)
    real, numbers = ctypes.CDLL(load("cublasLt").abs_path), header_numbers()
    monkeypatch.setattr(cublaslt, "library", lambda: real)

    def read(kind, descriptor, **types):
        values = []
        for name, c_type in types.items():
            value, size = c_type(), ctypes.c_size_t(ctypes.sizeof(c_type))
            arguments = (
                numbers[f"CUBLASLT_{name}"],
                ctypes.byref(value),
                size,
                ctypes.byref(ctypes.c_size_t()),
            )
            assert real[f"cublasLt{kind}GetAttribute"](descriptor, *arguments) == 0
            values.append(value.value)
        return values

    narrow, wide = ctypes.c_int32, ctypes.c_int64
    describe_operation = cublaslt.describe_operation.__wrapped__  # the cache must not keep these
    operation = describe_operation(cublaslt.GemmFormula(BF16, use_tf32=True), 1, 0, 0)
    fields = {f"MATMUL_DESC_{name}": narrow for name in ("COMPUTE_TYPE", "SCALE_TYPE", "TRANSA", "TRANSB")}
    names = ("CUBLAS_COMPUTE_32F", "CUDA_R_32F", "CUBLAS_OP_T", "CUBLAS_OP_N")
    assert read("MatmulDesc", operation, **fields) == [numbers[name] for name in names]

    operation = describe_operation(cublaslt.GemmFormula(F32, use_tf32=True, gelu=True), 0, 0, 2**40)
    fields = {"MATMUL_DESC_COMPUTE_TYPE": narrow, "MATMUL_DESC_EPILOGUE": narrow}
    names = ("CUBLAS_COMPUTE_32F_FAST_TF32", "CUBLASLT_EPILOGUE_GELU", "CUBLASLT_EPILOGUE_BIAS")
    tf32, gelu, bias = (numbers[name] for name in names)
    assert read("MatmulDesc", operation, **fields, MATMUL_DESC_BIAS_POINTER=wide) == [
        tf32,
        gelu | bias,
        2**40,
    ]

    layout = cublaslt.describe_layout(F16, 3, 5, 7, cublaslt.MatrixBatch(0, 1, 2**32, 2**40))
    fields = {f"MATRIX_LAYOUT_{name}": wide for name in ("ROWS", "COLS", "LD", "STRIDED_BATCH_OFFSET")}
    assert read("MatrixLayout", layout, **fields, MATRIX_LAYOUT_BATCH_COUNT=narrow) == [7, 5, 2**32, 2**40, 3]

    preference = cublaslt.describe_preference(4096, [2, 4, 16, 256])
    fields = {f"MATMUL_PREF_MIN_ALIGNMENT_{name}_BYTES": narrow for name in "ABCD"}
    fields |= {"MATMUL_PREF_MAX_WORKSPACE_BYTES": wide, "MATMUL_PREF_REDUCTION_SCHEME_MASK": narrow}
    scheme = numbers["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]
    assert read("MatmulPreference", preference, **fields) == [2, 4, 16, 256, 4096, scheme]
