"""Lets short-lived PTX registers share storage, which is a row of 32 lanes for each.

PTX gives nearly every value its own register, and a row for each would overflow the host's caches.
"""

from collections import defaultdict

from .emitter import Instruction


def reuse_registers(code: list[Instruction], widths: dict[int, int]) -> None:
    """Renames the registers among `widths` that are written and then used in one straight run of code."""
    last_use = _straight_run_lifetimes(code, widths)
    renamed: dict[int, int] = {}
    spare_rows: dict[int, list[int]] = defaultdict(list)
    for pc, instruction in enumerate(code):
        used = [register for register in dict.fromkeys(instruction.registers()) if register in last_use]
        for register in used:
            if register not in renamed:
                spare = spare_rows[widths[register]]
                renamed[register] = spare.pop() if spare else register
        instruction.rename(renamed)
        for register in used:
            if last_use[register] == pc:
                spare_rows[widths[register]].append(renamed[register])


def _straight_run_lifetimes(code: list[Instruction], candidates: dict[int, int]) -> dict[int, int]:
    entry_points = {instruction.target.pc for instruction in code if instruction.target}
    run, born_in, last_use = 0, {}, {}
    for pc, instruction in enumerate(code):
        run += pc in entry_points
        overwritten = instruction.overwritten()
        for register in instruction.registers():
            if register not in born_in:
                born_in[register] = run if register in overwritten and register in candidates else None
            if born_in[register] == run:
                last_use[register] = pc
            else:
                born_in[register] = None
    return {register: pc for register, pc in last_use.items() if born_in[register] is not None}
