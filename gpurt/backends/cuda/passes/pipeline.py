"""The pipeline of CUDA's passes, in order: graph passes before lowering, and step passes after it.

With `use_float16`, `passes.float16` has retyped the plan before any of these.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from gpurt.backends.cuda.passes.concat_in_place import concat_destinations
from gpurt.backends.cuda.passes.dependent_launch import with_dependent_launches
from gpurt.backends.cuda.passes.epilogue_fusion import fuse_epilogues, unfuse_epilogue
from gpurt.backends.cuda.passes.excess_precision import keep_excess_precision
from gpurt.backends.cuda.passes.gate_splitting import split_gates
from gpurt.backends.cuda.passes.gemm_fusion import FusedGemm, fuse_gemms
from gpurt.backends.cuda.passes.head_padding import pad_heads
from gpurt.backends.cuda.passes.horizontal_fusion import fuse_horizontally
from gpurt.backends.cuda.passes.instance_norms import find_instance_norms
from gpurt.backends.cuda.passes.lookup_fusion import fuse_lookups
from gpurt.backends.cuda.passes.memory_format import MemoryFormats
from gpurt.backends.cuda.passes.multi_output_fusion import fuse_extra_outputs
from gpurt.backends.cuda.passes.norm_fusion import fuse_norms, unfuse_norm
from gpurt.backends.cuda.passes.quantized_chains import end_chains_at_int8
from gpurt.backends.cuda.passes.reduction_fusion import fuse_reductions, unfuse_reduction
from gpurt.backends.cuda.passes.repeat_fusion import fuse_repeats
from gpurt.backends.cuda.passes.row_buckets import round_rows
from gpurt.backends.cuda.passes.transpose_sinking import sink_transposes
from gpurt.backends.cuda.passes.view_sinking import sink_views
from gpurt.backends.cuda.steps import Step
from gpurt.backends.cuda.target import CudaTarget
from gpurt.plan.elementwise_fusion import fuse_elementwise
from gpurt.plan.plan import Plan
from gpurt.plan.views import Buffer, StridedView
from gpurt.prims import NORMALIZE, Node, Tensor
from gpurt.prims.notes import Note


class KernelSupport(NamedTuple):
    """What the passes may ask about the kernels. A string is the reason why something is unsupported."""

    declines_fused: Callable[[Node], str | None]
    why_not_gemm_epilogue: Callable[[FusedGemm, set[Tensor]], str | None]  # given the inputs of norms
    why_not_gemm_prologue: Callable[[FusedGemm], str | None]
    why_not_fused_norm: Callable[[Node], str | None]
    gemm_takes_any_epilogue: Callable[[FusedGemm], bool]


def run_graph_passes(
    plan: Plan, kernels: KernelSupport, notes: list[Note]
) -> tuple[list[Node], MemoryFormats, dict[Tensor, StridedView]]:
    """Returns the fused nodes, each tensor's memory format, and where the parts of concats are written."""
    declines = kernels.declines_fused
    pad_heads(plan, declines)
    find_instance_norms(plan, declines)
    sink_transposes(plan, declines)
    fuse_horizontally(plan, declines)
    fuse_lookups(plan, declines)
    split_gates(plan, declines)
    fuse_repeats(plan, declines)
    sink_views(plan, declines)
    keep_excess_precision(plan, declines)
    outputs = plan.outputs  # the rewrites above may have replaced them
    nodes = fuse_elementwise(plan.nodes, outputs)
    nodes = end_chains_at_int8(nodes, outputs)
    nodes = fuse_reductions(nodes, outputs)
    nodes = fuse_epilogues(nodes, outputs, notes)
    norm_inputs = {node.operands[0] for node in nodes if node.primitive is NORMALIZE}

    def why_not_epilogue(gemm: FusedGemm) -> str | None:
        return kernels.why_not_gemm_epilogue(gemm, norm_inputs)

    nodes = fuse_gemms(nodes, outputs, why_not_epilogue, kernels.why_not_gemm_prologue, notes)
    nodes = fuse_norms(nodes, outputs, kernels.why_not_fused_norm, notes)
    nodes = fuse_extra_outputs(nodes, kernels.gemm_takes_any_epilogue, notes)
    formats = MemoryFormats(nodes, outputs)
    return nodes, formats, concat_destinations(nodes, outputs, formats)


def run_step_passes(
    steps: list[Step], callers: Collection[Buffer], target: CudaTarget, notes: list[Note]
) -> list[Step]:
    """Returns the steps with bucketed rows and dependent launches. `callers` are the caller's buffers."""
    return with_dependent_launches(round_rows(steps, callers, notes), target)


def unfuse(node: Node) -> list[Node]:
    """Returns the nodes that a fused node was made of, or none if it cannot be split."""
    return unfuse_epilogue(node) or unfuse_norm(node) or unfuse_reduction(node)
