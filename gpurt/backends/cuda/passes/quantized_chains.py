"""Moves the ends of a quantized model's elementwise chains, so that what passes between kernels is 8-bit.

Elementwise fusion alone would store int32 sums or dequantized floats in places: four times the bytes.
"""

from collections.abc import Sequence
from dataclasses import replace

from gpurt import dims, prims
from gpurt.dtypes import INT32
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, chain_node, fits_one_kernel, is_immediate
from gpurt.plan.plan import list_readers
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.quantization import INT8_TYPES, INTEGER_MATMUL

_AFFINE = ("subtract", "multiply")


def end_chains_at_int8(nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Re-splits elementwise chains, before epilogue fusion, so that they read and write 8-bit tensors."""
    return [part for node in _repeat_dequantizations(nodes, outputs) for part in _split_requantizations(node)]


def _repeat_dequantizations(nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Moves a dequantization that several chains read from its producer's chain into each of them."""
    chains = {node: node.attributes["chain"] for node in nodes if node.primitive is CHAIN}
    readers, kept = list_readers(nodes), set(outputs)
    for node, chain in chains.items():
        tail, users = _dequantization(chain), readers[chain.result]
        if not tail or chain.result in kept or not all(user in chains for user in users):
            continue
        longer = {user: chains[user].with_producers(tail) for user in users}
        if all(map(fits_one_kernel, longer.values())):
            chains.update(longer)
            chains[node] = chain.for_result(tail[0].operands[0])
    moved = {node: chain for node, chain in chains.items() if chain is not node.attributes["chain"]}
    remaining = (node for node in nodes if node not in chains or chains[node].nodes)
    return [chain_node(moved[node], node.origin) if node in moved else node for node in remaining]


def _dequantization(chain: ElementwiseChain) -> list[Node]:
    """Returns the chain's last nodes, if they dequantize one 8-bit tensor with constant scalars."""
    producers = {node.outputs[0]: node for node in chain.nodes}
    tail: list[Node] = []
    tensor = chain.result
    while tensor.dtype not in INT8_TYPES:
        node = producers.get(tensor)
        if node is None or not (node.primitive is prims.CAST or node.attributes.get("op") in _AFFINE):
            return []
        tensor, *parameters = node.operands
        if not all(map(is_immediate, parameters)):
            return []
        tail.insert(0, node)
    return tail


def _split_requantizations(node: Node) -> list[Node]:
    """Splits a chain that reads several integer GEMMs, so that each gets an epilogue of its own."""
    if node.primitive is not CHAIN:
        return [node]
    chain: ElementwiseChain = node.attributes["chain"]
    sums = list(filter(_is_integer_sums, chain.operands))
    fused = next((each for each in sums if dims.same_shape(each.shape, chain.result.shape)), None)
    heads = []
    for each in sums:
        if each is not fused and (head := _requantization(chain, each)):
            heads.append(chain_node(head, head.nodes[-1].origin))
            chain = replace(chain, nodes=tuple(member for member in chain.nodes if member not in head.nodes))
    return [*heads, chain_node(chain, node.origin)] if heads else [node]


def _is_integer_sums(tensor: Tensor) -> bool:
    producer = tensor.node
    return tensor.dtype == INT32 and producer is not None and producer.primitive in (CONVOLVE, INTEGER_MATMUL)


def _requantization(chain: ElementwiseChain, sums: Tensor) -> ElementwiseChain | None:
    """Returns the chain's part from `sums` to its first 8-bit value, if the rest reads only that."""
    reached, members = {sums}, []
    for node in chain.nodes[:-1]:
        if reached.isdisjoint(node.operands):
            continue
        members.append(node)
        if node.outputs[0].dtype in INT8_TYPES:
            head = ElementwiseChain(tuple(members), node.outputs[0])
            others = [each for each in chain.nodes if each not in members]
            is_apart = all(reached.isdisjoint(each.operands) for each in others)
            return head if is_apart and set(head.operands) <= set(chain.operands) else None
        reached.add(node.outputs[0])
    return None
