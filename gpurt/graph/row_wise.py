"""Proves that a decoder's nodes treat each token on its own, so that tokens can be regrouped freely.

Every value that depends on the tokens gets a `TokenLayout`: its leading axes count tokens, in order, and the
others lie within one token. A node is row-wise if a rule here derives its outputs' layout. There is no rule
for an operator that is unknown, reads the sequence's length, or works along a leading axis.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from gpurt.graph.model import constant_value
from gpurt.graph.nodes import describe_node, is_constant


class NotRowWise(Exception):
    """A node may mix tokens. The message says which."""


class TokenLayout(NamedTuple):
    token_axes: int  # 2 for [batch, sequence, ...], and 1 where those are merged or only the batch is left
    rank: int
    is_last: bool = False  # it holds only each sequence's last token


HIDDEN_STATES, TOKEN_IDS = TokenLayout(2, 3), TokenLayout(2, 2)

_ELEMENTWISE = {
    *("Abs", "Add", "BiasGelu", "Cast", "Clip", "Div", "Equal", "Erf", "Exp", "FastGelu", "Gelu", "Greater"),
    *("Identity", "Less", "Log", "Max", "Min", "Mul", "Neg", "Pow", "QuickGelu", "Reciprocal", "Relu"),
    *("Sigmoid", "GatedAdd", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where"),
}
# For the operators that work along an axis, or from it on: the attribute's default.
_ALONG_AXIS = {
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"), -1),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "LpNormalization"), -1),
    **dict.fromkeys(("Softmax", "TopK"), -1),
    **dict.fromkeys(("Concat", "Split"), 0),
}
_KEEPS_RANK = {"Cast", "DequantizeLinear", "Identity", "Transpose"}


class RowWiseProof:
    """Derives the layouts of a graph's values, one node at a time and in order."""

    def __init__(self, layouts: dict[ir.Value, TokenLayout]) -> None:
        """`layouts` are those of the inputs. Any value that never gets one must be a constant."""
        self.layouts = layouts

    def add(self, node: ir.Node) -> None:
        """Records the layout of the node's outputs, or raises `NotRowWise`."""
        if not any(value in self.layouts for value in node.inputs):
            return
        rule = _RULES.get(node.op_type) if node.domain in ("", "com.microsoft") else None
        operands = [self.layouts.get(value) if value is not None else None for value in node.inputs]
        layout = rule and rule(node, operands)
        if layout is None:
            raise NotRowWise(f"the {describe_node(node)} may mix tokens, or depend on their number")
        self.layouts.update(dict.fromkeys(node.outputs, layout))


_Operands = Sequence[TokenLayout | None]  # None for a constant or an absent input


