"""A finding is something that makes a run slow, with its cure. These are the parts that the checks share."""

import re
from typing import NamedTuple

from gpurt.cli.inspect.estimates import EstimatedStep, RunEstimate
from gpurt.cli.layout import shorten
from gpurt.roofline import StepFamily

MATMULS = (StepFamily.GEMM, StepFamily.GEMV)

_CACHE_INPUT, _CACHE_OUTPUT = re.compile("past|cache", re.I), re.compile("present|cache", re.I)


class Finding(NamedTuple):
    kind: str
    seconds: float  # about what the cure would save
    problem: str
    advice: str


def node_name(origin: str) -> str:
    """Returns a step's ONNX node in a few words, without the nodes whose subgraphs hold it."""
    innermost = re.split(r"(?<=['\"]): ", origin)[-1]
    return shorten(innermost.replace(" node that makes ", " to ", 1).replace(" node ", " ", 1), 48)


def op_type_of(step: EstimatedStep) -> str:
    return node_name(step.origins[0]).partition(" ")[0]


def cache_names(run: RunEstimate) -> tuple[list[str], list[str]]:
    """Returns the inputs and the outputs that are KV caches, going by the names that exporters use."""
    inputs = [x.name for x in run.session.get_inputs() if _CACHE_INPUT.search(x.name) and len(x.shape) > 2]
    outputs = [x.name for x in run.session.get_outputs() if _CACHE_OUTPUT.search(x.name) and len(x.shape) > 2]
    return (inputs, outputs) if inputs and outputs else ([], [])
