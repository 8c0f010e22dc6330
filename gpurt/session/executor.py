"""Compiles a partitioned model into one callable."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from gpurt import errors
from gpurt.ep import Array, CompiledGroup, NodeGroup, OutputTarget, PlanReport
from gpurt.ep.compiled import CallbackSupport, is_ep_context
from gpurt.ep.devices import CPU
from gpurt.graph import PreparedGraph, decoding, describe_node, paging, value_layout
from gpurt.options import COMPILE_ONLY, DRY_RUN, SessionSettings
from gpurt.prims.notes import Note, NoteKind
from gpurt.providers.computes.fused import FusedCompute
from gpurt.providers.computes.kernels import CustomKernelGroup
from gpurt.providers.instance import SessionProvider
from gpurt.runtime.stages import GroupSequence
from gpurt.session.explanation import Explanation, OrtEpAssignedSubgraph
from gpurt.session.partition import Partition
from gpurt.session.restoring import DISABLE_COMPILE
from gpurt.session.weight_totals import weight_totals


class SessionExecutor:
    """A session's compiled model, as `compute`, with the placement of each node."""

    def __init__(
        self,
        model: PreparedGraph,
        partition: Partition,
        providers: Sequence[SessionProvider],
        restored: Collection[ir.Node],
        options: SessionSettings,
    ) -> None:
        self.placements = placements = partition.placements
        self.assigned_subgraphs = [
            OrtEpAssignedSubgraph(key.provider.name, tuple(placements[node] for node in group.nodes))
            for key, group in partition.parts
        ]
        for node, cache in value_layout.unfused_transposes(model.onnx.graph):
            options.warn(
                f"{placements[node].provider} transposes the whole of {cache.name!r} on every run, "
                "because the other side of its GroupQueryAttention is not BNHS"
            )
        _check_compiled_nodes(partition, restored, options)
        self._model, self._is_compiled = model, bool(restored)
        virtual = [provider.name for provider in providers if provider.is_virtual]
        self.compute: CompiledGroup
        if options.config.get(COMPILE_ONLY) == "1":
            self.compute = _CompileOnly(f"{COMPILE_ONLY} is set")
        elif virtual and options.config.get(DRY_RUN) != "1":
            self.compute = _CompileOnly(f"the device of {virtual[0]} is virtual")
        else:
            self.compute = _compile(partition, providers)

    def explain(self) -> Explanation:
        placements, plans = tuple(self.placements.values()), tuple(self.compute.reports())
        groups = tuple(each for each in self.assigned_subgraphs if each.nodes)
        return Explanation(placements, plans, groups, weight_totals(self._model), self._is_compiled)


class _CompileOnly:
    """Stands in for the compiled model in a session that cannot run, and raises when called."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        raise RuntimeError(f"this session only compiles, and cannot run, because {self._reason}")

    def reports(self) -> list[PlanReport]:
        return []


def _check_compiled_nodes(
    partition: Partition, restored: Collection[ir.Node], options: SessionSettings
) -> None:
    """Raises if a provider must compile where that is disabled, or cannot use the read callback."""
    for node, claim in partition.claims.items():
        provider = claim.key.provider
        if is_ep_context(node):
            if not node.attributes.get_int("embed_mode", 1):
                provider.require_callback_support(CallbackSupport.READ)
        elif options.config.get(DISABLE_COMPILE) == "1":
            is_added = any(edit.is_added(node) for edit in (value_layout, paging, decoding))
            is_ready = node in restored or claim.kernel or is_added
            if provider.name != CPU and claim.key.is_compiled and not is_ready:
                raise errors.ModelRequiresCompilation(
                    f"{provider.name} would have to compile the {describe_node(node)}, "
                    f"and {DISABLE_COMPILE} is set"
                )


def _compile(partition: Partition, providers: Sequence[SessionProvider]) -> CompiledGroup:
    """Has each provider compile its groups, and returns a callable that runs them in order."""
    for kernel in partition.kernels.values():
        kernel.make_early()
    computes: dict[NodeGroup, CompiledGroup] = {}
    for provider in providers:
        for key, group in partition.parts:
            if key.provider is provider and not key.is_compiled:
                computes[group] = CustomKernelGroup(
                    group, provider, partition.kernels, _unfused_notes(partition, group)
                )
        with partition.compiling(provider) as compiled:
            results = [(part, info) for part, _, info in compiled]
        for part, info in results:
            group = part.group
            # A `CompiledGroup` makes its own copies and checks, as the runtime's own do.
            computes[group] = (
                info
                if isinstance(info, CompiledGroup)
                else FusedCompute(group, provider, info, part.operands, group.results())
            )
    if len(computes) == 1:
        return computes.popitem()[1]
    groups = [(group, computes[group], key.provider.resources.memory) for key, group in partition.parts]
    return GroupSequence(partition.whole, groups)


def _unfused_notes(partition: Partition, group: NodeGroup) -> list[Note]:
    """Returns notes on why the group's custom kernels run outside a plan."""
    notes = {node: partition.claims[node].note for node in group.nodes}
    return [
        Note.of(NoteKind.NOT_FUSED, f"{describe_node(node)}: runs on its own, because {note}")
        for node, note in notes.items()
        if note
    ]