def _elementwise(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    """All token operands have one layout, and the constants broadcast along its token axes."""
    layout, *others = {each for each in operands if each is not None}
    constants = [value for value, each in zip(node.inputs, operands, strict=True) if value and each is None]
    return layout if not others and all(_is_same_for_all_tokens(each, layout) for each in constants) else None


def _along_axis(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    layout = _elementwise(node, operands)
    axis = node.attributes.get_int("axis", _ALONG_AXIS[node.op_type])
    return layout if layout and operands[0] and _is_within_token(axis, layout) else None


def _reduction(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    layout, axes = operands[0], _axes(node)
    if layout is None or not axes or not all(_is_within_token(axis, layout) for axis in axes):
        return None
    keeps_rank = node.attributes.get_int("keepdims", 1)
    return layout if keeps_rank else layout._replace(rank=layout.rank - len(axes))


def _matmul(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    """The tokens are the rows of the first operand, and the second is one matrix of weights."""
    layout, *weights = operands
    is_matrix = node.op_type != "MatMul" or _rank_of_constant(node.inputs[-1]) == 2
    return layout if layout and not any(weights) and is_matrix and _is_within_token(-1, layout) else None


def _gather(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    """An embedding lookup, or the pruned head's choice of each sequence's last token."""
    data, indices, *rest = *operands, None
    axis = node.attributes.get_int("axis" if node.op_type == "Gather" else "gather_axis", 0)
    if indices and not data and not any(rest) and axis == 0:
        rank = _rank_of_constant(node.inputs[0])
        return None if rank is None else indices._replace(rank=indices.rank + rank - 1)
    if data == HIDDEN_STATES and node.op_type == "Gather" and axis == 1 and _integers(node, 1) == -1:
        return TokenLayout(1, 2, is_last=True)
    return None


def _unsqueeze(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    layout, axes = operands[0], _axes(node)
    if layout is None or axes is None:
        return None
    if layout == TokenLayout(1, 2, is_last=True) and axes == [1]:
        return HIDDEN_STATES._replace(is_last=True)
    layout = layout._replace(rank=layout.rank + len(axes))
    return layout if all(_is_within_token(axis, layout) for axis in axes) else None


def _reshape(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    """The target's fixed sizes lie within a token, since the model runs on a single token too."""
    layout, target = operands[0], _integers(node, 1)
    if layout is None or not isinstance(target, list) or node.attributes.get_int("allowzero"):
        return None
    if target[: layout.token_axes] == [0] * layout.token_axes:
        return layout._replace(rank=len(target))
    for leading in ([-1], [0, -1][: 2 * (layout.token_axes == 2)]):
        if leading and target[: len(leading)] == leading and all(size > 0 for size in target[len(leading) :]):
            return layout._replace(token_axes=len(leading), rank=len(target))
    return None


def _rotary_embedding(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    x, *others = operands
    positions = [TOKEN_IDS, None, None] if node.domain else [None, None, TOKEN_IDS]
    return x if x == HIDDEN_STATES and others == positions else None


def _mixture_of_experts(node: ir.Node, operands: _Operands) -> TokenLayout | None:
    layout, routing, *weights = *operands, None
    is_routed = layout and routing == TokenLayout(1, 2, layout.is_last)
    return layout if layout and is_routed and not any(weights) and _is_within_token(-1, layout) else None


_RULES: dict[str, Callable[[ir.Node, _Operands], TokenLayout | None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_ALONG_AXIS, _along_axis),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceSum"), _reduction),
    **dict.fromkeys(("MatMul", "MatMulNBits"), _matmul),
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), _gather),
    **dict.fromkeys(("MoE", "QMoE"), _mixture_of_experts),
    "Reshape": _reshape,
    "RotaryEmbedding": _rotary_embedding,
    "Unsqueeze": _unsqueeze,
}


def _is_within_token(axis: int, layout: TokenLayout) -> bool:
    return layout.token_axes <= (axis + layout.rank if axis < 0 else axis) < layout.rank


def _is_same_for_all_tokens(constant: ir.Value, layout: TokenLayout) -> bool:
    """Whether a constant, broadcast against the layout, has no extent along its token axes."""
    rank = _rank_of_constant(constant)
    if rank is None or rank > layout.rank:
        return False
    reached = rank - (layout.rank - layout.token_axes)
    tensor = ir.convenience.get_const_tensor(constant)
    return reached <= 0 or (tensor is not None and tuple(tensor.shape[:reached]) == (1,) * reached)


def _rank_of_constant(value: ir.Value | None) -> int | None:
    """Returns a constant's rank, if it is stored, or follows from a stored one by casts and views."""
    while value is not None and (node := value.producer()) is not None:
        if is_constant(node):
            return constant_value(node).ndim
        if node.op_type == "Reshape" and isinstance(target := _integers(node, 1), list):
            return len(target)
        value = node.inputs[0] if node.op_type in _KEEPS_RANK and node.inputs else None
    return None if value is None or value.const_value is None else len(value.const_value.shape)


def _axes(node: ir.Node) -> list[int] | None:
    """Returns the node's axes, which are an attribute or, in later opsets, its second input."""
    axes = list(node.attributes.get_ints("axes", ())) or _integers(node, 1)
    return axes if isinstance(axes, list) else None


def _integers(node: ir.Node, index: int) -> int | list[int] | None:
    return stored_integers(node.inputs[index]) if index < len(node.inputs) else None


def stored_integers(value: ir.Value | None) -> int | list[int] | None:
    """Returns the value of a stored integer scalar or vector, or None for anything else."""
    tensor = None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)
    if tensor is None or not tensor.dtype.is_integer() or len(tensor.shape) > 1:
        return None
    integers: int | list[int] = tensor.numpy().tolist()
    return integers
