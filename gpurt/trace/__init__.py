"""Traces ONNX nodes into primitives, by running their operators on symbolic tensors."""

from gpurt.trace.binding import bind, unknown_attributes
from gpurt.trace.calls import OperatorCall
from gpurt.trace.subgraphs import TraceableGraph
from gpurt.trace.tracer import HostSyncRequired, InputValuesRequired, Trace, TraceProgress, TraceStop, trace

__all__ = [
    "HostSyncRequired", "InputValuesRequired", "OperatorCall", "Trace", "TraceProgress", "TraceStop",
    "TraceableGraph", "bind", "trace", "unknown_attributes",
]  # fmt: skip
