"""Chooses each tensor's memory format, the order of its axes in memory, so that channels stay last.

Preferences travel backward from the readers of each tensor. A convolution writes any format.
The nodes between convolutions follow their operands, and change the format only where a reader would have to
copy. All other tensors are in C order.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpurt import dims, prims
from gpurt.backends.cuda.passes import blas_epilogue
from gpurt.backends.cuda.passes.epilogue_fusion import FUSED_CONV, FUSED_POOL, producer_and_epilogue
from gpurt.backends.cuda.passes.gemm_fusion import GEMM, FusedGemm
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import CHAIN
from gpurt.plan.plan import count_readers
from gpurt.plan.views import AxisOrder, StridedView, c_order, channels_last, dense_layout
from gpurt.prims import Node, Tensor
from gpurt.prims.arg_reduce import ARG_REDUCE
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.group_norm import GROUP_STATISTICS
from gpurt.prims.interpolation import WEIGHTED_GATHER
from gpurt.prims.pools import POOL

# Each of these reads any format, and writes the same one.
_FORMAT_PRESERVING = (CHAIN, POOL, FUSED_POOL, prims.CONCAT)
_VIEWS = (prims.RESHAPE, prims.PERMUTE, prims.SLICE, prims.BROADCAST)


class _FormatPriority(IntEnum):
    MILD = 0  # a later node would have to change the format
    FOR_SPEED = 1  # of a convolution
    REQUIRED = 2  # any other format may be copied
    OUTPUT = 3  # any other format will be


class _FormatPreference(NamedTuple):
    """The memory format that a tensor's readers want, and how strongly."""

    priority: _FormatPriority
    order: AxisOrder

    @property
    def is_required(self) -> bool:
        return self.priority >= _FormatPriority.REQUIRED


class MemoryFormats:
    """The memory format, such as channels last, in which each tensor of a plan should be written."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> None:
        self._preferences: dict[Tensor, _FormatPreference] = {}
        self._spatial: set[Tensor] = set()  # those that come from a convolution or lead to one
        self._gemms: dict[Tensor, FusedGemm] = {
            node.outputs[0]: node.attributes["gemm"] for node in nodes if node.primitive is GEMM
        }
        readers = count_readers(nodes, outputs)
        self._transposed: dict[Tensor, AxisOrder] = {  # the order in which its only reader would be dense
            node.operands[0]: tuple(node.attributes["axes"])
            for node in nodes
            if node.primitive is prims.PERMUTE and readers[node.operands[0]] == 1
        }
        for node in nodes:
            if _convolution(node) or (_keeps_format(node) and not self._spatial.isdisjoint(node.operands)):
                self._spatial.update(node.outputs)
        if not self._spatial:
            return
        self._preferences = {
            x: _FormatPreference(_FormatPriority.OUTPUT, c_order(x.rank)) for x in outputs if x is not None
        }
        for node in reversed(nodes):
            if _convolution(node):  # an epilogue's results share one format
                self._preferences[node.outputs[0]] = max(map(self._preference, node.outputs), key=_ranking)
            for operand, new in self._operand_preferences(node):
                self._preferences[operand] = max(new, self._preferences.get(operand, new), key=_ranking)
                if new.priority is _FormatPriority.FOR_SPEED:
                    self._spatial.add(operand)

    def preferred(self, tensor: Tensor) -> AxisOrder:
        """Returns the format that the tensor's readers prefer."""
        return self._preference(tensor).order if tensor in self._spatial else c_order(tensor.rank)

    def following(self, tensor: Tensor, operands: Sequence[StridedView]) -> AxisOrder:
        """Returns the format that most of `operands` have, unless the tensor's readers require another."""
        preferred = self.preferred(tensor)
        if tensor not in self._spatial or self._preference(tensor).is_required:
            return preferred
        orders = (preferred, channels_last(tensor.rank), c_order(tensor.rank))
        return max(orders, key=lambda order: sum(view.follows_order(order) for view in operands))

    def of_map(self, tensor: Tensor, operands: Sequence[StridedView]) -> AxisOrder:
        """Returns the format of an elementwise output. Such a kernel transposes cheaply for a convolution."""
        if tensor in self._gemms:
            return self.of_gemm(tensor)
        if self._preference(tensor).priority is _FormatPriority.FOR_SPEED:
            return self.preferred(tensor)
        order = None if tensor in self._spatial else self._transposed.get(tensor)
        if order is not None and all(view.follows_order(order) for view in operands):
            return order  # the chain stands between two transposes, as a batch norm of tokens does
        return self.following(tensor, operands)

    def of_gemm(self, tensor: Tensor) -> AxisOrder:
        """Returns the format of a GEMM's output: C order, unless it can write a transposed plan output."""
        preference, gemm = self._preference(tensor), self._gemms.get(tensor)
        if gemm is None or preference.priority is not _FormatPriority.OUTPUT or gemm.epilogue.extra_results:
            return c_order(tensor.rank)
        matrix = dims.product(tensor.shape[:-1]), tensor.shape[-1]
        is_matrix = dense_layout(tensor, preference.order).reshape(matrix)
        is_for_library = not isinstance(blas_epilogue.match_chain(gemm.epilogue, gemm.sums[0]), str)
        return preference.order if is_matrix and not is_for_library else c_order(tensor.rank)

    def _preference(self, tensor: Tensor) -> _FormatPreference:
        default = _FormatPreference(_FormatPriority.MILD, channels_last(tensor.rank))
        return self._preferences.get(tensor, default)

    def _operand_preferences(self, node: Node) -> Iterator[tuple[Tensor, _FormatPreference]]:
        """Yields the format that the node prefers for each of its inputs."""
        if _reduces_in_any_format(node):
            return
        if not (_convolution(node) or _keeps_format(node)):
            yield from ((operand, _needs_c_order(operand)) for operand in node.operands)
            return
        result, first, own = node.outputs[0], node.operands[0], self._preference(node.outputs[0])
        inherited = own._replace(priority=_FormatPriority.MILD) if own.is_required else own
        if conv := _convolution(node):
            yield first, _FormatPreference(_FormatPriority.FOR_SPEED, _input_format(conv))
            yield from ((operand, _needs_c_order(operand)) for operand in conv.operands[1:])
            residuals = node.operands[len(conv.operands) :]
            yield from ((operand, inherited) for operand in residuals if operand.rank == result.rank)
        elif node.primitive in _FORMAT_PRESERVING:
            yield from ((operand, inherited) for operand in node.operands if operand.rank == result.rank)
        elif node.primitive is prims.RESHAPE:
            yield first, _before_reshape(own, first, result)
        elif node.primitive is prims.PERMUTE:
            yield first, own._replace(order=tuple(node.attributes["axes"][axis] for axis in own.order))
        elif first.rank == result.rank:
            yield first, inherited if node.primitive is prims.BROADCAST else own
            yield from ((table, _needs_c_order(table)) for table in node.operands[1:])


