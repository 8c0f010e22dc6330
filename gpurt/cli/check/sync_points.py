"""Sync points: values after which two correct runtimes may differ by more than rounding.

A last bit can flip a rounding or a choice, and all that follows then differs. So the reference continues
from gpurt's own value at each such point, once that value has been found to agree.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from gpurt.cli.check.model_graph import RANDOM_OPERATORS
from gpurt.cli.error_metric import error_between
from gpurt.dtypes import NDArray

# These choose or round by their float inputs. Given the same inputs, they must give the same results.
_DISCONTINUOUS = {
    *("ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression", "NonZero", "Unique", "MoE", "QMoE"),
    *("Round", "Floor", "Ceil", "Sign", "Mod", "Shrink", "ThresholdedRelu", "Binarizer"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", "LinearClassifier", "SVMClassifier"),
}
_SMOOTH_CASTS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_QUANTIZED = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
# Pooling four values lands on a tie a quarter of the time, and half of those may fall the other way.
_MOST_FLIPS = 0.15
_STANDARD_ERRORS = 6


@dataclass(frozen=True)
class SyncPoint:
    """The input of a discontinuous operator, which must agree as any value must."""

    def needs(self) -> list[str]:
        """Returns the names of the reference's other values that `error` reads."""
        return []

    def applies_to(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.kind == "f"

    def error(self, actual: NDArray, expected: NDArray, others: Mapping[str, Any]) -> float:
        return error_between(actual, expected)


@dataclass(frozen=True)
class QuantizeOutput(SyncPoint):
    """QuantizeLinear's output. Its input is not fetched from gpurt, since that would undo the int8 GEMMs."""

    node: onnx.NodeProto

    def needs(self) -> list[str]:
        return [name for name in self.node.input if name]

    def applies_to(self, value: Any) -> bool:
        return value.dtype in _QUANTIZED

    def error(self, actual: NDArray, expected: NDArray, others: Mapping[str, Any]) -> float:
        """Returns the least error in the input that would explain the output."""
        x, *parameters = (np.asarray(others[name], np.float64) for name in self.needs())
        scale, *zero_point = (self._broadcastable(each, x.shape) for each in parameters)
        levels = actual.astype(np.float64) - (zero_point[0] if zero_point else 0)
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(x / scale, posinf=0, neginf=0)
        nearest = np.clip(steps, levels - 0.5, levels + 0.5)
        return error_between(np.where(actual == expected, steps, nearest), steps)

    def _broadcastable(self, parameter: NDArray, shape: tuple[int, ...]) -> NDArray:
        attributes = {each.name: each.i for each in self.node.attribute}
        axis = attributes.get("axis", 1)
        if parameter.size == 1:
            return parameter.reshape(())
        if block := attributes.get("block_size"):
            return np.asarray(parameter.take(np.arange(shape[axis]) // block, axis))
        return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


@dataclass(frozen=True)
class RequantizedOutput(SyncPoint):
    """The output of an operator that rounds inside, such as QLinearConv. A few values may be a step off."""

    def applies_to(self, value: Any) -> bool:
        return value.dtype in _QUANTIZED

    def error(self, actual: NDArray, expected: NDArray, others: Mapping[str, Any]) -> float:
        flips = np.abs(actual.astype(np.int64) - expected)
        return 0 if flips.max(initial=0) <= 1 and flips.sum() <= 1 + _MOST_FLIPS * flips.size else math.inf


@dataclass(frozen=True)
class RandomOutput(SyncPoint):
    """A random operator's output. Each runtime has its own generator, so only the moments must agree."""

    def applies_to(self, value: Any) -> bool:
        return True

    def error(self, actual: NDArray, expected: NDArray, others: Mapping[str, Any]) -> float:
        ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
        if not np.isfinite(ours).all():
            return 0 if not np.isfinite(theirs).all() else math.inf
        if ours.size < 100:  # too few to tell
            return 0
        allowed = _STANDARD_ERRORS * max(ours.std(), theirs.std()) * math.sqrt(2 / ours.size)
        gap = max(abs(ours.mean() - theirs.mean()), abs(ours.std() - theirs.std()))
        return 0 if gap <= allowed else math.inf


@dataclass(frozen=True)
class SampledTokens(RandomOutput):
    """The output of Sampling. Each token depends on the draws before it, so even the moments differ."""

    def error(self, actual: NDArray, expected: NDArray, others: Mapping[str, Any]) -> float:
        return 0


def find_sync_points(graph: onnx.GraphProto) -> dict[str, SyncPoint]:
    """Returns the candidate sync points by value name. `applies_to` later filters them by dtype."""
    made = {name for node in graph.node if node.op_type != "Constant" for name in node.output if name}
    inputs: dict[str, SyncPoint] = {}
    outputs: dict[str, SyncPoint] = {}
    for node in graph.node:
        is_dropout = node.op_type == "Dropout" and len(node.input) > 2
        if node.op_type in RANDOM_OPERATORS or is_dropout:
            outputs |= dict.fromkeys(filter(None, node.output), RandomOutput())
        elif node.op_type == "Sampling":
            outputs |= dict.fromkeys(filter(None, node.output), SampledTokens())
        elif node.op_type == "QuantizeLinear":
            outputs[node.output[0]] = QuantizeOutput(node)
        elif node.op_type.startswith("QLinear") or node.op_type == "QGemm":
            outputs[node.output[0]] = RequantizedOutput()
        if _is_discontinuous(node) or node.op_type in ("Bernoulli", "Multinomial") or is_dropout:
            inputs |= dict.fromkeys(made.intersection(node.input), SyncPoint())
    return inputs | outputs


def _is_discontinuous(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(each.name == "to" and each.i not in _SMOOTH_CASTS for each in node.attribute)
    return node.op_type in _DISCONTINUOUS or (node.op_type == "MaxPool" and len(node.output) > 1)
