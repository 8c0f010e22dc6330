"""Keeps chosen half-precision values of a plan in float32, so that only what is stored can overflow.

A square, an exponential or a sum often passes 65,504 on the way to a result that does not. onnxruntime's CPU
provider gets those right, since it runs most float16 operators in float32 and drops the casts between them.
"""

from collections.abc import Callable, Collection

from gpurt import prims as p
from gpurt.dtypes import BOOL, FLOAT16, FLOAT32, DType, widened
from gpurt.plan.plan import Plan, count_readers
from gpurt.plan.rewrites.graph import RewriteGraph, rewrite_plan
from gpurt.plan.rewrites.matching import kind_of
from gpurt.prims import Node, Primitive, Tensor
from gpurt.prims.arg_reduce import ARG_REDUCE
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.half_casts import round_array
from gpurt.prims.interpolation import WEIGHTED_GATHER
from gpurt.prims.normalization import LOG_SOFTMAX
from gpurt.prims.pools import POOL
from gpurt.prims.sorting import SORT
from gpurt.prims.tape import record

MOVEMENTS = (p.RESHAPE, p.PERMUTE, p.SLICE, p.BROADCAST, p.CONCAT, p.GATHER)
_ELEMENTWISE = (p.MAP, p.CAST, p.WHERE)
# These can output float32, though their operands stay as they are.
GEMMS = (p.MATMUL, p.QUANTIZED_MATMUL, CONVOLVE)
# These take their first operand in either type.
_REDUCTIONS = (p.REDUCE, POOL, ARG_REDUCE, p.SCAN, p.SOFTMAX, LOG_SOFTMAX, p.NORMALIZE, WEIGHTED_GATHER, SORT)

# Rounds float32 values to the attribute `precision`, a half-precision type, and leaves them in float32.
_ROUND = Primitive("round_in_float32", round_array)


def widenable_tensors(
    plan: Plan,
    takes_float32: Callable[[Node], bool] = lambda node: True,
    may_copy: Callable[[Tensor], bool] = lambda output: True,
    *,
    half: DType = FLOAT16,
    rounds_in_float32: bool = False,
) -> set[Tensor]:
    """Returns the tensors of the type `half` that every reader could take in float32.

    An output that has other readers counts if `may_copy`. The caller then gets a rounded copy. The result
    of a cast that must round counts if `rounds_in_float32`, which only numpy can do.
    """
    values: set[Tensor] = set()
    read = count_readers(plan.nodes, ())
    stored = {x for x in plan.outputs if x is not None and not (x in read and may_copy(x))}
    for node in reversed(plan.nodes):
        result = node.outputs[0]
        rounds = node.attributes.get("rounds", False)
        must_store = rounds and not (rounds_in_float32 and widened(node.operands[0].dtype) == FLOAT32)
        # A norm's result may stand for a Cast that was folded into it.
        is_exact = must_store or node.primitive is p.NORMALIZE
        is_flexible = node.primitive in (*_ELEMENTWISE, *MOVEMENTS, *_REDUCTIONS)
        can_widen = (is_flexible and not is_exact) or node.primitive in GEMMS
        if result.dtype == half and can_widen and result not in stored:
            values.add(result)
        moves_stored_value = node.primitive in MOVEMENTS and result not in values
        if not (is_flexible and takes_float32(node)) or moves_stored_value:
            stored.update(node.operands)
        elif node.primitive in _REDUCTIONS:
            stored.update(node.operands[1:])
    return values


def float16_activations(node: Node) -> list[Tensor]:
    """Returns the node's float16 operands that are not constants."""
    return [x for x in node.operands if x.constant is None and x.dtype == FLOAT16]


def keep_in_float32(plan: Plan, values: Collection[Tensor], declines: Callable[[Node], str | None]) -> None:
    """Rewrites the plan in place to hold `values`, which are widenable and of one type, in float32."""
    if values:
        rule = _Widening(values).rewrite
        rewrite_plan(plan, {kind_of(node): [rule] for node in plan.nodes}, declines)


