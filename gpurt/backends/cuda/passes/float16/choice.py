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
_GENTLE_OPS = frozenset({"add", "maximum", "minimum"})


class WeightRanges:
    def __init__(self) -> None:
        self._fits: dict[bytes, bool] = {}

    def fits(self, constant: Tensor) -> bool:
        """Whether float16 holds each element to within its rounding of the largest."""
        recipe = constant.constant
        assert recipe is not None
        if recipe.key not in self._fits:
            values = recipe.evaluate()
            peak = max(-values.min(initial=0), values.max(initial=0))
            self._fits[recipe.key] = peak == 0 or _SMALLEST_NORMAL <= peak <= LARGEST
        return self._fits[recipe.key]


class Choice:
    def __init__(self, plan: Plan, ranges: WeightRanges) -> None:
        self.ranges = ranges
        self.nodes: set[Node] = set()
        for node in filter(_is_costly, plan.nodes):
            if reason := self._why_not(node):
                text = f"{node.origin}: it stays in float32, because {reason}"
                plan.notes.append(Note.of(NoteKind.KEPT_IN_FLOAT32, text))
            else:
                self.nodes.add(node)
        self.values = self._stored_narrow(plan)

    def _why_not(self, node: Node) -> str | None:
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

    def _stored_narrow(self, plan: Plan) -> set[Tensor]:
        """A value must fit float16 anyway if one reader narrows all of it, or if all narrow parts."""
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
            elif moves(node) and node.outputs[0] in stored:
                narrowed = node.operands
                whole.update(() if node.primitive in (prims.SLICE, prims.GATHER, POOL) else narrowed)
            for operand in node.operands:
                only_narrowed[operand] &= operand in narrowed
                if operand not in narrowed and not _bears_rounding(node, exact):
                    exact.add(operand)
        return stored


def narrowed_operands(node: Node) -> list[Tensor]:
    """Of a costly node. Attention's mask is another matter, since it need not fit."""
    operands = node.operands[:3] if node.primitive is DENSE_ATTENTION else node.operands
    return [operand for operand in operands if operand.dtype == FLOAT32]


def moves(node: Node) -> bool:
    """Whether each element of the result is one of an operand's, so that any type will do."""
    picks = node.primitive is POOL and node.attributes["op"] == "max"
    return node.primitive.is_view or node.primitive in (prims.GATHER, prims.CONCAT) or picks


def _bears_rounding(node: Node, exact: set[Tensor]) -> bool:
    if node.primitive is prims.NORMALIZE:
        return True
    is_gentle = node.primitive is prims.MAP and node.attributes["op"] in _GENTLE_OPS
    is_gentle |= moves(node) or node.primitive in (POOL, prims.REDUCE)
    return is_gentle and exact.isdisjoint(node.outputs)


def _is_costly(node: Node) -> bool:
    costly = (prims.MATMUL, prims.QUANTIZED_MATMUL, CONVOLVE, DENSE_ATTENTION)
    return node.primitive in costly and node.outputs[0].dtype == FLOAT32


def _holds_integers(constant: Tensor) -> bool:
    casting = constant.made_by(prims.CAST)
    return casting is not None and casting[0].dtype in dtypes.INTEGERS
