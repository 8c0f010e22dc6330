"""Lowers a whole plan to launches: runs CUDA's passes in order, and gives each node to its lowering."""

import functools
from collections.abc import Sequence

from gpurt import dims, errors
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import gemm, maps, norms
from gpurt.backends.cuda.ops.registry import LOWERINGS, declines_fused
from gpurt.backends.cuda.passes import buckets
from gpurt.backends.cuda.passes.concat_in_place import concat_destinations
from gpurt.backends.cuda.passes.dependent_launch import with_dependent_launches
from gpurt.backends.cuda.passes.epilogue_fusion import fuse_epilogues, unfuse_epilogue
from gpurt.backends.cuda.passes.excess_precision import keep_range
from gpurt.backends.cuda.passes.gate_splitting import split_gates
from gpurt.backends.cuda.passes.gemm_fusion import fuse_gemms
from gpurt.backends.cuda.passes.horizontal_fusion import fuse_horizontally
from gpurt.backends.cuda.passes.memory_format import MemoryFormats
from gpurt.backends.cuda.passes.multi_output_fusion import fuse_extra_outputs
from gpurt.backends.cuda.passes.norm_fusion import fuse_norms, unfuse_norm
from gpurt.backends.cuda.passes.quantized_chains import end_chains_at_bytes
from gpurt.backends.cuda.passes.reduction_fusion import fuse_reductions, unfuse_reduction
from gpurt.backends.cuda.passes.repeat_fusion import fuse_repeats
from gpurt.backends.cuda.passes.view_sinking import sink_views
from gpurt.backends.cuda.steps import SizesBuffer, WeightBuffer
from gpurt.backends.cuda.target import CudaTarget
from gpurt.plan.fusion import fuse_chains
from gpurt.plan.plan import Plan, origins_of
from gpurt.plan.views import Buffer, View
from gpurt.prims import NORMALIZE, Node, Tensor
from gpurt.prims.blame import FAULTS, blame
from gpurt.prims.notes import Note, NoteKind


def lower(plan: Plan, target: CudaTarget) -> StepBuilder:
    """It may be called again for the same plan, as it is when tuning has changed a choice."""
    builder = StepBuilder(plan, target, maps.copy)
    nodes = _fuse(plan, target, builder.notes)
    builder.formats = MemoryFormats(nodes, plan.outputs)
    builder.destinations = concat_destinations(nodes, plan.outputs, builder.formats)
    for node in nodes:
        _lower_whole_or_in_parts(builder, node)
    builder.begin(None, ("an output",))
    taken = {view.buffer for view in builder.inputs}
    builder.outputs = [_own_buffer(builder, i, tensor, taken) for i, tensor in enumerate(plan.outputs)]
    buckets.round_rows(builder)
    builder.steps = with_dependent_launches(builder.steps, target)
    return builder


def _fuse(plan: Plan, target: CudaTarget, notes: list[Note]) -> Sequence[Node]:
    declines = functools.partial(declines_fused, target=target)
    fuse_horizontally(plan, declines)
    split_gates(plan, declines)
    fuse_repeats(plan, declines)
    sink_views(plan, declines)
    keep_range(plan, declines)
    nodes = fuse_chains(plan.nodes, plan.outputs)
    nodes = end_chains_at_bytes(nodes, plan.outputs)
    nodes = fuse_reductions(nodes, plan.outputs)
    nodes = fuse_epilogues(nodes, plan.outputs, notes)
    norm_inputs = {node.operands[0] for node in nodes if node.primitive is NORMALIZE}
    why_not_epilogue = functools.partial(gemm.why_not_epilogue, target=target, norm_inputs=norm_inputs)
    nodes = fuse_gemms(nodes, plan.outputs, why_not_epilogue, gemm.why_not_prologue, notes)
    nodes = fuse_norms(nodes, plan.outputs, norms.why_not_chained, notes)
    return fuse_extra_outputs(nodes, gemm.takes_any_epilogue, notes)


def _lower_whole_or_in_parts(builder: StepBuilder, node: Node) -> None:
    """A compiled model always holds the kernels of a fused node's parts, and may not hold the fused one."""
    if builder.emit_if_precompiled(functools.partial(_lower, node=node)):
        return
    if parts := unfuse_epilogue(node) or unfuse_norm(node) or unfuse_reduction(node):
        builder.notes.append(
            Note.of(
                NoteKind.NOT_PRECOMPILED,
                f"{node.origin}: it runs in parts, because no fused kernel came for it",
            )
        )
    for part in parts or [node]:
        _lower(builder, part)


def _lower(builder: StepBuilder, node: Node) -> None:
    builder.begin(node, origins_of(node))
    if all(tensor.size == 0 for tensor in node.outputs):
        for tensor in node.outputs:
            builder.result(tensor)
    elif node.primitive in LOWERINGS:
        try:
            LOWERINGS[node.primitive].lower(builder, node)
        except FAULTS as fault:
            raise blame(node.origin, fault)  # noqa: B904
    else:
        raise errors.NotImplemented(f"{node.origin}: the CUDA provider has no kernel for {node.primitive}")


def _own_buffer(builder: StepBuilder, index: int, tensor: Tensor | None, taken: set[Buffer]) -> View | None:
    """An output as the whole of a buffer, so that its kernel can write straight into the caller's memory."""
    if tensor is None:
        return None
    view = builder.view(tensor)
    is_whole = view.is_dense and dims.same(view.size * view.dtype.itemsize, view.buffer.nbytes)
    shared = dict(builder.plan.wiring.shared).get(index)
    if is_whole and shared is not None and view.buffer is builder.inputs[shared].buffer:
        return view
    if not is_whole or view.buffer in taken or isinstance(view.buffer, WeightBuffer | SizesBuffer):
        view = builder.copied(view)
    taken.add(view.buffer)
    return view
