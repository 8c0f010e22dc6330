"""Lowers a plan to kernel launches: runs `passes.pipeline`, and calls each node's registered lowering."""

import functools

from gpurt import dims, errors
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import gemm, maps, norms
from gpurt.backends.cuda.ops.registry import LOWERINGS, declines_fused
from gpurt.backends.cuda.passes import pipeline
from gpurt.backends.cuda.steps import SizesBuffer, WeightBuffer, with_costs_counted_once
from gpurt.backends.cuda.target import CudaTarget
from gpurt.plan.plan import Plan, origins_of
from gpurt.plan.views import Buffer, StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.node_errors import NODE_ERRORS, error_for_node
from gpurt.prims.notes import Note, NoteKind


def lower(plan: Plan, target: CudaTarget) -> StepBuilder:
    """Returns a builder with all of the plan's steps. Tuning calls it again after changing a choice."""
    builder = StepBuilder(plan, target, maps.copy)
    kernels = pipeline.KernelSupport(
        functools.partial(declines_fused, target=target),
        lambda fused, norm_inputs: gemm.why_not_epilogue(fused, target, norm_inputs),
        gemm.why_not_prologue,
        norms.why_not_fused,
        gemm.takes_any_epilogue,
    )
    nodes, builder.formats, builder.destinations = pipeline.run_graph_passes(plan, kernels, builder.notes)
    for node in nodes:
        _lower_or_unfuse(builder, node)
    builder.begin(None, ("an output",))
    taken = {view.buffer for view in builder.inputs}
    builder.outputs = [_output_view(builder, i, tensor, taken) for i, tensor in enumerate(plan.outputs)]
    views, locations = (*builder.inputs, *builder.outputs), (*plan.bindings.inputs, *plan.bindings.outputs)
    callers = {view.buffer for view, where in zip(views, locations, strict=True) if view and where != "cpu"}
    steps = with_costs_counted_once(builder.steps)
    builder.steps = pipeline.run_step_passes(steps, callers, target, builder.notes)
    return builder


def _lower_or_unfuse(builder: StepBuilder, node: Node) -> None:
    """Lowers a node, unfused if a compiled model lacks its fused kernel. It always has the parts."""
    if builder.emit_if_precompiled(functools.partial(_lower_node, node=node)):
        return
    if parts := pipeline.unfuse(node):
        text = f"{node.origin}: it runs unfused, because the compiled model has no fused kernel for it"
        builder.notes.append(Note.of(NoteKind.NOT_PRECOMPILED, text))
    for part in parts or [node]:
        _lower_node(builder, part)


def _lower_node(builder: StepBuilder, node: Node) -> None:
    builder.begin(node, origins_of(node))
    if all(tensor.size == 0 for tensor in node.outputs):
        for tensor in node.outputs:
            builder.result(tensor)
    elif node.primitive in LOWERINGS:
        try:
            LOWERINGS[node.primitive].lower(builder, node)
        except NODE_ERRORS as fault:
            raise error_for_node(node.origin, fault)  # noqa: B904
    else:
        raise errors.NotImplemented(f"{node.origin}: the CUDA provider has no kernel for {node.primitive}")


def _output_view(
    builder: StepBuilder, index: int, tensor: Tensor | None, taken: set[Buffer]
) -> StridedView | None:
    """Returns an output as a whole buffer of its own, so that kernels can write the caller's memory."""
    if tensor is None:
        return None
    view = builder.view(tensor)
    is_whole = view.is_dense and dims.same(view.size * view.dtype.itemsize, view.buffer.nbytes)
    shared = dict(builder.plan.bindings.aliased).get(index)
    if is_whole and shared is not None and view.buffer is builder.inputs[shared].buffer:
        return view
    if not is_whole or view.buffer in taken or isinstance(view.buffer, WeightBuffer | SizesBuffer):
        view = builder.copied(view)
    taken.add(view.buffer)
    return view
