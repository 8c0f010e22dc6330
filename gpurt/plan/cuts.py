"""Last-token slicing: where one position of a result is read, computes only that position.

A decoder's last logits then cost one row of its head, and of all that follows its last attention.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dims, prims
from gpurt.dims import Dim
from gpurt.prims import Node, Tensor
from gpurt.prims.maps import CAST, MAP, WHERE
from gpurt.prims.tape import Tape, recording

_PRODUCTS = (prims.MATMUL, prims.QUANTIZED_MATMUL)


class _Cut(NamedTuple):
    """One index along one axis."""
    axis: int  # any but the last
    position: Dim


def move_cuts_back(nodes: list[Node], outputs: Sequence[Tensor | None]) -> list[Node]:
    """Moves single-position slices before the row-wise nodes that feed them, and returns the nodes.

    It changes the nodes in place: those that are sliced keep their result tensors, with new shapes.
    """
    cuts = _find_cuts(nodes, outputs)
    if not any(node.primitive in _PRODUCTS for node in cuts):  # nothing else is worth a strided read
        return nodes
    tape = Tape(lambda _: None)
    with recording(tape):
        for node in nodes:
            tape.origin = node.origin
            if node in cuts:
                _cut(node, *cuts[node])
            elif node.primitive is prims.SLICE and node.operands[0].node in cuts:
                node.attributes = {**node.attributes, "start": 0}
            tape.nodes.append(node)
    return tape.nodes


def _find_cuts(
    nodes: Sequence[Node], outputs: Sequence[Tensor | None]
) -> dict[Node, tuple[_Cut, list[_Cut | None]]]:
    """Finds the row-wise nodes of which one position is read, and the position needed of each input."""
    wanted: dict[Tensor | None, _Cut | None] = dict.fromkeys(outputs)  # None for the whole
    cuts = {}
    for node in reversed(nodes):
        cut = wanted.get(node.outputs[0]) if len(node.outputs) == 1 else None
        needs = cut and _operand_cuts(node, cut)
        if cut and needs:
            cuts[node] = cut, needs
        for tensor, need in zip(node.inputs, needs or _own_cuts(node), strict=True):
            wanted[tensor] = need if _agree(wanted.get(tensor, need), need) else None
    return cuts


def _agree(a: _Cut | None, b: _Cut | None) -> bool:
    return a is not None and b is not None and a.axis == b.axis and dims.same(a.position, b.position)


def _own_cuts(node: Node) -> list[_Cut | None]:
    """Returns the position that a single-position slice reads, and None for any other node's inputs."""
    where = node.attributes
    if node.primitive is prims.SLICE and dims.same(where["count"], 1):
        shape = node.operands[0].shape
        if where["axis"] < len(shape) - 1 and not dims.same(shape[where["axis"]], 1):
            return [_Cut(where["axis"], where["start"])]
    return [None] * len(node.inputs)


def _operand_cuts(node: Node, cut: _Cut) -> list[_Cut | None] | None:
    """Returns the position needed of each input to compute `position`, or None if rows interact."""
    primitive, rank = node.primitive, node.outputs[0].rank
    if primitive in (MAP, CAST, WHERE):
        return [_broadcast_cut(tensor, rank, cut) for tensor in node.operands]
    is_row_wise = (
        primitive in (prims.NORMALIZE, prims.SOFTMAX, prims.QUANTIZED_MATMUL)
        or (primitive is prims.MATMUL and node.operands[1].rank == 2)
        or (primitive is prims.SLICE and node.attributes["axis"] == rank - 1)
    )
    return [cut, *[None] * (len(node.inputs) - 1)] if is_row_wise else None


def _broadcast_cut(tensor: Tensor, rank: int, cut: _Cut) -> _Cut | None:
    """Maps a position of an elementwise result to its operand, or to None if that is broadcast there."""
    axis = cut.axis - (rank - tensor.rank)
    return None if axis < 0 or dims.same(tensor.shape[axis], 1) else cut._replace(axis=axis)


def _cut(node: Node, cut: _Cut, needs: Sequence[_Cut | None]) -> None:
    """Slices a node's inputs and shrinks its result. `narrow` leaves an input that is sliced already."""
    node.inputs = tuple(
        tensor if tensor is None or need is None else prims.narrow(tensor, need.axis, need.position, 1)
        for tensor, need in zip(node.inputs, needs, strict=True)
    )
    (result,) = node.outputs
    result.shape = (*result.shape[: cut.axis], 1, *result.shape[cut.axis + 1 :])
