"""Turns a form's name and operands into an instruction: names, registers, constants and operand types."""

import functools
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core import abi
from .parser import Statement, Unmodelled, bit_width, literal_bits

_ROW_BYTES = 4 * abi.LANES
_ROUNDING = re.compile(r"\.(r[nzmp])(i?)(?=\.)")
_DISPLACED = re.compile(r"([^+]+?)(?:\+?((?<=\+)\w+|-\w+))?")
_width = functools.cache(bit_width)


class Register(NamedTuple):
    offset: int
    bits: int


class Symbol(NamedTuple):
    space: abi.Space
    address: int


@dataclass
class Target:
    """A branch target."""

    pc: int | None = None
    cases: list[str] = field(default_factory=list)  # where the label names a `.branchtargets` list


@dataclass(slots=True)
class Instruction:
    statement: Statement
    handler: int
    guard: tuple[int, int]
    operands: list[int]
    addresses: list[tuple[int, int, int]]
    rounding: int
    results: int  # how many of the first operands it writes
    space: int = 0
    flags: int = 0
    target: Target | None = None

    def registers(self) -> list[int]:
        return [*self.operands, self.guard[0], *(base for base, nbytes, _ in self.addresses if nbytes)]

    def overwritten(self) -> set[int]:
        """The registers whose earlier values are dead in every running lane."""
        if self.guard != abi.UNGUARDED:
            return set()
        return set(self.operands[: self.results]).difference(self.registers()[self.results :])

    def rename(self, rows: dict[int, int]) -> None:
        self.operands = [rows.get(register, register) for register in self.operands]
        self.guard = (rows.get(self.guard[0], self.guard[0]), self.guard[1])
        self.addresses = [(rows.get(base, base), *rest) for base, *rest in self.addresses]

    def pack(self) -> bytes:
        operands = self.operands + [0] * (abi.MAX_OPERANDS - len(self.operands))
        first, second, *_ = *self.addresses, (0, 0, 0), (0, 0, 0)
        pc = self.target.pc if self.target else abi.NO_TARGET
        return abi.INSTRUCTION.pack(
            self.handler, *self.guard, *operands, *first, *second, pc, self.space, self.flags, self.rounding
        )


Operand = str | int | Register


@functools.cache
def find_form(name: str) -> tuple[abi.Form, int]:
    """The form that runs `name`, and its rounding mode."""
    forms = abi.forms()
    if name in forms:
        return forms[name], 0
    if rounding := _ROUNDING.search(name):
        general = name.replace(rounding[0], ".rnd" + rounding[2], 1)
        if general in forms:
            return forms[general], abi.ROUNDINGS.index(rounding[1])
    elif name.startswith(("add.", "sub.", "mul.")):
        return find_form(name.replace(".", ".rn.", 1))
    raise Unmodelled("the instruction form is not modelled")