class _Widening:
    """The rewrite rule that computes chosen half-precision tensors in float32.

    Each becomes a cast of its float32 form. Its readers skip that cast, which leaves it unread.
    """

    def __init__(self, values: Collection[Tensor]) -> None:
        self._values, self._half = values, next(iter(values)).dtype
        self._unrounded: dict[Tensor, Tensor] = {}
        self._rounded: set[Tensor] = set()  # those whose float32 form has no excess precision

    def rewrite(self, node: Node, graph: RewriteGraph) -> Tensor | None:
        if node not in graph.traced:
            return None
        result = node.outputs[0]
        if node.primitive is p.CAST and result in self._values:
            if node.attributes.get("rounds", False):
                return self._round_in_float32(node.operands[0])
            self._unrounded[result] = node.operands[0]
            return None
        if not self._changes(node):
            return None
        for skipped in (x.node for x in node.operands if x in self._unrounded and x.node is not None):
            skipped.replaced = ()  # or each node would inherit the names of all before it
        wide = self._in_float32(node)
        if wide.node is not None and not wide.node.replaced:
            wide.node.replaced = node.replaced
        if result.dtype != self._half or wide.dtype == self._half:
            return wide
        narrow = p.round_to(wide, self._half)
        if result in self._values:
            self._unrounded[narrow] = wide
            if node.primitive in MOVEMENTS and not any(map(self._has_excess_precision, node.operands)):
                self._rounded.add(narrow)
        return narrow

    def _round_in_float32(self, x: Tensor) -> Tensor:
        """Replaces a cast of `x` that must round with one whose readers can skip it."""
        wide = p.cast(self._widened(x), FLOAT32)
        if x.dtype != self._half or self._has_excess_precision(x):
            (wide,) = record(_ROUND, [wide], [(FLOAT32, x.shape)], precision=self._half)
        narrow = p.round_to(wide, self._half)
        self._unrounded[narrow] = wide
        self._rounded.add(narrow)
        return narrow

    def _has_excess_precision(self, x: Tensor) -> bool:
        return x in self._unrounded and x not in self._rounded

    def _changes(self, node: Node) -> bool:
        """Whether the node has to be recomputed in float32."""
        result = node.outputs[0]
        activations = [x for x in node.operands if x.constant is None and x.dtype == self._half]
        is_wide = [x in self._unrounded for x in activations]
        if node.primitive in MOVEMENTS:
            return any(is_wide) and result in self._values
        if node.primitive is p.MAP and result.dtype == BOOL:
            # What was rounded must equal its own source, as the k-th largest does in top-k filtering.
            has_excess = set(map(self._has_excess_precision, activations))
            return any(is_wide) and len(has_excess) == 1
        return any(is_wide) or result in self._values

    def _in_float32(self, node: Node) -> Tensor:
        """Records the node again on float32 operands, and returns its result."""
        (result,), x = node.outputs, node.operands[0]
        if node.primitive is p.CAST:
            return p.round_to(self._unrounded[x], result.dtype)
        dtype = FLOAT32 if result.dtype == self._half else result.dtype
        attributes, inputs = dict(node.attributes), list(node.inputs)
        if node.primitive in GEMMS:
            attributes["widens"] = True
            if node.primitive is CONVOLVE and (bias := inputs[2]) is not None:
                inputs[2] = p.widen(bias)
        elif "dtype" in attributes:  # scans, weighted gathers, softmax and norms convert as they go
            attributes["dtype"] = dtype = FLOAT32 if result in self._values else result.dtype
            inputs[0] = self._widened(x) if x in self._unrounded else x
        else:
            wide = {each: self._widened(each) for each in dict.fromkeys(node.operands)}
            inputs = [wide[each] for each in node.operands]
        return record(node.primitive, inputs, [(dtype, result.shape)], **attributes)[0]

    def _widened(self, x: Tensor) -> Tensor:
        """Returns a half-precision operand in float32, unrounded if that form exists."""
        if x.dtype != self._half:
            return x
        source = self._unrounded.get(x, x)
        if source.constant is not None and source.size > 1:  # folding would store the weights twice as wide
            return record(p.CAST, [source], [(FLOAT32, x.shape)], dtype=FLOAT32)[0]
        return p.cast(source, FLOAT32)
