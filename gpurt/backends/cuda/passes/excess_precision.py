"""Chooses the float16 values that stay in float32 on CUDA, where a wider tensor costs bandwidth.

Four kinds do. Values inside an elementwise chain are in registers. The results of reductions, and what is
computed from them alone, are small. Products of activations, exponentials, running sums and scaled or masked
logits could not be trusted to float16; reduction fusion computes most of those again in each reader.
Last, a GEMM passes float32 to a chain that can bring its sums back into range.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

from gpurt import prims as p
from gpurt.backends.cuda.passes.epilogue_range import EpilogueRange
from gpurt.backends.cuda.passes.superlinear_gemms import widen_superlinear_gemms
from gpurt.dtypes import FLOAT16, FLOAT32, FLOATS
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, fuse_elementwise
from gpurt.plan.excess_precision import MOVEMENTS, float16_activations, keep_in_float32, widenable_tensors
from gpurt.plan.plan import Plan, count_readers, list_readers
from gpurt.plan.rewrites.masks import is_scaled_up
from gpurt.plan.rewrites.matching import kind_of, scalar_value
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.interpolation import WEIGHTED_GATHER
from gpurt.prims.normalization import LOG_SOFTMAX
from gpurt.prims.pools import POOL
from gpurt.prims.views import is_broadcast

_TAKE_EPILOGUES = (p.MATMUL, p.QUANTIZED_MATMUL, CONVOLVE, p.NORMALIZE)
_EXPONENTIAL = 4.0  # the degree that stands for any growth faster than a power's
_BOUNDED = frozenset({"sigmoid", "tanh", "erf", "sin", "cos", "sign", "asin", "acos", "atan"})


def keep_excess_precision(plan: Plan, declines: Callable[[Node], str | None]) -> None:
    """Keeps in float32 those float16 intermediates that could overflow or that cost nothing to widen."""
    if not any(x.dtype == FLOAT16 for node in plan.nodes for x in node.outputs):
        return
    every_result = {node.outputs[0] for node in plan.nodes}
    widen_superlinear_gemms(plan, _superlinear_values(plan.nodes, every_result), declines)
    small = _reduction_results(plan.nodes)
    superlinear = _superlinear_values(plan.nodes, widenable_tensors(plan))
    superlinear.update(_adjusted_logits(plan.nodes))
    readers = count_readers(plan.nodes, plan.outputs)

    def takes_float32(node: Node) -> bool:
        x = node.inputs[0] if node.inputs else None
        if node.primitive is p.NORMALIZE:  # its kernel computes the chain before it
            return x in small or (x in superlinear and readers[x] == 1)
        if node.primitive is WEIGHTED_GATHER or (node.primitive is POOL and node.attributes["op"] != "sum"):
            return node.outputs[0] in superlinear  # or it would overflow anyway
        return True

    fused = fuse_elementwise(plan.nodes, plan.outputs)
    inside = set(_in_registers(fused, small))
    candidates = widenable_tensors(plan, takes_float32, may_copy=superlinear.__contains__)
    values: set[Tensor] = set()
    for node in (node for node in plan.nodes if node.outputs[0] in candidates):
        (result,) = node.outputs
        if node.primitive in MOVEMENTS:
            is_kept = bool(sources := float16_activations(node)) and values.issuperset(sources)
        elif node.primitive is p.SOFTMAX:
            is_kept = result in small and node.operands[0] in values
        else:
            is_kept = result in inside or result in small or result in superlinear
        if is_kept:
            values.add(result)
    values.update(candidates.intersection(_gemm_outputs_needing_float32(fused, plan.outputs, values)))
    keep_in_float32(plan, values, declines)


def _adjusted_logits(nodes: Sequence[Node]) -> Iterator[Tensor]:
    """Yields what a softmax reads after a temperature or a mask. A layer's bias does not count."""
    for producer in (node.operands[0].node for node in nodes if node.primitive in (p.SOFTMAX, LOG_SOFTMAX)):
        while producer is not None and producer.primitive.is_view:
            producer = producer.operands[0].node
        if producer is not None and producer.primitive in (p.MAP, p.WHERE):
            has_vector = any(x.constant is not None and x.rank == 1 for x in producer.operands)
            if not (kind_of(producer) == "add" and has_vector):
                yield producer.outputs[0]
                yield from filter(is_scaled_up, float16_activations(producer))


def _gemm_outputs_needing_float32(
    fused: Sequence[Node], outputs: Sequence[Tensor | None], values: Collection[Tensor]
) -> Iterator[Tensor]:
    """Yields the GEMM outputs whose only reader is a chain that can scale an overflow back into range."""
    readers = count_readers(fused, outputs)
    for chain in (node.attributes["chain"] for node in fused if node.primitive is CHAIN):
        epilogue = EpilogueRange(chain)
        if epilogue.needs_float32(chain.result.dtype == FLOAT16 and chain.result not in values):
            yield from (x for x in epilogue.sums if readers[x] == 1)


