"""Lowers `wgmma.mma_async`, and guards its registers against other instructions."""

import re
from collections import defaultdict
from dataclasses import replace

from ..core import abi
from .emitter import Emitter, Instruction
from .lowering import rule
from .parser import Unmodelled, elements

_MMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k\d+\.(\w+\.\w+\.\w+)")
_A_IN_REGISTERS, _NEGATED, _TRANSPOSED_A, _TRANSPOSED_B = 1, 2, 4, 8  # as in wgmma_forms.cpp


@rule("wgmma")
def _wgmma(out, parts, operands):
    if parts[1] != "mma_async":
        out.emit(".".join(parts), *operands)
        return
    if not (mma := _MMA.fullmatch(".".join(parts))):
        raise Unmodelled("the instruction form is not modelled")
    d, a, b, scale_d, *immediates = operands
    in_registers, accumulators = a.startswith("{"), elements(d)
    # Integers have no immediates, TF32 has only the two signs, and A in registers cannot be transposed.
    signs, transposes = [int(each, 0) for each in immediates[:2]], [int(each, 0) for each in immediates[2:]]
    transposed_a, transposed_b = [0, 0, *transposes][-2:]
    options = _A_IN_REGISTERS * in_registers | _NEGATED * (signs.count(-1) == 1)
    options |= _TRANSPOSED_A * transposed_a | _TRANSPOSED_B * transposed_b
    descriptors = (0 if in_registers else a, b)
    out.emit(f"_wgmma.{mma[1]}", len(out.register_lists), len(accumulators), options, *descriptors, scale_d)
    listed = [*accumulators, *(elements(a) if in_registers else [])]
    out.register_lists += [out.register(name, "b32").offset for name in listed]


def guard_registers(out: Emitter) -> set[int]:
    """Puts a check before each instruction that names a wgmma's register, or a copy of one. Returns those."""
    if not out.register_lists:
        return set()
    move = abi.forms()["mov.b32"].handler
    guarded = _with_copies(out, [each for each in out.code if each.handler == move])
    code, new_pcs = [], []
    for instruction in out.code:
        new_pcs.append(len(code))
        if instruction.handler != move:
            registers, count = instruction.registers(), instruction.results
            code += [_check(instruction, "read", each) for each in registers[count:] if each in guarded]
            code += [_check(instruction, "write", each) for each in registers[:count] if each in guarded]
        elif instruction.operands[0] in guarded:
            code.append(_check(instruction, "copy", *instruction.operands))
        code.append(instruction)
    for target in {id(each.target): each.target for each in code if each.target}.values():
        target.pc = new_pcs[target.pc]
    out.code = code
    return guarded


def _with_copies(out: Emitter, moves: list[Instruction]) -> set[int]:
    neighbours = defaultdict(list)
    for to, source in (move.operands for move in moves):
        neighbours[to].append(source)
        neighbours[source].append(to)
    found, waiting = set(), list(out.register_lists)
    while waiting:
        if (register := waiting.pop()) not in found and register in out.declared:
            found.add(register)
            waiting += neighbours[register]
    return found


def _check(instruction: Instruction, access: str, *registers: int) -> Instruction:
    handler = abi.forms()[f"_wgmma.check_{access}"].handler
    return replace(
        instruction, handler=handler, operands=list(registers), addresses=[], results=0, target=None
    )
