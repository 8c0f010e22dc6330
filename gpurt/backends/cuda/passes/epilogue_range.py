"""Range analysis of a float16 GEMM's epilogue: may the accumulators be rounded before it runs?

Several variants round them, into shared memory or for a second kernel, so a sum past 65,504 arrives as an
infinity. That is harmless where the chain saturates or overflows anyway, as after a bias or an activation.
For any other chain the GEMM must output float32.
"""

from typing import NamedTuple

from gpurt import prims as p
from gpurt.dtypes import FLOAT16, FLOATS
from gpurt.plan.elementwise_fusion import ElementwiseChain
from gpurt.plan.excess_precision import GEMMS
from gpurt.plan.rewrites.matching import kind_of, scalar_value
from gpurt.prims import Node, Tensor

# A sum that overflowed, times the least factor, is still past every bound and saturates a sigmoid.
_LEAST_FACTOR, _LARGEST_BOUND = 1 / 64, 1000


class _Overflow(NamedTuple):
    """What a value of the chain is when `sums` has overflowed."""

    sums: Tensor
    factor: float = 1  # of the sum's magnitude; 0 if the value has saturated
    is_activated: bool = False


class EpilogueRange:
    """Tracks what happens in an elementwise chain when a float16 GEMM output has overflowed."""

    def __init__(self, chain: ElementwiseChain) -> None:
        self.sums = [x for x in chain.operands if x.dtype == FLOAT16 and any(map(x.made_by, GEMMS))]
        # For each GELU or `x * gate(x)`, the operand whose minus infinity would meet a zero and give NaN.
        self.gated: dict[Node, int] = {}
        self._result = chain.result
        self._values = {x: _Overflow(x) for x in self.sums}
        self._may_come_back = False
        for node in chain.nodes:
            known = [self._values[x] for x in node.operands if x in self._values]
            live = [each for each in known if each.factor or node.primitive is p.CAST]
            if not live:
                continue
            if value := self._propagate(node, min(live, key=lambda each: each.factor)):
                self._values[node.outputs[0]] = value
            else:
                self._may_come_back = True

    def needs_float32(self, is_stored_as_float16: bool) -> bool:
        """Whether the GEMM's accumulators must reach this epilogue in float32, to avoid an overflow."""
        factor = self._values[self._result].factor if self._result in self._values else 0
        return self._may_come_back or (factor > 0 and (factor < 1 or not is_stored_as_float16))

    def _propagate(self, node: Node, value: _Overflow) -> _Overflow | None:
        """Returns the overflow's state after the node, or None if the node can bring it back into range."""
        match kind_of(node):
            case p.CAST:
                return value if node.outputs[0].dtype in FLOATS else None
            case "add" if any(abs(scalar_value(x) or 0) > _LARGEST_BOUND for x in node.operands):
                return None
            case "add" | p.WHERE:
                return value
            case "sigmoid" | "tanh" | "erf":
                return value._replace(factor=0)
            case "maximum" | "minimum":
                return value._replace(factor=0 if _ends_clip(node) else value.factor, is_activated=True)
            case "gelu" | "gelu_tanh":
                self.gated[node] = 0
                return value._replace(is_activated=True)
            case "multiply" if all(x in self._values for x in node.operands):
                return self._propagate_gate(node, value)
            case "multiply" | "divide":
                factor = value.factor * _constant_factor(node)
                return value._replace(factor=factor) if factor >= _LEAST_FACTOR else None
        return None

    def _propagate_gate(self, node: Node, value: _Overflow) -> _Overflow | None:
        """The same for a product of two overflowed values, as in `x * sigmoid(x)` or a gated MLP."""
        a, b = (self._values[x] for x in node.operands)
        if a.factor and b.factor:  # a gated MLP, whose projections count as the results of layers
            return value if a.is_activated or b.is_activated else None
        if a.sums is not b.sums:
            return None
        self.gated[node] = 0 if a.factor else 1
        return value._replace(is_activated=True)


def _constant_factor(node: Node) -> float:
    """Returns the magnitude that a multiply or divide scales by, or 0 if it is not one known number."""
    left, right = map(scalar_value, node.operands)
    if kind_of(node) == "divide":
        return abs(1 / right) if right else 0
    return abs(left or right or 0)


def _ends_clip(node: Node) -> bool:
    """Whether the node completes a clip whose bounds are each 0 or at least 1, and not huge."""
    first = node.operands[0].node
    if first is None or {kind_of(first), kind_of(node)} != {"maximum", "minimum"}:
        return False
    bounds = (scalar_value(each.operands[1]) for each in (first, node))
    return all(bound is not None and (bound == 0 or 1 <= abs(bound) <= _LARGEST_BOUND) for bound in bounds)
