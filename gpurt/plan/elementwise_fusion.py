"""Elementwise fusion: joins elementwise primitives into chains, each of which runs as one pass.

The groups depend only on how primitives connect, so they do not multiply with the sizes of a run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpurt import prims
from gpurt.prims import Node, Primitive, Tensor

CHAIN = Primitive("chain", None)  # attribute `chain`

# A kernel's parameters must fit in 4 KB.
_MAX_CHAIN_NODES = 48
_MAX_CHAIN_TENSORS = 12


@dataclass(frozen=True)
class ElementwiseChain:
    """Elementwise nodes that run as one pass. With no nodes, it is a copy of `result`."""

    nodes: tuple[Node, ...]
    result: Tensor
    extra_results: tuple[Tensor, ...] = ()  # of the same shape, no narrower in type, and stored too

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.result, *self.extra_results

    @property
    def operands(self) -> list[Tensor]:
        made = {node.outputs[0] for node in self.nodes}
        reads = [tensor for node in self.nodes for tensor in node.operands] or [self.result]
        return [tensor for tensor in dict.fromkeys(reads) if tensor not in made]

    def with_producers(self, nodes: Sequence[Node]) -> "ElementwiseChain":
        """Returns the chain with `nodes` prepended, so that it computes their results itself."""
        return replace(self, nodes=tuple(dict.fromkeys((*nodes, *self.nodes))))

    def for_result(self, result: Tensor) -> "ElementwiseChain":
        """Returns the part of the chain that computes `result`."""
        needed, nodes = {result}, []
        for node in reversed(self.nodes):
            if node.outputs[0] in needed:
                needed.update(node.operands)
                nodes.append(node)
        return ElementwiseChain(tuple(reversed(nodes)), result)


def chain_node(chain: ElementwiseChain, origin: str) -> Node:
    """Wraps a chain as a node. Extra results that are also its operands are not stored again."""
    operands = tuple(chain.operands)
    chain = replace(chain, extra_results=tuple(x for x in chain.extra_results if x not in operands))
    return Node(CHAIN, operands, {"chain": chain}, origin, chain.results)


def is_immediate(tensor: Tensor) -> bool:
    """Whether it is a scalar constant, which a fused elementwise kernel takes by value."""
    return tensor.constant is not None and tensor.size == 1


def fuse_elementwise(nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Replaces elementwise nodes with chain nodes.

    A node joins a chain if nothing outside that chain reads its result. Otherwise it ends a chain.
    """
    readers: dict[Tensor | None, set[Node | None]] = {tensor: {None} for tensor in outputs}
    members: dict[Node, list[Node]] = {}  # by the last node of each chain, in reverse order
    for node in reversed(nodes):
        end = node
        if node.primitive in prims.ELEMENTWISE:
            reader, *others = readers[node.outputs[0]]
            if reader and not others and reader in members and _fits_in_chain(members[reader], node):
                end = reader
            members.setdefault(end, []).append(node)
        for tensor in node.operands:
            readers.setdefault(tensor, set()).add(end)
    fused = []
    for node in nodes:
        if node in members:
            chain = ElementwiseChain(tuple(reversed(members[node])), node.outputs[0])
            fused.append(chain_node(chain, node.origin))
        elif node.primitive not in prims.ELEMENTWISE:
            fused.append(node)
    return fused


def _fits_in_chain(members: Sequence[Node], node: Node) -> bool:
    return fits_one_kernel(ElementwiseChain((node, *members), members[0].outputs[0]))


def fits_one_kernel(chain: ElementwiseChain) -> bool:
    """Whether the chain is small enough for one kernel's parameters."""
    tensors = sum(not is_immediate(tensor) for tensor in chain.operands) + len(chain.extra_results)
    return len(chain.nodes) <= _MAX_CHAIN_NODES and tensors <= _MAX_CHAIN_TENSORS
