"""Chooses each tensor's memory format, the order of its axes in memory, so that channels stay last.

Preferences travel backward from the readers of each tensor. A convolution writes any format.
The nodes between convolutions follow their operands, and change the format only where a reader would have to
copy. All other tensors are in C order.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpurt import dims, prims
from gpurt.backends.cuda.passes import affine
from gpurt.backends.cuda.passes.epilogue_fusion import FUSED_CONV, FUSED_POOL
from gpurt.backends.cuda.passes.gemm_fusion import GEMM, FusedGemm
from gpurt.plan.fusion import CHAIN
from gpurt.plan.views import Buffer, Order, View, c_order, channels_last
from gpurt.plan.wiring import ALIGNMENT
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.group_norm import GROUP_STATISTICS
from gpurt.prims.pools import POOL
from gpurt.prims.positions import POSITION
from gpurt.prims.sampling import BLEND

# Each of these reads any format, and writes the same one.
_FORMAT_PRESERVING = (CHAIN, POOL, FUSED_POOL, prims.CONCAT)
_VIEWS = (prims.RESHAPE, prims.PERMUTE, prims.SLICE, prims.BROADCAST)


class _Priority(IntEnum):
    MILD = 0  # a later node would have to change the format
    FOR_SPEED = 1  # of a convolution
    REQUIRED = 2  # any other format may be copied
    OUTPUT = 3  # any other format will be


class _Preference(NamedTuple):
    priority: _Priority
    order: Order

    @property
    def is_required(self) -> bool:
        return self.priority >= _Priority.REQUIRED


class MemoryFormats:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Tensor | None]) -> None:
        self._preferences: dict[Tensor, _Preference] = {}
        self._spatial: set[Tensor] = set()  # those that come from a convolution or lead to one
        self._gemms: dict[Tensor, FusedGemm] = {
            node.outputs[0]: node.attributes["gemm"] for node in nodes if node.primitive is GEMM
        }
        for node in nodes:
            if _convolution(node) or (_keeps_format(node) and not self._spatial.isdisjoint(node.operands)):
                self._spatial.update(node.outputs)
        if not self._spatial:
            return
        self._preferences = {
            x: _Preference(_Priority.OUTPUT, c_order(x.rank)) for x in outputs if x is not None
        }
        for node in reversed(nodes):
            if _convolution(node):  # an epilogue's results share one format
                self._preferences[node.outputs[0]] = max(map(self._preference, node.outputs), key=_ranking)
            for operand, new in self._of_operands(node):
                self._preferences[operand] = max(new, self._preferences.get(operand, new), key=_ranking)
                if new.priority is _Priority.FOR_SPEED:
                    self._spatial.add(operand)

    def preferred(self, tensor: Tensor) -> Order:
        return self._preference(tensor).order if tensor in self._spatial else c_order(tensor.rank)

    def following(self, tensor: Tensor, operands: Sequence[View]) -> Order:
        """The format of most of `operands`, which have the tensor's rank, unless its readers need another."""
        preferred = self.preferred(tensor)
        if tensor not in self._spatial or self._preference(tensor).is_required:
            return preferred
        orders = (preferred, channels_last(tensor.rank), c_order(tensor.rank))
        return max(orders, key=lambda order: sum(view.lies_in(order) for view in operands))

    def of_map(self, tensor: Tensor, operands: Sequence[View]) -> Order:
        """An elementwise kernel transposes at little cost, so it does that for a convolution too."""
        if tensor in self._gemms:
            return self.of_gemm(tensor)
        if self._preference(tensor).priority is _Priority.FOR_SPEED:
            return self.preferred(tensor)
        return self.following(tensor, operands)

    def of_gemm(self, tensor: Tensor) -> Order:
        """The same for every variant: C order, unless the epilogue can write a transposed output in place."""
        preference, gemm = self._preference(tensor), self._gemms.get(tensor)
        if gemm is None or preference.priority is not _Priority.OUTPUT or gemm.epilogue.extra_results:
            return c_order(tensor.rank)
        matrix = dims.product(tensor.shape[:-1]), tensor.shape[-1]
        is_matrix = View.whole(Buffer(0), tensor.dtype, tensor.shape, preference.order).reshape(matrix)
        is_for_library = not isinstance(affine.read(gemm.epilogue, gemm.sums[0]), str)
        return preference.order if is_matrix and not is_for_library else c_order(tensor.rank)

    def _preference(self, tensor: Tensor) -> _Preference:
        return self._preferences.get(tensor, _Preference(_Priority.MILD, channels_last(tensor.rank)))

    def _of_operands(self, node: Node) -> Iterator[tuple[Tensor, _Preference]]:
        if _reduces_in_any_format(node):
            return
        if not (_convolution(node) or _keeps_format(node)):
            yield from ((operand, _needs_c_order(operand)) for operand in node.operands)
            return
        result, first, own = node.outputs[0], node.operands[0], self._preference(node.outputs[0])
        inherited = own._replace(priority=_Priority.MILD) if own.is_required else own
        if conv := _convolution(node):
            yield first, _Preference(_Priority.FOR_SPEED, _input_format(conv))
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
    if node.primitive is FUSED_CONV:
        conv: Node = node.attributes["producer"]
        return conv
    return node if node.primitive is CONVOLVE else None


def _keeps_format(node: Node) -> bool:
    if node.primitive is BLEND:
        return dims.same(node.operands[1].shape[1], 1)
    if node.primitive is prims.GATHER:
        return node.operands[1].rank == 1
    return node.primitive in (*_FORMAT_PRESERVING, *_VIEWS)


def _reduces_in_any_format(node: Node) -> bool:
    """Over the channels, or over all the pixels of an image."""
    if node.primitive not in (prims.REDUCE, POSITION):
        return node.primitive is GROUP_STATISTICS
    axes = node.attributes["axes"]
    return axes == (1,) or set(axes) >= set(range(2, node.outputs[0].rank))


def _input_format(conv: Node) -> Order:
    """Channels that fill no whole vectors are read one at a time, and that goes best along the pixels."""
    x = conv.operands[0]
    has_whole_vectors = dims.always_multiple(x.shape[1] * x.dtype.itemsize, ALIGNMENT)
    return channels_last(x.rank) if has_whole_vectors or conv.attributes["groups"] > 1 else c_order(x.rank)


def _needs_c_order(tensor: Tensor) -> _Preference:
    return _Preference(_Priority.REQUIRED, c_order(tensor.rank))


def _ranking(preference: _Preference) -> tuple[int, bool]:
    is_c_order = preference.order == c_order(len(preference.order))
    return min(preference.priority, _Priority.REQUIRED), is_c_order


def _before_reshape(preference: _Preference, operand: Tensor, result: Tensor) -> _Preference:
    """A format that the reshape need not copy."""

    def reshaped(tensor: Tensor, order: Order, like: Tensor) -> View | None:
        return View.whole(Buffer(0), tensor.dtype, tensor.shape, order).reshape(like.shape)

    as_preferred = reshaped(result, preference.order, operand)
    keeps_channels_last = reshaped(operand, channels_last(operand.rank), result) is not None
    if as_preferred is not None and (keeps_channels_last or not as_preferred.is_dense):
        return preference._replace(order=as_preferred.order)
    if keeps_channels_last and not preference.is_required:
        return preference._replace(order=channels_last(operand.rank))
    return _needs_c_order(operand)
