"""An emulation of cuBLASLt.

What the library would reject gets its status. What it would accept, and then get wrong on some GPU, is a
fault. The numbers are those of `cublasLt.h`, and a test holds them to it.
"""

import ctypes
import dataclasses
import enum
import functools
import math
import struct
from dataclasses import dataclass

from .. import faults
from ..core import abi, build
from .device import gpu
from .errors import DriverError, Violation
from .gemm import (
    BF16,
    BIAS,
    COMPUTE_32F,
    COMPUTE_32F_FAST_TF32,
    COMPUTE_64F,
    DTYPES,
    EPILOGUES,
    F16,
    F32,
    F64,
    NO_EPILOGUE,
    WIDEST_ACCESS,
    Gemm,
    MatmulDesc,
    Matrix,
    MatrixLayout,
)
from .launches import issue_kernel

_TYPE_COMBINATIONS = {  # compute, scale, A and B, C and D
    (COMPUTE_64F, F64, F64, F64),
    (COMPUTE_32F_FAST_TF32, F32, F32, F32),
    *((COMPUTE_32F, F32, source, result) for source in (F32, F16, BF16) for result in (source, F32)),
}
_WORKSPACE_ALIGNMENT, _WORKSPACE_WANTED = 256, 4096
_BEST_ALIGNMENT = 256
_HEURISTIC_RESULT = struct.Struct("<Q56x Q i f 16x")


class Status(enum.IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    INVALID_VALUE = 7
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15


class CublasError(Exception):
    """A cuBLASLt error. Its argument is the status that the call returns."""


@dataclass
class Handle:
    device: int


@dataclass
class Preference:
    workspace_bytes: int = 0
    a_alignment: int = 256
    b_alignment: int = 256
    c_alignment: int = 256
    d_alignment: int = 256
    reduction_schemes: int = 7


@dataclass
class Algorithm:
    """A result of the heuristic, with the alignments and the workspace that it may rely on."""

    pointer_alignments: tuple[int, ...]
    stride_alignments: tuple[int, ...]
    workspace_bytes: int
    operation: MatmulDesc  # with the bias's address reduced to its alignment
    rank: int = 0  # among the heuristic's answers


# Each attribute's name in the header, the field that it sets, and its type.
ATTRIBUTES = {
    MatmulDesc: {
        3: ("MATMUL_DESC_TRANSA", "transpose_a", "i"),
        4: ("MATMUL_DESC_TRANSB", "transpose_b", "i"),
        7: ("MATMUL_DESC_EPILOGUE", "epilogue", "I"),
        8: ("MATMUL_DESC_BIAS_POINTER", "bias", "Q"),
    },
    MatrixLayout: {
        2: ("MATRIX_LAYOUT_ROWS", "rows", "Q"),
        3: ("MATRIX_LAYOUT_COLS", "columns", "Q"),
        4: ("MATRIX_LAYOUT_LD", "leading", "q"),
        5: ("MATRIX_LAYOUT_BATCH_COUNT", "batch", "i"),
        6: ("MATRIX_LAYOUT_STRIDED_BATCH_OFFSET", "batch_stride", "q"),
    },
    Preference: {
        1: ("MATMUL_PREF_MAX_WORKSPACE_BYTES", "workspace_bytes", "Q"),
        3: ("MATMUL_PREF_REDUCTION_SCHEME_MASK", "reduction_schemes", "I"),
        5: ("MATMUL_PREF_MIN_ALIGNMENT_A_BYTES", "a_alignment", "I"),
        6: ("MATMUL_PREF_MIN_ALIGNMENT_B_BYTES", "b_alignment", "I"),
        7: ("MATMUL_PREF_MIN_ALIGNMENT_C_BYTES", "c_alignment", "I"),
        8: ("MATMUL_PREF_MIN_ALIGNMENT_D_BYTES", "d_alignment", "I"),
    },
}
_STATUS_NAMES = {
    status: ctypes.create_string_buffer(f"CUBLAS_STATUS_{status.name}".encode()) for status in Status
}


@functools.cache
def connect() -> str:
    """Makes the core's cuBLASLt entry points lead here, and returns its path."""
    ctypes.c_void_p.in_dll(abi.library(), "answer_cublaslt").value = ctypes.cast(
        _answer, ctypes.c_void_p
    ).value
    return str(build.library_path())


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64 * 16))
def _answer(name, arguments):
    """Dispatches a call of `cublasLt<name>`, and converts exceptions to statuses."""
    name = name.decode()
    try:
        with gpu:
            if name in ("Create", "Matmul", "MatmulAlgoGetHeuristic"):
                gpu.bind_context()
            return _CALLS[name](*arguments.contents) or Status.SUCCESS
    except CublasError as error:
        return error.args[0]
    except DriverError as error:
        faults.defer(f"cublasLt{name}: {error}")
        return Status.EXECUTION_FAILED
    except Violation as violation:
        # A GPU would report it late, if at all.
        faults.defer(f"cublasLt{name}: {violation}")
        return Status.SUCCESS
    except Exception as error:  # ctypes would print it, and return nothing in particular
        faults.defer(f"cublasLt{name}: {error!r}")
        return Status.INTERNAL_ERROR


