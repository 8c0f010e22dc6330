"""Last-token slicing: where a few positions of a result are read, computes only those.

A decoder's last logits then cost one row of its head, and of all that follows its last attention. The
positions are those of a slice of one, or of a gather by an input of the plan.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from gpurt import dims, prims
from gpurt.dims import Dim
from gpurt.prims import Node, Tensor
from gpurt.prims.core import CAST, MAP, WHERE
from gpurt.prims.tape import Tape, recording

_MATMULS = (prims.MATMUL, prims.QUANTIZED_MATMUL)


class _AxisPosition(NamedTuple):
    axis: int  # any but the last
    where: Dim | Tensor  # one position, or a vector of them

    @property
    def extent(self) -> Dim:
        return self.where.shape[0] if isinstance(self.where, Tensor) else 1

    def take(self, tensor: Tensor) -> Tensor:
        if isinstance(self.where, Tensor):
            return prims.gather(tensor, self.where, self.axis)
        return prims.narrow(tensor, self.axis, self.where, 1)


def hoist_slices(nodes: list[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Moves slices and gathers of positions before the row-wise nodes that feed them, and returns the nodes.

    It changes the nodes in place: those that are sliced keep their result tensors, with new shapes.
    """
    sliced = _find_sliceable(nodes, outputs)
    if not any(node.primitive in _MATMULS for node in sliced):  # nothing else is worth a strided read
        return nodes
    tape = Tape(lambda _: None)
    with recording(tape):
        for node in nodes:
            tape.origin = node.origin
            if node in sliced:
                _slice_node(node, *sliced[node], sliced)
            elif node.primitive is prims.SLICE and node.operands[0].node in sliced:
                node.attributes = {**node.attributes, "start": 0}
            elif node.primitive is prims.GATHER and node.operands[0].node in sliced:
                node.primitive, node.inputs = prims.RESHAPE, node.inputs[:1]
                node.attributes = {"shape": node.outputs[0].shape}
            tape.nodes.append(node)
    return tape.nodes


def _find_sliceable(
    nodes: Sequence[Node], outputs: Sequence[Tensor | None]
) -> dict[Node, tuple[_AxisPosition, list[_AxisPosition | None]]]:
    """Finds the row-wise nodes of which one position is read, and the position needed of each input."""
    wanted: dict[Tensor | None, _AxisPosition | None] = dict.fromkeys(outputs)  # None for the whole
    sliced = {}
    for node in reversed(nodes):
        position = wanted.get(node.outputs[0]) if len(node.outputs) == 1 else None
        needs = position and _operand_positions(node, position)
        if position and needs:
            sliced[node] = position, needs
        for tensor, need in zip(node.inputs, needs or _positions_read(node), strict=True):
            wanted[tensor] = need if _is_same_position(wanted.get(tensor, need), need) else None
    return sliced


def _is_same_position(a: _AxisPosition | None, b: _AxisPosition | None) -> bool:
    if a is None or b is None or a.axis != b.axis:
        return False
    if isinstance(a.where, Tensor) or isinstance(b.where, Tensor):
        return a.where is b.where
    return dims.same(a.where, b.where)


def _positions_read(node: Node) -> list[_AxisPosition | None]:
    """Returns the positions that a slice or a gather reads, and None for any other node's inputs."""
    where = node.attributes
    if node.primitive is prims.SLICE and dims.same(where["count"], 1):
        shape = node.operands[0].shape
        if where["axis"] < len(shape) - 1 and not dims.same(shape[where["axis"]], 1):
            return [_AxisPosition(where["axis"], where["start"])]
    if node.primitive is prims.GATHER:
        x, rows = node.operands
        is_input = rows.node is None and rows.constant is None and rows.host is None
        are_fewer = 0 < dims.traced_value(rows.size) < dims.traced_value(x.shape[where["axis"]])
        if is_input and are_fewer and rows.rank == 1 and where["axis"] < x.rank - 1:
            return [_AxisPosition(where["axis"], rows), None]
    return [None] * len(node.inputs)


def _operand_positions(node: Node, position: _AxisPosition) -> list[_AxisPosition | None] | None:
    """Returns the position needed of each input to compute `position`, or None if rows interact."""
    primitive, rank = node.primitive, node.outputs[0].rank
    if primitive in (MAP, CAST, WHERE):
        return [_broadcast_position(tensor, rank, position) for tensor in node.operands]
    if primitive is prims.RESHAPE:  # one that keeps the rows, such as a Squeeze after their axis
        before, after = node.operands[0].shape, node.outputs[0].shape
        count = position.axis + 1
        keeps_rows = len(before) > count and dims.same_shape(before[:count], after[:count])
        return [position] if keeps_rows and dims.same(before[-1], after[-1]) else None
    is_row_wise = (
        primitive in (prims.NORMALIZE, prims.SOFTMAX, prims.QUANTIZED_MATMUL)
        or (primitive is prims.MATMUL and node.operands[1].rank == 2)
        or (primitive is prims.SLICE and node.attributes["axis"] == rank - 1)
    )
    return [position, *[None] * (len(node.inputs) - 1)] if is_row_wise else None


def _broadcast_position(tensor: Tensor, rank: int, position: _AxisPosition) -> _AxisPosition | None:
    """Maps a position of an elementwise result to its operand, or to None if that is broadcast there."""
    axis = position.axis - (rank - tensor.rank)
    return None if axis < 0 or dims.same(tensor.shape[axis], 1) else position._replace(axis=axis)


def _slice_node(
    node: Node, position: _AxisPosition, needs: Sequence[_AxisPosition | None], sliced: Container[Node | None]
) -> None:
    """Slices a node's inputs, other than the results of `sliced` nodes, and shrinks its result."""
    node.inputs = tuple(
        tensor if tensor is None or need is None or tensor.node in sliced else need.take(tensor)
        for tensor, need in zip(node.inputs, needs, strict=True)
    )
    (result,) = node.outputs
    result.shape = (*result.shape[: position.axis], position.extent, *result.shape[position.axis + 1 :])
    if node.primitive is prims.RESHAPE:
        node.attributes = {"shape": result.shape}
