"""Elementwise fusion on the CPU: a chain of ops over large tensors runs one cache-sized block at a time.

Only a chain's result is ever whole in memory, and it overwrites an operand if nothing else reads that.
Small tensors stay in the cache anyway, so their steps are left as they are.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cpu.elementwise import takes_out
from gpurt.dtypes import NDArray
from gpurt.plan.elementwise_fusion import ElementwiseChain, fuse_elementwise
from gpurt.plan.plan import Plan, count_readers
from gpurt.prims import Node, Tensor, buffers
from gpurt.prims.cache_blocking import BLOCK_ELEMENTS, Index
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.parallel import for_each_block

# Their results are new arrays in row-major order, as a rule, and belong to the run alone.
_OVERWRITABLE = (prims.MATMUL, CONVOLVE, prims.NORMALIZE, prims.SOFTMAX, prims.MAP)


def fuse_large_chains(plan: Plan) -> list[Node]:
    """Returns the plan's nodes, with each elementwise chain over large tensors fused into one node.

    That node has the attributes `chain`, `shape` and `overwrites`, which is an operand's index or None.
    """
    members = dict.fromkeys(filter(_is_large_elementwise, plan.nodes))
    if not members:
        return plan.nodes
    # What is broadcast ends a chain, or each block would compute it again.
    ends = [
        tensor
        for node in plan.nodes
        for tensor in node.operands
        if node not in members or not dims.same_shape(tensor.shape, node.outputs[0].shape)
    ]
    chains = {node.outputs[0]: node for node in fuse_elementwise(list(members), [*ends, *plan.outputs])}
    nodes = [
        chains[node.outputs[0]] if node in members else node
        for node in plan.nodes
        if node not in members or node.outputs[0] in chains
    ]
    readers = count_readers(nodes, plan.outputs)
    for node in chains.values():
        (result,) = node.outputs
        reusable = (i for i, tensor in enumerate(node.operands) if _can_overwrite(tensor, result, readers))
        node.attributes = {**node.attributes, "shape": result.shape, "overwrites": next(reusable, None)}
    return nodes


def _is_large_elementwise(node: Node) -> bool:
    if node.primitive not in (prims.MAP, prims.CAST, prims.WHERE):
        return False
    has_strings = any(tensor.dtype.hasobject for tensor in node.operands)
    return not has_strings and dims.upper_bound(node.outputs[0].size) >= 2 * BLOCK_ELEMENTS


def _can_overwrite(tensor: Tensor, result: Tensor, readers: Mapping[Tensor, int]) -> bool:
    """Whether a chain may write its `result` into the buffer of its operand `tensor`."""
    if tensor.dtype != result.dtype or not dims.same_shape(tensor.shape, result.shape):
        return False
    while readers[tensor] == 1 and tensor.node is not None:
        if tensor.node.primitive is not prims.RESHAPE:
            return tensor.node.primitive in _OVERWRITABLE
        tensor = tensor.node.operands[0]
    return False


class _ChainOp(NamedTuple):
    """One elementwise op of a fused chain."""

    function: Callable[..., Any]
    operands: list[int]  # among the block of the result, the chain's operands, and the results of its ops
    takes_out: bool
    spent: int | None  # a value that nothing reads later, which this op can overwrite


class BlockedChain:
    """Runs a fused elementwise chain one cache-sized block at a time."""

    def __init__(
        self, chain: ElementwiseChain, overwrites: int | None, bind: Callable[[Node], Callable[..., Any]]
    ) -> None:
        self._dtype, self._overwrites = chain.result.dtype, overwrites
        made = [node.outputs[0] for node in chain.nodes]
        index_of = {tensor: index for index, tensor in enumerate([None, *chain.operands, *made])}
        last_reader = {tensor: node for node in chain.nodes for tensor in node.operands}
        owned = made if overwrites is None else [*made, chain.operands[overwrites]]
        is_target_free = overwrites is None
        self._ops = []
        for node in chain.nodes:
            function, dtype = bind(node), node.outputs[0].dtype
            dying = (x for x in node.operands if x in owned and last_reader[x] is node and x.dtype == dtype)
            spent = next((index_of[x] for x in dying), None)
            if spent is None and is_target_free and takes_out(function) and dtype == self._dtype:
                spent, is_target_free = index_of[None], False
            self._ops.append(
                _ChainOp(function, [index_of[x] for x in node.operands], takes_out(function), spent)
            )

    def __call__(self, *operands: NDArray, shape: tuple[int, ...]) -> NDArray:
        if self._overwrites is not None and operands[self._overwrites].flags.c_contiguous:
            result = operands[self._overwrites]
        else:
            result = buffers.empty(shape, self._dtype)
        # A lone number stays one, which numpy has faster loops for.
        whole = [
            x if x.shape == shape else x.reshape(()) if x.size == 1 else np.broadcast_to(x, shape)
            for x in operands
        ]

        def compute(index: Index) -> None:
            self._compute_block([result[index], *[x[index] if x.ndim else x for x in whole]])

        for_each_block(compute, shape)
        return result

    def _compute_block(self, values: list[Any]) -> None:
        target, last = values[0], self._ops[-1]
        for op in self._ops:
            function, operands, has_out, spent = op
            arguments = [values[index] for index in operands]
            if has_out and op is last:
                function(*arguments, out=target)
                return
            if has_out and spent is not None and values[spent].ndim:
                values.append(function(*arguments, out=values[spent]))
            else:
                values.append(function(*arguments))
        target[...] = values[-1]
