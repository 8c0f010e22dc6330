"""The part of the CUDA provider that needs no GPU: claiming nodes, and saving them with their kernels."""

from dataclasses import replace
from typing import Any

from gpurt import dtypes, errors
from gpurt.backends.cuda import architectures, ops, precision
from gpurt.backends.cuda.aot import payload, restoring
from gpurt.backends.cuda.aot.enumeration import list_kernels
from gpurt.backends.cuda.autotune.settings import TuningMode, TuningSettings
from gpurt.backends.cuda.autotune.store import TuningStore, latest_results
from gpurt.backends.cuda.driver.availability import missing_compiler
from gpurt.backends.cuda.target import CudaTarget
from gpurt.ep.compiled import EpContext
from gpurt.ep.devices import CUDA
from gpurt.ep.provider import EpInfo
from gpurt.ep.views import GraphView, NodeView
from gpurt.graph.stored_subgraph import StoredSubgraph
from gpurt.options import COMPILE_ONLY, WeightlessMode
from gpurt.plan.plan import Plan
from gpurt.prims import Node
from gpurt.runtime import BuiltInEp, Executable
from gpurt.version import __version__


class CompileOnlyCudaEp(BuiltInEp):
    """The CUDA provider for a virtual device, which compiles and cannot run. `CudaEp` extends it."""

    name = CUDA
    element_types = dtypes.ARITHMETIC | dtypes.NARROW

    def __init__(self, target: CudaTarget, info: EpInfo) -> None:
        # Kernels reveal much of a model, so they stay off the disk if the application handles its storage.
        callbacks = info.ep_context_config
        target = replace(target, is_private=bool(callbacks.read or callbacks.write))
        self._tuning = TuningSettings.of(info)
        file = self._tuning.file
        if file is not None and (self._tuning.mode is not TuningMode.EXHAUSTIVE or file.exists()):
            target = replace(target, tuned={**target.tuned, **TuningStore(file, is_user_file=True).read()})
        self._precision = precision.enabled_options(info.options, [each.precision for each in info.restored])
        self._target = precision.with_options(target, self._precision)
        self._info = info

    def declines(self, node: NodeView) -> str | None:
        for value in (*node.inputs, *node.outputs):
            if value is not None and value.dtype is not None and value.dtype not in self.element_types:
                return f"{value.name!r} is {dtypes.type_name(value.dtype)}, which stays on the host"
        return None

    def declines_fused(self, node: Node) -> str | None:
        return ops.declines_fused(node, self._target)

    def prepare(self, plan: Plan) -> Executable:
        raise errors.Fail("a virtual device runs nothing")

    def compiles_kernels(self) -> bool:
        """Whether custom kernels join its subgraphs: not when saving, since they cannot be saved."""
        return self._info.config.get(COMPILE_ONLY) != "1"

    def get_weightless_support(self) -> str:
        return "all_or_external_only"

    def get_compiled_model_compatibility_info(self) -> str:
        return str(architectures.PayloadRequirements(self._target.architecture))

    def get_ep_context(self, graph: GraphView, compiled: Any) -> EpContext:
        """Compiles every kernel that the subgraph can need, and serializes both as a payload."""
        if problem := missing_compiler():
            raise errors.Fail(str(problem))
        from gpurt.backends.cuda.driver import compiler

        group, architecture = graph.group, self._target.architecture
        subgraph = StoredSubgraph.of(
            group.nodes,
            group.operands(with_constants=False),
            group.results(),
            group.constants,
            group.opsets,
            WeightlessMode.in_effect(self._info.config),
        )
        target = architectures.most_limited_target(architecture, self._target.multiprocessors)
        target = precision.with_options(target, self._precision)
        is_cached = self._tuning.file is None and self._tuning.mode is not TuningMode.OFF
        target = replace(target, tuned=latest_results(target) if is_cached else self._target.tuned)
        sources, tuned_choices = list_kernels(subgraph, target, self._info.logger)
        cubins = compiler.cubins_for(sources, replace(target, is_private=self._target.is_private))
        needs = architectures.PayloadRequirements(architecture)
        pieces, checksum = payload.write(
            needs, self._precision, tuned_choices, subgraph.skeleton, subgraph.carried, cubins
        )
        attributes = {"hardware_architecture": target.name, "ep_sdk_version": __version__}
        return EpContext(pieces, attributes | {"notes": restoring.checksum_note(checksum)})
