"""The order of the passes that serve every backend.

1. Pattern rewrites (`rewrites/`), in `apply_rewrites`. The runtime then sets aside the outputs that need no
   kernel (`runtime/output_routing.py`).
2. Last-token slicing (`last_token.py`), in `make_plan`.
3. In-place updates, in `make_plan`. The backend's `prepare` then gets the plan.
4. Excess precision (`excess_precision.py`).
5. Elementwise fusion (`elementwise_fusion.py`).

The backend calls the last two, since it chooses which tensors to widen and which nodes to fuse. CUDA's own
passes, before and after those, are in `backends/cuda/passes/pipeline.py`.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace

from gpurt.dims import SymbolScope
from gpurt.plan.bindings import BufferBindings
from gpurt.plan.last_token import hoist_slices
from gpurt.plan.plan import Plan, count_readers
from gpurt.plan.rewrites import RULES
from gpurt.plan.rewrites.graph import RewriteGraph
from gpurt.prims import Node, Tensor
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.tape import RUN_NUMBER
from gpurt.prims.tensor import unlink_nodes
from gpurt.trace import Trace


def apply_rewrites(trace: Trace, declines: Callable[[Node], str | None]) -> Trace:
    """Replaces decomposed patterns with fused primitives. It consumes the nodes of `trace`."""
    graph = RewriteGraph(trace.nodes, trace.outputs, declines)
    nodes = graph.rewrite(RULES)
    return replace(trace, nodes=nodes, outputs=tuple(graph.outputs), notes=[*trace.notes, *graph.notes])


def make_plan(scope: SymbolScope, bindings: BufferBindings, inputs: tuple[Tensor, ...], trace: Trace) -> Plan:
    """Turns a rewritten trace into a plan. Each run number that it uses becomes an extra host input."""
    numbers = [node.outputs[0] for node in trace.nodes if node.primitive is RUN_NUMBER]
    nodes = hoist_slices([node for node in trace.nodes if node.primitive is not RUN_NUMBER], trace.outputs)
    for tensor in numbers:
        tensor.node = None
    bindings = bindings._replace(inputs=(*bindings.inputs, *["cpu"] * len(numbers)))
    plan = Plan(scope, bindings, (*inputs, *numbers), nodes, trace.outputs, {}, list(trace.notes))
    weakref.finalize(plan, unlink_nodes, plan.nodes).atexit = False
    _mark_in_place_updates(plan)
    return plan


def _mark_in_place_updates(plan: Plan) -> None:
    """Records the outputs that can be computed in the input that they alias, and notes why others cannot."""
    readers = count_readers(plan.nodes, plan.outputs)
    for output_index, input_index in plan.bindings.aliased:
        source, result = plan.inputs[input_index], plan.outputs[output_index]
        if result is None or result.node is None:
            continue
        node = result.node
        updated = node.primitive.updates.get(node.outputs.index(result))
        if updated is None or node.inputs[updated] is not source or source.shape != result.shape:
            reason = "it is not an update of that input"
        elif readers[source] > 1:
            reason = "something else reads that input"
        else:
            plan.in_place[result] = input_index
            continue
        text = f"{node.origin}: output {output_index} is copied over input {input_index}, because {reason}"
        plan.notes.append(Note.of(NoteKind.NOT_IN_PLACE, text))
