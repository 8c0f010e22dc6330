"""Traces ONNX nodes into primitives, by running their operators on symbolic tensors."""

from gpurt.trace.binding import bind, unknown_attributes
from gpurt.trace.calls import Call
from gpurt.trace.subgraphs import Routine
from gpurt.trace.tracer import HostWanted, InputsWanted, Progress, Stop, Trace, trace

__all__ = [
    "Call", "HostWanted", "InputsWanted", "Progress", "Routine", "Stop", "Trace",
    "bind", "trace", "unknown_attributes",
]  # fmt: skip