def _int32(word: int) -> int:
    return ctypes.c_int32(word).value


def _require(condition: object, status: Status = Status.INVALID_VALUE) -> None:
    if not condition:
        raise CublasError(status)


def _create(out: int, thing: object) -> None:
    _require(out)
    ctypes.c_uint64.from_address(out).value = gpu.new_handle(thing)


def _destroy(kind: type, handle: int, *_) -> None:
    gpu.release(handle, kind)


def _set_attribute(kind: type, handle: int, attribute: int, value: int, size: int, *_) -> None:
    if _int32(attribute) not in ATTRIBUTES[kind]:
        raise Violation(f"attribute {_int32(attribute)} is not modelled")
    _, field, layout = ATTRIBUTES[kind][_int32(attribute)]
    _require(value and size == struct.calcsize(layout))
    setattr(gpu.resolve(handle, kind), field, *struct.unpack(layout, ctypes.string_at(value, size)))


def _problem(handle: int, operation: int, *layouts: int) -> tuple[MatmulDesc, list[MatrixLayout]]:
    """Checks the descriptors against each other, and copies them."""
    _require(handle, Status.NOT_INITIALIZED)
    if (device := gpu.resolve(handle, Handle).device) != gpu.thread.device:
        raise gpu.not_current("the handle", device)
    operation = dataclasses.replace(gpu.resolve(operation, MatmulDesc))
    a, b, c, d = layouts = [dataclasses.replace(gpu.resolve(layout, MatrixLayout)) for layout in layouts]
    computes = {combination[0] for combination in _TYPE_COMBINATIONS}
    if operation.compute_type not in computes or operation.epilogue not in EPILOGUES:
        raise Violation(f"{operation} is not modelled")
    if any(layout.type not in DTYPES or layout.batch_stride < 0 for layout in layouts):
        raise Violation(f"one of {layouts} is not modelled")
    if operation.epilogue & ~BIAS > NO_EPILOGUE and d.type == F64:
        raise Violation("an activation in float64 is not modelled")
    _require({operation.transpose_a, operation.transpose_b} <= {0, 1, 2})
    (m, k), (other_k, n) = a.shape(operation.transpose_a), b.shape(operation.transpose_b)
    _require(k == other_k and c.shape() == d.shape() == (m, n))
    _require(all(layout.leading >= max(layout.rows, 1) and layout.batch == d.batch > 0 for layout in layouts))
    types = (operation.compute_type, operation.scale_type, a.type, d.type)
    _require(types in _TYPE_COMBINATIONS and (b.type, c.type) == (a.type, d.type), Status.NOT_SUPPORTED)
    _require(a.type != BF16 or gpu.hardware.capability >= 80, Status.NOT_SUPPORTED)
    return operation, layouts


def _choose(operation: MatmulDesc, layouts: list[MatrixLayout], preference: Preference) -> Algorithm:
    """Returns the heuristic's first algorithm."""
    workspace_bytes, *alignments, _ = dataclasses.astuple(preference)
    for layout, alignment in zip(layouts, alignments, strict=True):
        _require(alignment >= layout.item_bytes and alignment.bit_count() == 1, Status.NOT_SUPPORTED)
    strides = tuple(layout.stride_alignment for layout in layouts)
    return Algorithm(
        tuple(alignments), strides, min(workspace_bytes, _WORKSPACE_WANTED), _with_bias_alignment(operation)
    )


def _alternatives(best: Algorithm, layouts: list[MatrixLayout]) -> list[Algorithm]:
    """Ranks three algorithms, two for narrow strides or one for float64. The second has no workspace."""
    is_aligned = all(alignment == WIDEST_ACCESS for alignment in best.stride_alignments)
    count = 1 if layouts[0].type == F64 else 3 if is_aligned else 2
    others = [dataclasses.replace(best, rank=1, workspace_bytes=0), dataclasses.replace(best, rank=2)]
    return [best, *others][:count]


def _with_bias_alignment(operation: MatmulDesc) -> MatmulDesc:
    """Replaces the bias's address by its alignment, as the heuristic does. Null is the most aligned."""
    return dataclasses.replace(operation, bias=math.gcd(operation.bias, _BEST_ALIGNMENT))


_algorithm_handles: dict[tuple, int] = {}


def _handle_of(algorithm: Algorithm) -> int:
    """Returns an algorithm's handle. Nothing destroys an algorithm, so equal ones share one."""
    key = dataclasses.astuple(algorithm)
    if key not in _algorithm_handles:
        _algorithm_handles[key] = gpu.new_handle(algorithm)
    return _algorithm_handles[key]


