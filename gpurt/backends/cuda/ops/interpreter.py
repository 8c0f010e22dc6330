"""Assembles any elementwise chain into a program for `kernels/elementwise/interpreter.cuh`."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel, c_type
from gpurt.backends.cuda.steps import Argument, DeviceCheck, reads, writes
from gpurt.dims import Dim
from gpurt.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType
from gpurt.plan.elementwise_fusion import ElementwiseChain
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.scalars import SCALARS

_THREADS = 256
_RANK, _MAX_OPERANDS, _MAX_INSTRUCTIONS = 8, 12, 160
_INSTRUCTION_FIELDS = 7
_Kind = IntEnum("_Kind", ["LOAD", "IMMEDIATE", "COMPUTE", "WHERE", "REQUIRE"], start=0)
_WORKING_TYPES = (BOOL, INT64, UINT64, FLOAT32, FLOAT64)
_SAME = "same"


def _working_type(dtype: DType) -> DType:
    """Returns the dtype to compute `dtype` in, which gives the same results once they are rounded back."""
    if dtype in _WORKING_TYPES:
        return dtype
    if "int" in dtype.name:
        return UINT64 if dtype.name.startswith("u") else INT64
    return FLOAT32


@functools.cache
def _steps() -> dict[Hashable, str]:
    """Returns each step's C++ expression over the bits `a` and `b`. Its opcode is its index here."""

    def read(name: str, dtype: DType) -> str:
        return f"from_bits<{c_type(dtype)}>({name})"

    types = sorted(dtypes.ARITHMETIC | dtypes.NARROW, key=str)
    steps: dict[Hashable, str] = {_SAME: "a"}
    for dtype in types:
        steps[dtype] = f"{c_type(_working_type(dtype))}(widen({read('a', dtype)}))"
    for working in _WORKING_TYPES:
        for dtype in types:
            steps[working, dtype] = f"narrow<{c_type(dtype)}>({read('a', working)})"
        for op, scalar in SCALARS.items():
            if working in scalar.types:
                expression = scalar.cuda.format(read("a", working), read("b", working))
                steps[op, working] = f"{c_type(BOOL if scalar.returns_bool else working)}({expression})"
    return steps


@functools.cache
def _opcodes() -> dict[Hashable, int]:
    return {key: code for code, key in enumerate(_steps())}


@functools.cache
def kernel() -> CudaKernel:
    """Returns the interpreter kernel, with a `switch` over every operation and conversion."""
    cases = (f"    case {code}: return bits_of({each});" for code, each in enumerate(_steps().values()))
    lines = [
        '#include "elementwise/interpreter.cuh"',
        "__device__ __noinline__ u64 step(int code, u64 a, u64 b) {",
        *("  switch (code) {", *cases, "  }", "  return 0;", "}"),
    ]
    constants = {"MAX_OPERANDS": _MAX_OPERANDS, "MAX_INSTRUCTIONS": _MAX_INSTRUCTIONS}
    constants |= {"INSTRUCTION_FIELDS": _INSTRUCTION_FIELDS, **_Kind.__members__}
    return CudaKernel.of(
        "elementwise/map.cu", "map", "\n".join(lines), RANK=_RANK, WIDTH=1, THREADS=_THREADS, **constants
    )


def supports(chain: ElementwiseChain, views: Mapping[Tensor, StridedView], rank: int) -> bool:
    """Whether the chain fits the interpreter's limits."""
    length = len(chain.operands) + len(chain.nodes)
    return rank <= _RANK and len(views) <= _MAX_OPERANDS and length <= _MAX_INSTRUCTIONS


def launch(
    builder: StepBuilder,
    chain: ElementwiseChain,
    views: Mapping[Tensor, StridedView],
    result: StridedView,
    sizes: Sequence[Dim],
    strides: Sequence[Sequence[Dim]],
) -> None:
    """Emits the interpreter on the chain. `strides` are those of `views` and then of `result`."""
    padding = _RANK - len(sizes)
    in_bytes = [
        (*[0] * padding, *(stride * view.dtype.itemsize for stride in each))
        for view, each in zip((*views.values(), result), strides, strict=True)
    ]
    operands: list[Argument] = [*zip(map(reads, views.values()), in_bytes, strict=False)]
    operands += [(None, (0,) * _RANK)] * (_MAX_OPERANDS - len(views))
    text = "its elementwise ops are interpreted, because the compiled model has no kernel for them"
    builder.notes.append(Note.of(NoteKind.NOT_PRECOMPILED, f"{builder.source.origins[0]}: {text}"))
    first_check = len(builder.failures)
    program = _assemble(builder, chain, list(views))
    argument: Argument = (
        *(*operands, (writes(result), in_bytes[-1]), result.dtype.itemsize),
        *(reads(builder.view(prims.literal(program, INT64))), len(program), DeviceCheck(first_check)),
    )
    builder.launch_grid_stride(kernel(), dims.product(sizes), _THREADS, argument, (*[1] * padding, *sizes))


def _assemble(builder: StepBuilder, chain: ElementwiseChain, loaded: list[Tensor]) -> list[list[int]]:
    """Returns the chain as a list of instructions, one for each operand and node."""
    codes = _opcodes()
    registers: dict[Tensor, int] = {}
    program: list[list[int]] = []
    first_check = len(builder.failures)

    def emit(tensor: Tensor, *fields: int) -> None:
        registers[tensor] = len(program)
        program.append([*fields, *[0] * (_INSTRUCTION_FIELDS - len(fields))])

    for tensor in chain.operands:
        if tensor in loaded:
            emit(tensor, _Kind.LOAD, loaded.index(tensor), tensor.dtype.itemsize)
        else:
            bits = prims.known_value(tensor).tobytes().ljust(8, b"\0")
            emit(tensor, _Kind.IMMEDIATE, int.from_bytes(bits, "little", signed=True))
    for node in chain.nodes:
        operands, (made,) = [registers[tensor] for tensor in node.operands], node.outputs
        if node.primitive is prims.WHERE:
            emit(made, _Kind.WHERE, *operands)
        elif node.primitive is prims.REQUIRE:
            check = builder.check(node.attributes["message"], node.origin).index - first_check
            emit(made, _Kind.REQUIRE, *operands, check, codes[made.dtype])
        else:
            steps = (codes[step] for step in _three_steps(node))
            emit(made, _Kind.COMPUTE, operands[0], operands[-1], 0, *steps)
    return program


def _three_steps(node: Node) -> tuple[Hashable, Hashable, Hashable]:
    """Returns the keys of the steps that widen a node's inputs, compute it, and round its output."""
    given, made = node.operands[0].dtype, node.outputs[0].dtype
    working = _working_type(given)
    if node.primitive is prims.CAST:
        return given, _SAME, (working, made)
    return given, (node.attributes["op"], working), (_working_type(made), made)
