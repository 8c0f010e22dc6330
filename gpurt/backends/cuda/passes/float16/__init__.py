"""Runs a float32 plan's costly primitives in float16, for a caller who has asked for that.

GEMMs with weights, convolutions and attention take and return float16. Everything else still computes in
float32, and stores its result in float16 only on the way to one of those. So masks, sums, norms and a
residual stream keep their range, and the casts fuse into the kernels beside them.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace

from gpurt.backends.cuda.passes.float16.choice import Float16Choice, WeightRanges
from gpurt.backends.cuda.passes.float16.retyping import PlanRetyper
from gpurt.plan.plan import Plan
from gpurt.prims import Node
from gpurt.prims.tape import Tape, recording
from gpurt.prims.tensor import unlink_nodes


class Float16Converter:
    """Converts one model's plans to float16, scanning the range of each weight only once."""

    def __init__(self, declines: Callable[[Node], str | None]) -> None:
        self._declines = declines
        self._ranges = WeightRanges()

    def convert(self, plan: Plan) -> Plan:
        """Returns the plan in mixed precision, with the same input and output dtypes."""
        retyper, tape = PlanRetyper(Float16Choice(plan, self._ranges)), Tape(self._declines, notes=plan.notes)
        with recording(tape):
            for node in plan.nodes:
                tape.origin = node.origin
                retyper.add(node)
            outputs = tuple(None if each is None else retyper.as_traced(each) for each in plan.outputs)
            in_place = {retyper.as_traced(tensor): index for tensor, index in plan.in_place.items()}
        result = replace(plan, nodes=tape.nodes, outputs=outputs, in_place=in_place)
        weakref.finalize(result, unlink_nodes, result.nodes).atexit = False
        return result
