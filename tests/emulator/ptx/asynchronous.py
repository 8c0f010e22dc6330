"""Lowering rules for asynchronous copies and mbarriers."""

import re

from ..core.abi import Space
from .emitter import Emitter, Register, Symbol
from .lowering import rule, take
from .memory_access import take_qualifiers
from .parser import Unmodelled, elements

_BULK_COPY = re.compile(r"shared::(cta|cluster)\.global\.mbarrier::complete_tx::bytes")
_TENSOR_COPY = re.compile(
    r"tensor\.([1-5])d\.shared::(?:cta|cluster)\.global(?:\.(tile|im2col))?\.mbarrier::complete_tx::bytes"
)


@rule("cp")
def _copy(out, parts, operands):
    if parts[2] in ("ca", "cg"):
        _copy_async(out, parts, operands)
    elif parts[2] == "bulk":
        _copy_bulk(out, parts, operands)
    elif parts[2] == "mbarrier":
        fields = _mbarrier_fields(out, parts, operands)
        out.emit("_" + ".".join(parts), *operands, **fields)
    else:
        out.emit(".".join(parts), *operands)


def _copy_async(out: Emitter, parts: list[str], operands: list[str]) -> None:
    take(parts, "global")
    fields, (destination, source, size, *rest) = take_qualifiers(out, parts, operands)
    size = int(size, 0)
    source_size = rest[0] if rest else size
    if rest and getattr(out.lookup(source_size.lstrip("!")), "bits", 0) == 1:  # "ignore the source"
        source_size = out.compute("selp.b32", 0, size, source_size)
    out.emit(f"_{'.'.join(parts)}.{size}", destination, source, source_size, **fields)


def _copy_bulk(out: Emitter, parts: list[str], operands: list[str]) -> None:
    if take(parts, "L2::cache_hint"):
        operands = operands[:-1]
    if parts[3:] == ["prefetch", "L2", "global"]:
        out.emit("_cp.async.bulk.prefetch", *operands)
    elif re.fullmatch(r"prefetch\.tensor\.[1-5]d\.L2\.global(\.tile)?", ".".join(parts[3:])):
        pass  # a map keeps it within bounds
    elif _BULK_COPY.fullmatch(".".join(parts[3:])):
        out.emit("_cp.async.bulk", *operands[:3], _shared_address(out, operands[3]))
    elif form := _TENSOR_COPY.fullmatch(".".join(parts[3:])):
        target, tensor_map, coordinates, _, barrier, *offsets = operands  # the parser splits `[map, {...}]`
        out.emit(
            f"_cp.async.bulk.tensor.{form[2] or 'tile'}",
            *(target, tensor_map, int(form[1]), _shared_address(out, barrier)),
            *[*elements(coordinates), 0, 0, 0, 0][:5],
            *[*elements("".join(offsets)), 0, 0, 0][:3],
        )
    else:
        raise Unmodelled("the instruction form is not modelled")


def _shared_address(out: Emitter, operand: str) -> Register | int:
    base, displacement = out.base_of(operand)
    if isinstance(base, Symbol):
        return base.address + displacement
    return out.compute("add.u32", _low_word(out, base), displacement)


def _low_word(out: Emitter, value: Register | str) -> Register | str:
    return out.compute("cvt.u32.u64", value) if getattr(value, "bits", 0) == 64 else value


def _mbarrier_fields(out: Emitter, parts: list[str], operands: list[str]) -> dict:
    """Removes the default qualifiers of an mbarrier instruction, and returns its state space."""
    for default in ("b64", "cta", "acquire" if "wait" in parts[1] else "release"):
        take(parts, default)
    if parts[1] == "expect_tx":
        take(parts, "relaxed")
    return {"space": Space.SHARED if take(parts, "shared", "shared::cta") else Space.GENERIC}


@rule("mbarrier")
def _mbarrier(out, parts, operands):
    fields = _mbarrier_fields(out, parts, operands)
    match parts[1:]:
        case ["arrive"]:
            out.emit("_mbarrier.arrive", *operands[:2], *(operands[2:] or [1]), 0, **fields)
        case ["arrive", "expect_tx"]:
            out.emit("_mbarrier.arrive", *operands[:2], 1, operands[2], **fields)
        case ["expect_tx"]:
            out.emit("_mbarrier.arrive", "_", operands[0], 0, operands[1], **fields)
        case ["try_wait" | "test_wait" as wait, "parity"]:  # a fourth operand only hints at a time limit
            out.emit(f"_mbarrier.{wait}", *operands[:3], **fields)
        case ["try_wait" | "test_wait" as wait]:  # on the phase that an arrival returned
            parity = out.compute("and.b32", _low_word(out, out.register(operands[2], "b64")), 1)
            out.emit(f"_mbarrier.{wait}", *operands[:2], parity, **fields)
        case _:
            out.emit("_" + ".".join(parts), *operands, **fields)
