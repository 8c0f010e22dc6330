"""Epilogue fusion: fuses elementwise ops into the convolution, pool or integer GEMM before them."""

from collections.abc import Mapping, Sequence

from gpurt import dims
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, chain_node
from gpurt.plan.plan import count_readers
from gpurt.prims import Node, Primitive, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.pools import POOL
from gpurt.prims.quantization import INTEGER_MATMUL

# All have the attributes `producer`, a node, and `epilogue`, a chain.
FUSED_CONV = Primitive("fused_conv", None)
FUSED_POOL = Primitive("fused_pool", None)
FUSED_INT8_GEMM = Primitive("fused_int8_gemm", None)
_WITH_EPILOGUE = {CONVOLVE: FUSED_CONV, POOL: FUSED_POOL, INTEGER_MATMUL: FUSED_INT8_GEMM}


def fuse_epilogues(nodes: Sequence[Node], outputs: Sequence[Tensor | None], notes: list[Note]) -> list[Node]:
    """Merges each elementwise chain into its producer where possible, and notes why not elsewhere."""
    readers = count_readers(nodes, outputs)
    fused: dict[Node, Node] = {}
    for node in nodes:
        fused[node] = node
        if node.primitive is not CHAIN:
            continue
        chain = node.attributes["chain"]
        for producer in (x.node for x in chain.operands if x.node and x.node.primitive in _WITH_EPILOGUE):
            reason = why_not_epilogue(chain, producer, readers)
            if reason or fused[node] is not node:
                reason = reason or "it is folded into another node"
                notes.append(Note.of(NoteKind.NOT_FUSED, f"{not_folded(node, producer)}, because {reason}"))
                continue
            del fused[producer]
            fused[node] = with_epilogue(producer, chain)
    return list(fused.values())


def not_folded(chain: Node, producer: Node) -> str:
    """Returns the start of the note that says that a chain was not fused."""
    return f"{chain.origin}: it is not folded into {producer.origin}"


def with_epilogue(producer: Node, chain: ElementwiseChain) -> Node:
    """Returns the fused node of a producer and its epilogue."""
    operands = (*producer.operands, *(x for x in chain.operands if x.node is not producer))
    parts = {"producer": producer, "epilogue": chain}
    return Node(_WITH_EPILOGUE[producer.primitive], operands, parts, producer.origin, chain.results)


def producer_and_epilogue(node: Node) -> tuple[Node, ElementwiseChain]:
    """Returns the convolution, pool or 8-bit GEMM in a node, and its fused epilogue, which may be empty."""
    if node.primitive in _WITH_EPILOGUE.values():
        return node.attributes["producer"], node.attributes["epilogue"]
    return node, ElementwiseChain((), node.outputs[0])


def unfuse_epilogue(node: Node) -> list[Node]:
    """Returns the producer and its epilogue, or nothing for a node that this pass did not make."""
    if node.primitive not in _WITH_EPILOGUE.values():
        return []
    return [node.attributes["producer"], chain_node(node.attributes["epilogue"], node.origin)]


def why_not_epilogue(chain: ElementwiseChain, producer: Node, readers: Mapping[Tensor, int]) -> str | None:
    """Returns why the chain cannot take the producer's output from registers, or None if it can."""
    (result,) = producer.outputs
    if readers[result] > 1:
        return "something else reads its result too"
    if not dims.same_shape(result.shape, chain.result.shape):
        return "it broadcasts its result"
    return None
