"""Records a plan's nodes again, in the dtypes that `Float16Choice` gave them."""

from collections.abc import Callable, Iterable

from gpurt import prims
from gpurt.backends.cuda.passes.float16.choice import LARGEST, Float16Choice, only_moves_data
from gpurt.dtypes import FLOAT16, FLOAT32, DType
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.group_norm import GROUP_STATISTICS
from gpurt.prims.tape import record

# Below the knee, a mask falls a step for each factor of e, which brings float32's lowest to -64,100.
_KNEE, _STEP = -32768.0, 400.0


class PlanRetyper:
    """Re-records nodes one at a time, and inserts the casts between float32 and float16."""

    def __init__(self, choice: Float16Choice) -> None:
        self._choice = choice
        self._replacements: dict[Tensor, Tensor] = {}  # for each result, in the type that it is stored in
        self._casts: dict[tuple[Tensor, DType], Tensor] = {}
        self._masks: dict[Tensor, Tensor] = {}

    def add(self, node: Node) -> None:
        """Records the node in its chosen dtype."""
        is_stored_narrow = node.outputs[0] in self._choice.values
        if node in self._choice.nodes:
            narrowed = node.inputs[:3] if node.primitive is DENSE_ATTENTION else node.inputs
            inputs = _map_present(self._narrow, narrowed)
            self._record(node, inputs + _map_present(self._mask, node.inputs[len(inputs) :]), FLOAT16)
        elif only_moves_data(node) and self._moves_halves(node):
            self._record(node, _map_present(self._narrow, node.inputs), FLOAT16)
        elif node.primitive is prims.NORMALIZE and node.operands[0].dtype == FLOAT32:
            inputs = [self._stored(node.operands[0]), *_map_present(self.as_traced, node.inputs[1:])]
            dtype = FLOAT16 if is_stored_narrow else node.outputs[0].dtype
            self._record(node, inputs, dtype, dtype=dtype)
        elif node.primitive is GROUP_STATISTICS:
            self._record(node, [self._stored(node.operands[0])])
        elif is_stored_narrow and self._adds_bias(node):
            self._record(node, _map_present(self._narrow, node.inputs), FLOAT16)
        elif node.primitive in prims.ELEMENTWISE:
            # A cast that nothing else reads joins its reader's chain.
            self._record(node, [prims.cast(self._stored(each), each.dtype) for each in node.operands])
            if is_stored_narrow:
                self._replacements[node.outputs[0]] = self._narrow(node.outputs[0])
        else:
            self._record(node, _map_present(self.as_traced, node.inputs))

    def as_traced(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's replacement, cast back to its original dtype."""
        return self._cast_once(tensor, tensor.dtype)

    def _narrow(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's replacement, in float16 if it was float32."""
        return self._cast_once(tensor, FLOAT16 if tensor.dtype == FLOAT32 else tensor.dtype)

    def _stored(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's replacement, in the dtype that it is stored in."""
        return self._replacements.get(tensor, tensor)

    def _cast_once(self, tensor: Tensor, dtype: DType) -> Tensor:
        stored = self._stored(tensor)
        if (stored, dtype) not in self._casts:
            self._casts[stored, dtype] = prims.cast(stored, dtype)
        return self._casts[stored, dtype]

    def _mask(self, bias: Tensor) -> Tensor:
        """Casts an attention mask to float16, keeping large finite values finite and in order."""
        if bias.dtype != FLOAT32:
            return self.as_traced(bias)
        if broadcasting := bias.made_by(prims.BROADCAST):
            return prims.broadcast(self._mask(broadcasting[0]), bias.shape)
        if bias not in self._masks:
            wide = prims.cast(self._stored(bias), FLOAT32)
            beyond = prims.log(prims.maximum(wide / _KNEE, 1))
            held = prims.clip(wide, _KNEE, LARGEST) - beyond * _STEP
            self._masks[bias] = prims.cast(held, FLOAT16)
        return self._masks[bias]

    def _moves_halves(self, node: Node) -> bool:
        """Whether a data-movement node should run in float16."""
        if node.outputs[0].dtype != FLOAT32:
            return False
        if node.primitive is prims.CONCAT and node.outputs[0] in self._choice.values:
            return True
        return all(self._stored(each).dtype != FLOAT32 for each in node.operands)

    def _adds_bias(self, node: Node) -> bool:
        """Whether the node adds a constant to a float16 value, which a GEMM's epilogue can do."""
        wide = [each for each in node.operands if self._stored(each).dtype != FLOAT16]
        if node.attributes.get("op") != "add" or node.primitive is not prims.MAP or len(wide) != 1:
            return False
        return wide[0].constant is not None and self._choice.ranges.fits(wide[0])

    def _record(
        self, node: Node, inputs: Iterable[Tensor | None], result: DType | None = None, **changes: object
    ) -> None:
        """Records a copy of the node with new inputs, and optionally a new output dtype and attributes."""
        types = [(each.dtype if result is None else result, each.shape) for each in node.outputs]
        results = record(node.primitive, list(inputs), types, **{**node.attributes, **changes})
        self._replacements.update(zip(node.outputs, results, strict=True))


def _map_present(
    convert: Callable[[Tensor], Tensor], tensors: Iterable[Tensor | None]
) -> list[Tensor | None]:
    return [None if tensor is None else convert(tensor) for tensor in tensors]
