"""Reduction fusion: recomputes an elementwise chain in each reader, and never stores it.

A reduction takes a float32 chain as its prologue. So the squares of a norm, or the products of a weighted
sum, never reach memory, and keep float32's range where the inputs have half precision. The arithmetic of an
index table, such as Resize's, is recomputed too, so that each table takes one kernel.
"""

from collections.abc import Sequence

from gpurt import dims, prims
from gpurt.dtypes import FLOAT32, HALVES
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, chain_node, fits_one_kernel
from gpurt.plan.excess_precision import GEMMS
from gpurt.plan.plan import list_readers
from gpurt.prims import Node, Tensor
from gpurt.prims.pools import POOL
from gpurt.prims.views import is_broadcast

_TAKE_EPILOGUES = (*GEMMS, POOL, prims.NORMALIZE)
_MOST_REPEATS = 8  # of a table's arithmetic, in a reader that broadcasts it


def fuse_reductions(nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Inlines such chains into their readers. A reduction gets its chain as the attribute `prologue`."""
    chains: dict[Node, ElementwiseChain] = {}  # what each node computes from memory, before any reduction
    for node in (node for node in nodes if node.primitive in (CHAIN, prims.REDUCE)):
        chains[node] = node.attributes.get("chain") or ElementwiseChain((), node.operands[0])
    readers, fused = list_readers(nodes), []
    tables = _index_tables(nodes)
    for node in nodes:
        chain = chains.get(node)
        if chain is None or not chain.nodes:
            fused.append(node)
        elif node.primitive is prims.REDUCE:
            attributes = {**node.attributes, "prologue": chain}
            fused.append(Node(prims.REDUCE, tuple(chain.operands), attributes, node.origin, node.outputs))
        elif chain.result not in outputs and (
            longer := _inlined(chain, readers[chain.result], chains, tables)
        ):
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


def _index_tables(nodes: Sequence[Node]) -> set[Tensor]:
    """Returns the tensors that views and chains compute from sizes and constants alone."""
    tables: set[Tensor] = set()
    for node in nodes:
        is_cheap = node.primitive in (CHAIN, prims.IOTA) or node.primitive.is_view
        if is_cheap and all(
            x in tables or x.constant is not None or x.host is not None for x in node.operands
        ):
            tables.update(node.outputs)
    return tables


def _saves_traffic(chain: ElementwiseChain, readers: Sequence[Node]) -> bool:
    """Whether computing a float32 chain in each reader moves fewer bytes than storing it."""
    whole = [x for x in chain.operands if not is_broadcast(x, chain.result)]
    if chain.result.dtype != FLOAT32:
        return False
    if any(x.dtype in HALVES for x in whole):
        return len(readers) == 1 or sum(x.dtype.itemsize for x in whole) <= FLOAT32.itemsize
    is_epilogue = any(x.node is not None and x.node.primitive in _TAKE_EPILOGUES for x in whole)
    return bool(whole) and [reader.primitive for reader in readers] == [prims.REDUCE] and not is_epilogue


def _inlined(
    chain: ElementwiseChain,
    readers: Sequence[Node],
    chains: dict[Node, ElementwiseChain],
    tables: set[Tensor],
) -> dict[Node, ElementwiseChain]:
    """Returns each reader's chain with this one prepended, or nothing unless that suits all of them."""
    if not all(reader in chains for reader in readers):
        return {}
    results = [chains[reader].result for reader in readers]
    if all(reader.outputs[0] in tables for reader in readers):
        repeats = [dims.exact_quotient(x.size, chain.result.size) for x in results]
        is_worthwhile = all(isinstance(each, int) and each <= _MOST_REPEATS for each in repeats)
    else:
        is_worthwhile = _saves_traffic(chain, readers) and all(
            dims.same_shape(x.shape, chain.result.shape) for x in results
        )
    if not is_worthwhile:
        return {}
    longer = {reader: chains[reader].with_producers(chain.nodes) for reader in readers}
    return longer if all(map(fits_one_kernel, longer.values())) else {}
