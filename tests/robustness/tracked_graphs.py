"""Builds a graph node by node, and keeps what each value should be for each of several feeds.

ONNX's reference evaluator computes each node in float64, and the result is rounded to the node's own type.
Beside it goes a bound on what rounding may change. So a float32 value is held to float32's precision, and one
that involves no rounding must be exact.
"""

import re
import warnings
from dataclasses import dataclass

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.support import declare, make_model

OPSET = 23
_LARGEST_SIZE, _LARGEST_VALUE = 20_000, 10_000

# These pick or move elements, or round correctly.
_EXACT = re.compile(
    "Abs|Cast|Clip|Compress|Concat|Expand|Flatten|Gather|Identity|(Reduce)?(Max|Min)|Neg|Pad|Relu|Reshape|"
    "Slice|Squeeze|Tile|Transpose|Trilu|Unsqueeze|Where"
)
_EXACT_IF_IT_FITS = {"Add", "Mul", "Sub"}
# By their attributes, or in the reference's erf.
_DEFINED_IN_FLOAT32 = {"Gelu", "HardSwish", "LayerNormalization", "LeakyRelu", "RMSNormalization", "Selu"}
_DISCONTINUOUS = {"Ceil", "Floor", "Mod", "Round", "Sign"}  # and whatever gives integers from floats


class Unsuitable(Exception):
    """The node is not valid for every feed, or rounding could change its result altogether."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: list  # for each feed
    error: float = 0.0

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shape(self):
        """For the first feed."""
        return self.arrays[0].shape


class TrackedGraph:
    def __init__(self, feeds, rng):
        self.feeds, self._rng = feeds, rng
        self.inputs = [Value(name, [each[name] for each in feeds]) for name in feeds[0]]
        self._nodes, self._constants = [], {}

    def model(self, outputs):
        model = make_model(self._nodes, self.feeds[0], [], self._constants, OPSET)
        model.graph.output.extend(declare(each.name, each.dtype) for each in outputs)
        return model

    def op(self, op_type, *inputs, outputs=1, **attributes):
        """The last of its outputs. Inputs that are not values become weights."""
        inputs = [each if isinstance(each, Value) else self._constant(each) for each in inputs]
        names = [f"v{len(self._nodes)}_{index}" for index in range(outputs)]
        formals = [f"x{index}" for index in range(len(inputs))]
        node = helper.make_node(op_type, formals, names, **attributes)
        evaluator = ReferenceEvaluator(node, opsets={"": OPSET})

        def evaluate(arrays):
            try:
                with warnings.catch_warnings(action="ignore"):
                    return np.asarray(evaluator.run(None, dict(zip(formals, arrays, strict=True)))[-1])
            except Exception as error:
                raise Unsuitable from error

        dtype = next((each.dtype for each in inputs if each.dtype.kind == "f"), None)
        arrays, errors = [], []
        for operands in zip(*(each.arrays for each in inputs), strict=True):
            wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands]
            exact = evaluate(wide)
            if op_type == "ReduceMean" and not wide[0].size:  # ONNX leaves it undefined; onnxruntime gives 0
                exact = np.zeros_like(exact)
            if exact.size > _LARGEST_SIZE or (exact.dtype.kind == "f" and _largest(exact) > _LARGEST_VALUE):
                raise Unsuitable
            arrays.append(exact.astype(dtype) if exact.dtype.kind == "f" and op_type != "Cast" else exact)
            if exact.dtype.kind == "f" and op_type not in _DISCONTINUOUS:
                inherited = self._inherited_error(evaluate, wide, [each.error for each in inputs], exact)
                errors.append(inherited + _own_error(op_type, wide, exact, arrays[-1], inherited))
            elif op_type not in ("Shape", "Size") and any(each.error for each in inputs):
                raise Unsuitable
        node.input[:] = [each.name for each in inputs]
        self._nodes.append(node)
        return Value(names[-1], arrays, max(errors, default=0.0))

    def _constant(self, value):
        self._constants[name := f"c{len(self._constants)}"] = np.asarray(value)
        return Value(name, [np.asarray(value)] * len(self.feeds))

    def _inherited_error(self, evaluate, operands, errors, result):
        """Moves the operands by their errors, and sees how far the result goes."""
        if not any(errors):
            return 0.0
        worst = max(errors) if result.size else 0.0
        for signs in ([1], [-1], [1, -1]):
            moved = evaluate(
                [
                    np.asarray(x + error * self._rng.choice(signs, x.shape)) if error else x
                    for x, error in zip(operands, errors, strict=True)
                ]
            )
            is_finite = np.isfinite(result)
            if not np.array_equal(np.isfinite(moved), is_finite):
                raise Unsuitable
            worst = max(worst, 1.5 * _largest(moved[is_finite] - result[is_finite]))
        return worst


def _own_error(op_type, operands, exact, rounded, inherited):
    epsilon = float(np.finfo(rounded.dtype).eps)
    fits = np.array_equal(exact, rounded, equal_nan=True)
    if _EXACT.fullmatch(op_type):
        return epsilon * _largest(exact) if op_type == "Cast" and inherited else 0.0
    if op_type in _EXACT_IF_IT_FITS:
        return 0.0 if fits and not inherited else epsilon * _largest(exact)
    # Half precision is computed in float32, so only its last step is coarse.
    inner = 2.0**-23 if op_type in _DEFINED_IN_FLOAT32 else min(epsilon, 2.0**-23)
    scale = max(1.0, _largest(exact), *(_largest(x) for x in operands if x.dtype.kind == "f"))
    return epsilon * _largest(exact) + 16 * inner * scale


def _largest(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
