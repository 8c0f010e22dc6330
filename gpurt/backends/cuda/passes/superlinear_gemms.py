"""Runs a float16 GEMM in float32 where it adds up squares or exponentials, which float16 could not hold.

That is a mean written as a convolution, or a power spectrum through a filter bank. The hidden layer of a
gated or squared-ReLU MLP is a product too, but it was trained to fit its type, and stays as it is.
"""

from collections.abc import Callable, Collection, Sequence

from gpurt import prims as p
from gpurt.plan.excess_precision import MOVEMENTS, float16_activations
from gpurt.plan.plan import Plan
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.plan.rewrites.matching import kind_of, scalar_value
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE

_DENSE_GEMMS = (p.MATMUL, CONVOLVE)


def widen_superlinear_gemms(
    plan: Plan, superlinear: Collection[Tensor], declines: Callable[[Node], str | None]
) -> None:
    """Runs in float32 the GEMMs that sum `superlinear` values, such as squares and exponentials."""
    compressed = _values_compressed_later(plan.nodes)
    chosen = {
        node
        for node in plan.nodes
        if node.primitive in _DENSE_GEMMS
        for x in float16_activations(node)
        if x in superlinear and (_is_power(x) or node.outputs[0] in compressed)
    }

    def in_float32(node: Node, graph: RewriteGraph) -> Tensor | None:
        if node not in chosen:
            return None
        assert node.primitive.decomposition is not None
        result: Tensor = node.primitive.decomposition(*node.inputs, **node.attributes)
        return result

    if chosen:
        rewrite_plan(plan, dict.fromkeys(_DENSE_GEMMS, (in_float32,)), declines)


def _is_power(x: Tensor) -> bool:
    """Whether `x` is a square, power or exponential, other than a squared ReLU or a softmax's terms."""
    while x.node is not None and x.node.primitive in MOVEMENTS and (sources := float16_activations(x.node)):
        x = sources[0]
    if x.node is None:
        return False
    kind, (base, *others) = kind_of(x.node), x.node.operands
    base_kind = base.node and kind_of(base.node)
    if kind == "exp":
        return base_kind != "subtract"
    return (kind == "power" or (kind == "multiply" and others[0] is base)) and base_kind != "maximum"


def _values_compressed_later(nodes: Sequence[Node]) -> set[Tensor]:
    """Returns the float16 values that go into a root, a log or a quotient, after any scale or offset."""
    compressed: set[Tensor] = set()
    for node in reversed(nodes):
        kind, is_unary = kind_of(node), sum(x.constant is None for x in node.operands) == 1
        if kind == "power":
            compresses = (exponent := scalar_value(node.operands[1])) is not None and exponent < 1
        else:
            is_quotient = kind == "divide" and node.operands[1].constant is None
            compresses = kind in ("sqrt", "log", "log1p") or is_quotient
        passes_on = kind in (*MOVEMENTS, "add", "subtract", "multiply", "divide", "maximum") and is_unary
        if compresses or (passes_on and node.outputs[0] in compressed):
            compressed.update(float16_activations(node))
    return compressed
