"""Assembles one kernel: scopes, variables, branches, and calls, which are all inlined."""

import math
from array import array
from collections import ChainMap
from dataclasses import dataclass

from ..core import abi
from ..core.abi import Space
from . import asynchronous, memory_access  # noqa: F401  (they register their rules)
from .emitter import Emitter, Symbol, Target
from .lowering import lower
from .parser import Body, Function, Label, Module, Statement, Unmodelled, Variable, elements
from .register_reuse import reuse_registers
from .shared_layout import SharedLayout, lay_out_shared, round_up
from .wgmma import guard_registers

_HARMLESS_DIRECTIVES = {"maxntid", "reqntid", "minnctapersm", "maxnreg", "noreturn", "pragma"}


class UnmodelledStatement(Unmodelled):
    def __init__(self, reason: Unmodelled, statement: Statement):
        super().__init__(str(reason))
        self.statement = statement


@dataclass(frozen=True)
class Program:
    """An assembled kernel, ready for the core."""

    code: bytes
    statements: list[Statement]  # for each instruction
    register_lists: bytes
    constants: bytes
    register_bytes: int
    local_bytes: int
    shared: SharedLayout
    parameters: list[tuple[int, int]]
    max_threads: int | None
    required_block: tuple[int, ...] | None


def assemble(module: Module, kernel: Function, global_addresses: dict[str, int]) -> Program:
    if unknown := kernel.directives.keys() - _HARMLESS_DIRECTIVES:
        raise Unmodelled(f"the directive .{unknown.pop()} is not modelled")
    shared = lay_out_shared(module, kernel)
    assembler = _Assembler(module, global_addresses, shared.addresses)
    assembler.kernel(kernel)
    out, spans, required = assembler.out, assembler.spans, kernel.directives.get("reqntid")
    return Program(
        code=b"".join(instruction.pack() for instruction in out.code),
        statements=[instruction.statement for instruction in out.code],
        register_lists=array("I", out.register_lists).tobytes(),
        constants=b"".join(
            abi.CONSTANT.pack(register.offset, bits // 8, value)
            for (value, bits), register in out.constants.items()
        ),
        register_bytes=out.register_bytes,
        local_bytes=round_up(spans[Space.LOCAL][-1][1], 16) if spans[Space.LOCAL] else 0,
        shared=shared,
        parameters=spans[Space.PARAM],
        max_threads=math.prod(kernel.directives["maxntid"]) if "maxntid" in kernel.directives else None,
        required_block=required and (*required, 1, 1)[:3],
    )


class _Assembler:
    def __init__(self, module: Module, global_addresses: dict[str, int], shared_addresses: dict[str, int]):
        self.module, self.out = module, Emitter()
        self.spans: dict[Space, list[tuple[int, int]]] = {Space.LOCAL: [], Space.PARAM: []}
        self.returns: dict[str, Target] = {}  # for each function being inlined, innermost last
        self.module_scope = self.out.names.maps[0]
        for variable in module.variables:
            if variable.space != "shared":
                self.module_scope[variable.name] = Symbol(Space.GLOBAL, global_addresses[variable.name])
        self.module_scope |= {name: Symbol(Space.SHARED, at) for name, at in shared_addresses.items()}

    def kernel(self, kernel: Function) -> None:
        self._scope(kernel.body, {each.name: self._place(each, Space.PARAM) for each in kernel.parameters})
        self.out.begin(Statement(kernel.first_line, None, "ret", []))
        self.out.emit("exit")
        self._exit_early()
        guarded = guard_registers(self.out)
        reuse_registers(
            self.out.code, {row: bits for row, bits in self.out.declared.items() if row not in guarded}
        )

    def _place(self, variable: Variable, space: Space = Space.LOCAL) -> Symbol:
        """Allocates a variable in local or parameter space."""
        if variable.space in ("global", "const"):
            raise Unmodelled(f"a .{variable.space} variable inside a function is not modelled")
        spans = self.spans[space]
        begin = round_up(spans[-1][1] if spans else 0, variable.alignment)
        spans.append((begin, begin + variable.nbytes))
        return Symbol(space, begin)

    def _scope(self, body: Body, names: dict) -> None:
        out = self.out
        names |= {item.name: Target() for item in body if isinstance(item, Label)}
        out.names = out.names.new_child(names)
        for item in body:
            if isinstance(item, Statement):
                try:
                    self._statement(item)
                except UnmodelledStatement:
                    raise
                except Unmodelled as reason:
                    raise UnmodelledStatement(reason, item) from None
            elif isinstance(item, Label):
                self._last_label = names[item.name]
                self._last_label.pc = len(out.code)
            elif not isinstance(item, Variable):
                self._scope(item, {})
            elif item.space != "shared":  # of which there is one copy, however often its function is inlined
                names[item.name] = self._place(item)
        out.names = out.names.parents

    def _statement(self, statement: Statement) -> None:
        out, operands = self.out, statement.operands
        out.begin(statement)
        match statement.opcode.removesuffix(".uni"):
            case "bra":
                out.emit("_branch", target=out.lookup(operands[0]))
            case "brx.idx":
                self._switch(operands[0], out.lookup(operands[1]).cases)
            case ".branchtargets":
                self._last_label.cases = operands
            case "call":
                self._call(operands)
            case "ret" if self.returns:
                out.emit("_branch", target=next(reversed(self.returns.values())))
            case "ret":
                out.emit("exit")
            case ".pragma":
                pass
            case opcode if opcode.startswith(".reg."):
                out.declare_registers(opcode.removeprefix(".reg."), operands)
            case _:
                lower(out, statement)

    def _skip_unless_guard_holds(self) -> Target:
        """Turns the statement's guard into a branch, for a statement that becomes many."""
        out, after = self.out, Target()
        if out.statement.guard:
            out.guard = (out.guard[0], out.guard[1] ^ 0xFFFFFFFF)
            out.emit("_branch", target=after)
            out.begin(out.statement._replace(guard=None))
        return after

    def _switch(self, index: str, cases: list[str]) -> None:
        out, after = self.out, self._skip_unless_guard_holds()
        for number, label in enumerate(cases):
            out.guard = (out.compute("setp.eq.u32", index, number).offset, 0)
            out.emit("_branch", target=out.lookup(label))
            out.begin(out.statement)
        out.emit("trap")
        after.pc = len(out.code)

    def _call(self, operands: list[str]) -> None:
        out = self.out
        results, name, *arguments = operands if operands[0].startswith("(") else ["()", *operands]
        if name == "__assertfail":
            out.emit("trap")
            return
        if name not in self.module.functions or name in self.returns:
            raise Unmodelled("external, indirect and recursive calls are not modelled")
        callee = self.module.functions[name]
        formal = [variable.name for variable in (*callee.results, *callee.parameters)]
        actual = [out.lookup(each) for group in (results, *arguments) for each in elements(group)]
        caller_names, out.names, out.in_callee = out.names, ChainMap(self.module_scope), True
        self.returns[name] = self._skip_unless_guard_holds()
        self._scope(callee.body, dict(zip(formal, actual, strict=True)))
        self.returns.pop(name).pc = len(out.code)
        out.names, out.in_callee = caller_names, bool(self.returns)

    def _exit_early(self) -> None:
        """Makes a branch to `ret` an exit, so that a shuffle does not wait for lanes that have returned."""
        code = self.out.code
        leave = code[-1]
        for instruction in reversed(code):
            if instruction.target:
                landing = code[instruction.target.pc]
                if (landing.handler, landing.guard) == (leave.handler, leave.guard):
                    instruction.handler = leave.handler
