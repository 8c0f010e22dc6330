"""The runtime's entry point for running a group of nodes, or a subgraph, on a backend."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from gpurt.ep import Array, MemorySpace, NodeGroup, OutputTarget, PlanReport
from gpurt.plan.signature import ShapeHistory
from gpurt.runtime.backend import Backend
from gpurt.runtime.cache import PlanCache
from gpurt.runtime.context import RuntimeContext
from gpurt.runtime.graph_breaks import SegmentedGraph
from gpurt.runtime.warm_up import CapturingBackend, ShapeRanges, WarmUpIncomplete
from gpurt.trace import HostSyncRequired, TraceableGraph, bind

_MAX_SELECTIONS = 16  # of outputs, each with stages of its own


class GraphRunner:
    """Runs a graph as one plan or, once it has met a graph break, as a series of stages."""

    def __init__(
        self,
        graph: TraceableGraph,
        context: RuntimeContext,
        dynamic_dtypes: Iterable[int] | None = None,
        history: ShapeHistory | None = None,
    ) -> None:
        """`dynamic_dtypes` are the inputs whose dtype may change from run to run; by default, all."""
        self._graph, self._context = graph, context
        self._history = history or ShapeHistory()
        dynamic_dtypes = range(len(graph.inputs)) if dynamic_dtypes is None else dynamic_dtypes
        self._whole: PlanCache | None = PlanCache(graph, context, self._history, dynamic_dtypes)
        # By which outputs are requested. It is replaced and never changed, so runs read it without a lock.
        self._staged: dict[tuple[bool, ...], SegmentedGraph] = {}

    @classmethod
    def of(
        cls, group: NodeGroup, backend: Backend, memory: MemorySpace, history: ShapeHistory | None = None
    ) -> "GraphRunner":
        """Binds a group's nodes to their operators, and returns their runner."""
        calls = tuple(group.custom_calls.get(node) or bind(node, group.opsets) for node in group.nodes)
        # A session checks the type of each tensor that it is fed.
        dynamic_dtypes = [
            index
            for index, value in enumerate(group.inputs)
            if not (value.is_graph_input() and isinstance(value.type, ir.TensorType))
        ]
        graph = TraceableGraph(calls, group.inputs, group.outputs, group.constants)
        return cls(graph, RuntimeContext(backend, memory, cls), dynamic_dtypes, history)

    def __call__(self, inputs: Sequence[Array], targets: Sequence[OutputTarget]) -> list[Array | None]:
        whole = self._whole
        if whole is not None:
            try:
                return whole(inputs, targets)
            except HostSyncRequired:
                self._whole = None
        wanted = tuple([target is not None for target in targets])
        stages = self._staged.get(wanted)
        if stages is None:
            stages = SegmentedGraph(self._graph, wanted, self._context, self._history)
            self._staged = dict([(wanted, stages), *self._staged.items()][:_MAX_SELECTIONS])
        return stages(inputs, targets)

    def warm_up(self, ranges: ShapeRanges, targets: Sequence[OutputTarget], threads: int) -> None:
        """Makes the plans for all the shapes in `ranges`, and has the backend capture its CUDA graphs."""
        whole, backend = self._whole, self._context.backend
        if whole is None:
            raise WarmUpIncomplete("its plans depend on data")
        runs = whole.plan_ahead(ranges, targets)
        if isinstance(backend, CapturingBackend):
            backend.capture_ahead(runs, threads)

    def reports(self) -> list[PlanReport]:
        runners = [self._whole] if self._whole else self._staged.values()
        return [report for runner in runners for report in runner.reports()]