def _in_registers(fused: Sequence[Node], small: Collection[Tensor]) -> Iterator[Tensor]:
    """Yields the values inside fused elementwise chains, which never reach memory."""
    readers = list_readers(fused)
    for chain in (node.attributes["chain"] for node in fused if node.primitive is CHAIN):
        nodes = list(chain.nodes)
        if not _is_free_to_inline(chain, readers[chain.result], small):
            # A closing ReLU or clip gives the same on rounded numbers, and is cheaper on those.
            while len(nodes) > 1 and _clips(nodes[-1], nodes[-2].outputs[0]):
                nodes.pop()
            nodes.pop()
        yield from (node.outputs[0] for node in nodes)


def _is_free_to_inline(chain: ElementwiseChain, readers: Sequence[Node], small: Collection[Tensor]) -> bool:
    """Whether the chain is one reduction's prologue, or normalises a tensor by its own statistics."""
    if [node.primitive for node in readers] == [p.REDUCE]:
        return not any(x.node is not None and x.node.primitive in _TAKE_EPILOGUES for x in chain.operands)
    whole = [x.dtype for x in chain.operands if not is_broadcast(x, chain.result)]
    can_recompute = (
        node.primitive is p.REDUCE
        or (node.primitive is CHAIN and not is_broadcast(chain.result, node.outputs[0]))
        for node in readers
    )
    return whole == [FLOAT16] and any(x in small for x in chain.operands) and all(can_recompute)


def _clips(node: Node, x: Tensor) -> bool:
    """Whether the node is a minimum or a maximum of `x` and a constant."""
    is_extreme = kind_of(node) in ("maximum", "minimum")
    return is_extreme and node.operands[0] is x and node.operands[1].constant is not None


def _reduction_results(nodes: Sequence[Node]) -> set[Tensor]:
    """Returns the reductions' outputs and what is computed from them alone, whatever their sizes."""
    small: set[Tensor] = set()
    for node in nodes:
        result = node.outputs[0]
        if node.primitive in (*p.ELEMENTWISE, p.BROADCAST):
            is_small = any(x in small and not is_broadcast(x, result) for x in node.operands)
        elif node.primitive in (*MOVEMENTS, p.SOFTMAX, LOG_SOFTMAX, p.SCAN):
            sources = [x for x in node.operands if x.constant is None and x.dtype in FLOATS]
            is_small = bool(sources) and small.issuperset(sources)
        else:
            is_small = node.primitive is p.REDUCE
        if is_small:
            small.add(result)
    return small


def _superlinear_values(nodes: Sequence[Node], candidates: Collection[Tensor]) -> set[Tensor]:
    """Returns the values that grow faster than linearly in the stored values that they come from."""
    degrees: dict[Tensor, float] = {}  # 0 for a bounded value, and 2 for a square

    def degree_of(x: Tensor) -> float:
        return degrees.get(x, 1) if x.constant is None and x.dtype in FLOATS else 0

    for node in nodes:
        result, degree = node.outputs[0], _growth_degree(node, degree_of)
        degrees[result] = min(degree, 1) if result.dtype == FLOAT16 and result not in candidates else degree
    return {tensor for tensor, degree in degrees.items() if degree > 1}


def _is_unbounded_gemm(node: Node) -> bool:
    """Whether a GEMM multiplies two activations or takes float32, so that its output may be huge."""
    if node.primitive is p.MATMUL and all(x.constant is None for x in node.operands):
        return True
    return node.primitive in (p.MATMUL, CONVOLVE) and node.operands[0].dtype == FLOAT32


def _growth_degree(node: Node, degree_of: Callable[[Tensor], float]) -> float:
    """Returns the polynomial degree of a node's output, given those of its inputs."""
    if _is_unbounded_gemm(node):
        return max(sum(map(degree_of, node.operands[:2])), 1)
    if node.primitive is WEIGHTED_GATHER:
        return degree_of(node.operands[0])
    if node.primitive not in (*p.ELEMENTWISE, *MOVEMENTS, p.REDUCE, POOL, p.SCAN):
        return 0 if node.primitive is p.SOFTMAX else 1
    degrees = list(map(degree_of, node.operands))
    match kind_of(node):
        case "multiply":
            return sum(degrees)
        case "divide":
            return max(degrees[0] - degrees[1], 0)
        case "sqrt":
            return degrees[0] / 2
        case "power" if (exponent := scalar_value(node.operands[1])) is not None:
            return max(degrees[0] * exponent, 0) if degrees[0] else 0
        case "power" | "exp" | "sinh" | "cosh" | p.SCAN:
            return _EXPONENTIAL
        case "log" | "log1p":
            return min(degrees[0], 1)
        case "minimum":  # the upper end of a clip
            return min(degrees)
        case kind:
            return 0 if kind in _BOUNDED else max(degrees)
