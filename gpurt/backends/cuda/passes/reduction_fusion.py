"""Reduction fusion: recomputes a float32 chain of half-precision inputs in each reader, and never stores it.

A reduction takes the chain as its prologue. So the squares of a norm, or the exponentials of a softmax, keep
float32's range and never reach memory.
"""

from collections.abc import Sequence

from gpurt import dims, prims
from gpurt.dtypes import FLOAT32, HALVES
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, chain_node, fits_one_kernel
from gpurt.plan.plan import list_readers
from gpurt.prims import Node, Tensor
from gpurt.prims.views import is_broadcast


def fuse_reductions(nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Inlines such chains into their readers. A reduction gets its chain as the attribute `prologue`."""
    chains: dict[Node, ElementwiseChain] = {}  # what each node computes from memory, before any reduction
    for node in (node for node in nodes if node.primitive in (CHAIN, prims.REDUCE)):
        chains[node] = node.attributes.get("chain") or ElementwiseChain((), node.operands[0])
    readers, fused = list_readers(nodes), []
    for node in nodes:
        chain = chains.get(node)
        if chain is None or not chain.nodes:
            fused.append(node)
        elif node.primitive is prims.REDUCE:
            attributes = {**node.attributes, "prologue": chain}
            fused.append(Node(prims.REDUCE, tuple(chain.operands), attributes, node.origin, node.outputs))
        elif chain.result not in outputs and (longer := _inlined(chain, readers[chain.result], chains)):
            chains.update(longer)
        else:
            fused.append(node if chain is node.attributes["chain"] else chain_node(chain, node.origin))
    return fused


def unfuse_reduction(node: Node) -> list[Node]:
    """Returns the prologue and the plain reduction, or nothing for a node that this pass did not make."""
    if node.primitive is not prims.REDUCE or "prologue" not in node.attributes:
        return []
    reduction = node.outputs[0].node
    assert reduction is not None
    return [chain_node(node.attributes["prologue"], node.origin), reduction]


def _inlined(
    chain: ElementwiseChain, readers: Sequence[Node], chains: dict[Node, ElementwiseChain]
) -> dict[Node, ElementwiseChain]:
    """Returns each reader's chain with this one prepended, or nothing unless that suits all of them."""
    whole = [x.dtype for x in chain.operands if not is_broadcast(x, chain.result)]
    if chain.result.dtype != FLOAT32 or HALVES.isdisjoint(whole):
        return {}
    if len(readers) > 1 and sum(dtype.itemsize for dtype in whole) > FLOAT32.itemsize:
        return {}
    if not all(x in chains and dims.same_shape(chains[x].result.shape, chain.result.shape) for x in readers):
        return {}
    longer = {reader: chains[reader].with_producers(chain.nodes) for reader in readers}
    return longer if all(map(fits_one_kernel, longer.values())) else {}