def _get_heuristic(handle, operation, a, b, c, d, preference, wanted, results, count, *_):
    _require(_int32(wanted) > 0 and results and count)
    ctypes.c_int32.from_address(count).value = 0
    operation, layouts = _problem(handle, operation, a, b, c, d)
    best = _choose(operation, layouts, gpu.resolve(preference, Preference))
    algorithms = _alternatives(best, layouts)[: _int32(wanted)]
    packed = b"".join(
        _HEURISTIC_RESULT.pack(_handle_of(each), each.workspace_bytes, Status.SUCCESS, 1)
        for each in algorithms
    )
    ctypes.memmove(results, packed, len(packed))
    ctypes.c_int32.from_address(count).value = len(algorithms)


def _matmul(
    handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
    algorithm, workspace, workspace_bytes, stream,
):  # fmt: skip
    permissions = gpu.take_permissions()
    operation, layouts = _problem(handle, operation, a_layout, b_layout, c_layout, d_layout)
    _require(alpha and beta and (operation.bias or not operation.epilogue & BIAS))
    if algorithm:
        algorithm = gpu.resolve(ctypes.c_uint64.from_address(algorithm).value, Algorithm)
    else:
        algorithm = _choose(operation, layouts, Preference(workspace_bytes))
    _require(workspace_bytes >= algorithm.workspace_bytes and workspace % _WORKSPACE_ALIGNMENT == 0)
    scale = ctypes.c_double if operation.scale_type == F64 else ctypes.c_float
    gemm = Gemm(
        operation,
        *(scale.from_address(address).value for address in (alpha, beta)),
        *map(Matrix, "ABCD", (a, b, c, d), layouts),
        (workspace, algorithm.workspace_bytes),
        permissions,
    )
    if dataclasses.replace(operation, bias=algorithm.operation.bias) != algorithm.operation:
        raise Violation(f"the algorithm was chosen for another operation than {operation}")
    _check_alignment(gemm, algorithm)
    _check_overlap(gemm)
    issue_kernel(stream, gemm.run)


def _check_alignment(gemm: Gemm, algorithm: Algorithm) -> None:
    matrices = (gemm.a, gemm.b, gemm.c, gemm.d)
    for matrix, pointer, stride in zip(
        matrices, algorithm.pointer_alignments, algorithm.stride_alignments, strict=True
    ):
        if matrix.address % pointer:
            raise Violation(f"{matrix.name} is misaligned: the preference promised {pointer} bytes")
        if matrix.layout.stride_alignment < min(stride, pointer):
            raise Violation(f"{matrix.name}'s strides are misaligned for the algorithm, chosen for others")
    # Some kernels assume 16 bytes whatever they were told.
    if gemm.bias and gemm.bias.address % (promised := max(algorithm.operation.bias, WIDEST_ACCESS)):
        raise Violation(f"the bias is misaligned: the algorithm may rely on {promised} bytes")


def _check_overlap(gemm: Gemm) -> None:
    d = gemm.d
    in_place = (gemm.c.address, gemm.c.layout) == (d.address, d.layout)
    for matrix in (gemm.a, gemm.b, gemm.bias, gemm.beta and not in_place and gemm.c):
        if matrix and matrix.overlaps(d):
            raise Violation(f"D overlaps {matrix.name}")
    if d.layout.batch > 1 and not d.layout.batch_stride:
        raise Violation("the matrices of D's batch overlap")


def _status_name(status: int, *_) -> int:
    return ctypes.addressof(_STATUS_NAMES.get(_int32(status), _STATUS_NAMES[Status.INTERNAL_ERROR]))


def _create_layout(out, data_type, rows, columns, leading, *_):
    _create(out, MatrixLayout(_int32(data_type), rows, columns, ctypes.c_int64(leading).value))


_CALLS = {
    "Create": lambda out, *_: _create(out, Handle(gpu.thread.device)),
    "MatmulDescCreate": lambda out, compute, scale, *_: _create(
        out, MatmulDesc(_int32(compute), _int32(scale))
    ),
    "MatmulPreferenceCreate": lambda out, *_: _create(out, Preference()),
    "MatrixLayoutCreate": _create_layout,
    "Destroy": functools.partial(_destroy, Handle),
    "MatmulDescDestroy": functools.partial(_destroy, MatmulDesc),
    "MatmulPreferenceDestroy": functools.partial(_destroy, Preference),
    "MatrixLayoutDestroy": functools.partial(_destroy, MatrixLayout),
    "MatmulDescSetAttribute": functools.partial(_set_attribute, MatmulDesc),
    "MatmulPreferenceSetAttribute": functools.partial(_set_attribute, Preference),
    "MatrixLayoutSetAttribute": functools.partial(_set_attribute, MatrixLayout),
    "MatmulAlgoGetHeuristic": _get_heuristic,
    "Matmul": _matmul,
    "GetStatusName": _status_name,
}