def _convolution(node: Node) -> Node | None:
    """Returns the convolution in a fused or plain node, or None."""
    return producer_and_epilogue(node)[0] if node.primitive in (CONVOLVE, FUSED_CONV) else None


def _keeps_format(node: Node) -> bool:
    """Whether the node can write its output in its input's memory format."""
    if node.primitive is WEIGHTED_GATHER:
        return dims.same(node.operands[1].shape[1], 1)
    if node.primitive is prims.GATHER:
        return node.operands[1].rank == 1
    return node.primitive in (*_FORMAT_PRESERVING, *_VIEWS)


def _reduces_in_any_format(node: Node) -> bool:
    """Whether the node reduces over the channels or over all pixels, which works in either format."""
    if node.primitive not in (prims.REDUCE, ARG_REDUCE):
        return node.primitive is GROUP_STATISTICS
    axes = node.attributes["axes"]
    return axes == (1,) or set(axes) >= set(range(2, node.outputs[0].rank))


def _input_format(conv: Node) -> AxisOrder:
    """Returns a convolution's best input format: channels last, unless they fill no whole vectors."""
    x = conv.operands[0]
    has_whole_vectors = dims.always_multiple(x.shape[1] * x.dtype.itemsize, ALIGNMENT)
    return channels_last(x.rank) if has_whole_vectors or conv.attributes["groups"] > 1 else c_order(x.rank)


def _needs_c_order(tensor: Tensor) -> _FormatPreference:
    return _FormatPreference(_FormatPriority.REQUIRED, c_order(tensor.rank))


def _ranking(preference: _FormatPreference) -> tuple[int, bool]:
    """Returns a sort key for preferences. C order wins ties."""
    is_c_order = preference.order == c_order(len(preference.order))
    return min(preference.priority, _FormatPriority.REQUIRED), is_c_order


def _before_reshape(preference: _FormatPreference, operand: Tensor, result: Tensor) -> _FormatPreference:
    """Returns a format for a reshape's input with which the reshape need not copy."""

    as_preferred = dense_layout(result, preference.order).reshape(operand.shape)
    keeps_channels_last = dense_layout(operand, channels_last(operand.rank)).reshape(result.shape) is not None
    if as_preferred is not None and (keeps_channels_last or not as_preferred.is_dense):
        return preference._replace(order=as_preferred.order)
    if keeps_channels_last and not preference.is_required:
        return preference._replace(order=channels_last(operand.rank))
    return _needs_c_order(operand)
