"""Chooses the nodes that run in float16, and the values that are stored in it."""

from collections import defaultdict

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.dtypes import FLOAT16, FLOAT32
from gpurt.plan.plan import Plan
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.pools import POOL

LARGEST = float(np.finfo(FLOAT16).max)
_SMALLEST_NORMAL = float(np.finfo(FLOAT16).smallest_normal)
# A shorter sum gains nothing, and is often a product of positions and frequencies, which needs every bit.
_LEAST_K = 16
# Those of a residual path. Any other, such as a sine or a comparison, could make much of a small rounding.
_WELL_CONDITIONED_OPS = frozenset({"add", "maximum", "minimum"})


class WeightRanges:
    """Remembers which constants fit in float16's range."""

    def __init__(self) -> None:
        self._fits: dict[bytes, bool] = {}

    def fits(self, constant: Tensor) -> bool:
        """Whether float16 holds each element to within its rounding of the largest."""
        lazy = constant.constant
        assert lazy is not None
        if lazy.key not in self._fits:
            values = lazy.evaluate()
            peak = max(-values.min(initial=0), values.max(initial=0))
            self._fits[lazy.key] = peak == 0 or _SMALLEST_NORMAL <= peak <= LARGEST
        return self._fits[lazy.key]


class Float16Choice:
    """The nodes of a plan that run in float16, and the values that are stored in it."""

    def __init__(self, plan: Plan, ranges: WeightRanges) -> None:
        self.ranges = ranges
        self.nodes: set[Node] = set()
        for node in filter(_is_costly, plan.nodes):
            if reason := self._why_not_float16(node):
                text = f"{node.origin}: it stays in float32, because {reason}"
                plan.notes.append(Note.of(NoteKind.KEPT_IN_FLOAT32, text))
            else:
                self.nodes.add(node)
        self.values = self._values_stored_in_float16(plan)

    def _why_not_float16(self, node: Node) -> str | None:
        """Returns why a costly node must stay in float32, or None."""
        if node.attributes.get("minifloat") is not None:
            return "its weights are narrower than float16 already"
        if node.primitive is prims.MATMUL:
            if all(operand.constant is None for operand in node.operands):
                return "it has no weights, so nothing bounds its result"
            if dims.upper_bound(node.operands[0].shape[-1]) < _LEAST_K:
                return f"it sums fewer than {_LEAST_K} terms"
        for weights in (each for each in narrowed_operands(node) if each.constant is not None):
            if _holds_integers(weights):
                return "it multiplies integers"
            if not self.ranges.fits(weights):
                return "its weights do not fit float16"
        return None

    def _values_stored_in_float16(self, plan: Plan) -> set[Tensor]:
        """Returns the values to store in float16: those that their readers would round to it anyway."""
        whole: set[Tensor] = set()
        exact: set[Tensor] = set()  # those that some reader needs unrounded
        only_narrowed: dict[Tensor, bool] = defaultdict(lambda: True)
        stored: set[Tensor] = set()
        for node in reversed(plan.nodes):
            for result in node.outputs:
                is_narrowed = (result in whole and result not in exact) or only_narrowed.get(result, False)
                if result.dtype == FLOAT32 and is_narrowed and result not in plan.outputs:
                    stored.add(result)
            narrowed: list[Tensor] = []
            if node in self.nodes:
                narrowed = narrowed_operands(node)
                whole.update(narrowed)
            elif only_moves_data(node) and node.outputs[0] in stored:
                narrowed = node.operands
                whole.update(() if node.primitive in (prims.SLICE, prims.GATHER, POOL) else narrowed)
            for operand in node.operands:
                only_narrowed[operand] &= operand in narrowed
                if operand not in narrowed and not _tolerates_rounding(node, exact):
                    exact.add(operand)
        return stored


def narrowed_operands(node: Node) -> list[Tensor]:
    """Returns the inputs that a costly node takes in float16. Attention's mask is handled apart."""
    operands = node.operands[:3] if node.primitive is DENSE_ATTENTION else node.operands
    return [operand for operand in operands if operand.dtype == FLOAT32]


def only_moves_data(node: Node) -> bool:
    """Whether the node only moves or selects elements, so that it works in any dtype."""
    picks = node.primitive is POOL and node.attributes["op"] == "max"
    return node.primitive.is_view or node.primitive in (prims.GATHER, prims.CONCAT) or picks


def _tolerates_rounding(node: Node, exact: set[Tensor]) -> bool:
    """Whether rounding the node's inputs to float16 is harmless. `exact` values need every bit."""
    if node.primitive is prims.NORMALIZE:
        return True
    is_tolerant = node.primitive is prims.MAP and node.attributes["op"] in _WELL_CONDITIONED_OPS
    is_tolerant |= only_moves_data(node) or node.primitive in (POOL, prims.REDUCE)
    return is_tolerant and exact.isdisjoint(node.outputs)


def _is_costly(node: Node) -> bool:
    """Whether the node is a float32 GEMM, convolution or attention."""
    costly = (prims.MATMUL, prims.QUANTIZED_MATMUL, CONVOLVE, DENSE_ATTENTION)
    return node.primitive in costly and node.outputs[0].dtype == FLOAT32


def _holds_integers(constant: Tensor) -> bool:
    casting = constant.made_by(prims.CAST)
    return casting is not None and casting[0].dtype in dtypes.INTEGERS