class Emitter:
    """Collects a kernel's instructions, and allocates its registers and constants."""

    def __init__(self):
        self.code: list[Instruction] = []
        self.constants: dict[tuple[int, int], Register] = {}
        self.register_bytes = 0
        self.declared: dict[int, int] = {}  # the width of each register that the PTX declares
        self.register_lists: list[int] = []  # those of each wgmma
        self.in_callee = False  # whose parameters live in local memory
        self.names = ChainMap({name: self.new_register(32) for name in abi.SPECIAL_REGISTERS})
        self.names["_"] = self._sink = self.new_register(64)
        self.carry = self.new_register(1)
        self._temporaries: dict[tuple[int, int], Register] = {}

    def begin(self, statement: Statement) -> None:
        """Starts a statement: what is emitted next takes its guard, and may reuse every temporary."""
        self.statement, self._temporaries_used, self.guard = statement, 0, abi.UNGUARDED
        if statement.guard:
            self.guard = (
                self.lookup(statement.guard.lstrip("!")).offset,
                0xFFFFFFFF * ("!" in statement.guard),
            )

    def new_register(self, bits: int) -> Register:
        register = Register(self.register_bytes, bits)
        self.register_bytes += _ROW_BYTES * (2 if bits == 64 else 1)
        return register

    def temporary(self, bits: int) -> Register:
        self._temporaries_used += 1
        key = (self._temporaries_used, bits)
        if key not in self._temporaries:
            self._temporaries[key] = self.new_register(bits)
        return self._temporaries[key]

    def constant(self, value: int, bits: int) -> Register:
        key = (value, 64 if bits == 64 else 32)
        if key not in self.constants:
            self.constants[key] = self.new_register(key[1])
        return self.constants[key]._replace(bits=bits)

    def declare_registers(self, type_name: str, names: list[str]) -> None:
        if not re.fullmatch(r"pred|[bsuf](8|16|32|64)|b?f16(x2)?", type_name):
            raise Unmodelled("the register type is not modelled")
        for name in names:
            stem, _, count = name.rstrip(">").partition("<")
            # Only the width for now: a register gets its row when it is first used.
            numbered = [f"{stem}{i}" for i in range(int(count))] if count else [name]
            self.names.update(dict.fromkeys(numbered, _width(type_name)))

    def lookup(self, name: str) -> Register | Symbol | Target | None:
        for scope in self.names.maps:
            if (found := scope.get(name)) is not None:
                if isinstance(found, int):
                    found = scope[name] = self.new_register(found)
                    self.declared[found.offset] = found.bits
                return found
        return None

    def emit(self, name: str, *operands: Operand, loose: bool = False, **fields) -> None:
        """Appends an instruction. With `loose`, registers may be wider than the form's operands."""
        form, rounding = find_form(name)
        if len(operands) != len(form.operands):
            raise Unmodelled("that number of operands is not modelled")
        offsets, addresses, extensions = [], [], []
        for operand, kind in zip(operands, form.operands, strict=True):
            if kind == "@":
                addresses.append(self._address(operand))
                continue
            type_name = kind.lstrip("=")
            register, bits = self.register(operand, type_name, loose), _width(type_name)
            if register.bits == 64 and bits < 64 and register is not self._sink:
                wide, register = register, self.temporary(32)
                if kind.startswith("="):
                    extensions.append(("cvt.s64.s32" if kind[1] == "s" else "cvt.u64.u32", wide, register))
                else:
                    self.emit("cvt.u32.u64", register, wide)
            offsets.append(register.offset)
        results = sum(kind[0] == "=" for kind in form.operands)
        self.code.append(
            Instruction(
                self.statement, form.handler, self.guard, offsets, addresses, rounding, results, **fields
            )
        )
        for extension in extensions:
            self.emit(*extension)

    def compute(self, name: str, *sources: Operand) -> Register:
        """Emits an instruction whose result goes to a temporary."""
        result = self.temporary(_width(find_form(name)[0].operands[0]))
        self.emit(name, result, *sources)
        return result

    def base_of(self, address: str) -> tuple[Register | Symbol | str, int]:
        base, displacement = _DISPLACED.fullmatch(address.strip("[]")).groups()
        return self.lookup(base) or base, int(displacement or "0", 0)

    def register(self, operand: Operand, type_name: str, loose: bool = False) -> Register:
        bits = _width(type_name)
        found = operand if isinstance(operand, Register) else self.lookup(operand := str(operand))
        if isinstance(found, Register):
            if found.bits == bits or found is self._sink or (loose and found.bits > bits > 1):
                return found
            raise Unmodelled(f"a {found.bits}-bit register as a .{type_name} operand is not modelled")
        if operand.startswith("!"):
            return self.compute("not.pred", operand[1:])
        base, displacement = self.base_of(operand)
        if isinstance(base, Symbol):
            return self.constant(base.address + displacement, bits)
        value = abi.LANES if operand == "WARP_SZ" else literal_bits(operand, type_name)
        return self.constant(0xFFFFFFFF * value if bits == 1 else value, bits)

    def _address(self, operand: str) -> tuple[int, int, int]:
        base, displacement = self.base_of(operand)
        if isinstance(base, Register):
            return base.offset, base.bits // 8, displacement
        return 0, 0, displacement + (base.address if isinstance(base, Symbol) else literal_bits(base, "u32"))
