"""Expresses PTX instructions in the core's forms.

An instruction with no rule here must be a form under its own name. A rule takes out the modifiers that it
understands and leaves the others in the name, where they match no form, so none is ever ignored.
"""

import re
from collections.abc import Callable

from .emitter import Emitter, Operand, find_form
from .parser import Statement, Unmodelled, bit_width, elements

Rule = Callable[[Emitter, list[str], list[str]], None]
_RULES: dict[str, Rule] = {}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}


def lower(out: Emitter, statement: Statement) -> None:
    parts = statement.opcode.split(".")
    _RULES.get(parts[0], arithmetic)(out, parts, statement.operands)


def rule(*instructions: str) -> Callable[[Rule], Rule]:
    """Registers a function as the lowering of these PTX instructions."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(instructions, function))
        return function

    return register


def take(parts: list[str], *modifiers: str) -> str | None:
    """Removes the first of `modifiers` that is present, and returns it."""
    for modifier in modifiers:
        if modifier in parts:
            parts.remove(modifier)
            return modifier
    return None


def flatten(operands: list[Operand]) -> list[Operand]:
    return [member for each in operands for member in (elements(each) if isinstance(each, str) else [each])]


def _is_float(type_name: str) -> bool:
    return re.match(r"=?b?f\d", type_name) is not None


def arithmetic(out: Emitter, parts: list[str], operands: list[Operand]) -> None:
    """Runs `.ftz`, `.sat` and `.relu` as instructions of their own, around the plain form."""
    converts = parts[0] == "cvt"
    float_result = _is_float(parts[-2 if converts else -1])
    flushes, clamp = take(parts, "ftz"), float_result and take(parts, "sat", "relu")
    name, operands = ".".join(parts), flatten(operands)
    if not (flushes or clamp):
        out.emit(name, *operands, loose=converts)
        return
    result_type, *source_types = (kind.lstrip("=") for kind in find_form(name)[0].operands)
    flushed = flushes and ("f32" if converts else parts[-1])
    result, *sources = operands
    for i, type_name in enumerate(source_types):
        if type_name == flushed:
            sources[i] = out.compute(f"_ftz.{flushed}", sources[i])
    out.emit(name, result, *sources, loose=converts)
    if result_type == flushed:
        out.emit(f"_ftz.{flushed}", result, result)
    if clamp:
        out.emit(f"_{clamp}.{result_type}", result, result)


@rule("mov")
def _move(out, parts, operands):
    result, source = map(elements, operands)
    if source[0] in ("%clock64", "%globaltimer"):
        out.emit("_clock", *result)
        return
    if parts[-1] != "pred":
        parts[-1] = f"b{bit_width(parts[-1])}"
    if len(source) > 1:
        parts[0] = f"_pack{len(source)}"
    elif len(result) > 1:
        parts[0] = f"_unpack{len(result)}"
    out.emit(".".join(parts), *result, *source)


@rule("selp")
def _select(out, parts, operands):
    # A float literal means something else to the untyped form, so it becomes a constant first.
    values = [out.register(operand, parts[-1]) for operand in operands[1:3]]
    out.emit(".".join([*parts[:-1], f"b{bit_width(parts[-1])}"]), operands[0], *values, operands[3])


def _compare(out: Emitter, parts: list[str], sources: list[Operand], results: list[Operand]) -> None:
    """Sets a predicate and its complement, or one predicate for each half of a pair."""
    parts = ["setp", _UNSIGNED_COMPARISONS.get(parts[1], parts[1]), *parts[2:]]
    logic = take(parts, "and", "or", "xor")
    if not logic and len(results) == 1:
        arithmetic(out, parts, [*results, *sources])
        return
    outcomes = [out.temporary(1), out.temporary(1)]
    if parts[-1].endswith("x2"):
        halves = [(out.temporary(16), out.temporary(16)) for _ in range(2)]
        for pair, source in zip(halves, sources, strict=False):
            out.emit("_unpack2.b32", *pair, source)
        for outcome, left, right in zip(outcomes, *halves, strict=True):
            arithmetic(out, [*parts[:-1], parts[-1].removesuffix("x2")], [outcome, left, right])
    else:
        arithmetic(out, parts, [outcomes[0], *sources[:2]])
        out.emit("not.pred", outcomes[1], outcomes[0])
    if logic:
        outcomes = [out.compute(f"{logic}.pred", outcome, sources[2]) for outcome in outcomes]
    for result, outcome in zip(results, outcomes, strict=False):
        out.emit("mov.pred", result, outcome)


@rule("setp")
def _set_predicate(out, parts, operands):
    _compare(out, parts, operands[1:], operands[0].split("|"))


@rule("set")
def _set(out, parts, operands):
    result_type, paired = parts.pop(-2), parts[-1].endswith("x2")
    outcomes = [out.temporary(1) for _ in range(1 + paired)]
    _compare(out, parts, operands[1:], outcomes)
    true = _FLOAT_ONE.get(result_type.removesuffix("x2"), -1)
    if paired:
        out.emit("_pack2.b32", operands[0], *(out.compute("selp.b16", true, 0, each) for each in outcomes))
    else:
        out.emit(f"selp.b{bit_width(result_type)}", operands[0], true, 0, *outcomes)


@rule("add", "sub", "mad", "addc", "subc", "madc")
def _with_carry(out, parts, operands):
    carries_in, carries_out = parts[0].endswith("c"), take(parts, "cc")
    if not (carries_in or carries_out):
        arithmetic(out, parts, operands)
        return
    operation, (result, *sources) = parts[0][:3], operands
    if operation == "mad":
        sources = [out.compute(".".join(["mul", *parts[1:]]), *sources[:2]), sources[2]]
        operation, parts = "add", ["add", parts[-1]]
    suffix = ".".join([*parts[1:-1], f"b{bit_width(parts[-1])}"])
    sources.append(out.carry if carries_in else 0)
    carry = out.compute(f"_{operation}.carry.{suffix}", *sources)
    out.emit(f"_{operation}.{suffix}", result, *sources)
    if carries_out:
        out.emit("mov.pred", out.carry, carry)


@rule("shfl", "elect")
def _with_predicate_result(out, parts, operands):
    value, _, predicate = operands[0].partition("|")
    out.emit(".".join(parts), value, predicate or "_", *operands[1:])


@rule("bar", "barrier")
def _barrier(out, parts, operands):
    if parts[1] == "warp":
        out.emit(".".join(parts), *operands)
        return
    take(parts, "cta")
    take(parts, "aligned")
    name, operands = ".".join(["_bar", *parts[1:]]), list(operands)
    if len(operands) < len(find_form(name)[0].operands):
        operands.insert(2 if "red" in parts else 1, 0)  # a count of 0 stands for the whole block
    out.emit(name, *operands)


@rule("nanosleep", "prefetch")
def _hint(out, parts, operands):
    if not re.fullmatch(
        r"nanosleep\.u32|prefetch((\.global)?\.L[12](::evict_\w+)?|\.tensormap)", ".".join(parts)
    ):
        raise Unmodelled("the instruction form is not modelled")
