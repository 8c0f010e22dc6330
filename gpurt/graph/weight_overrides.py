"""Weights that the caller supplies through the session options, replacing the model's own."""

from collections.abc import Callable

import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.dtypes import NDArray
from gpurt.graph import weights
from gpurt.options import SessionSettings, WeightlessMode

Loader = Callable[[ir.Value, ir.ExternalTensor], ir.TensorProtocol]


def replace_weights(model: ir.Model, options: SessionSettings) -> None:
    """Substitutes the supplied weights. It runs before external ones load, so their files may be absent."""
    supplied = options.external_initializers | options.initializers
    if not (supplied or options.external_files):
        return
    if WeightlessMode.in_effect(options.config):
        raise errors.NotImplemented("a weightless model cannot refer to weights that are only in memory")
    unused = set(supplied)
    for graph in (model.graph, *model.graph.subgraphs()):
        for name, value in graph.initializers.items():
            if name in supplied and value.const_value is not None:
                is_embedded = not isinstance(value.const_value, ir.ExternalTensor)
                if name in options.external_initializers and is_embedded:
                    raise errors.InvalidArgument(f"the weight {name!r} is in the model, and not external")
                value.const_value = _checked_replacement(value.const_value, supplied[name])
                unused.discard(name)
    # Options with shared weights may serve several models, each of which takes those that it has.
    if missing := sorted(unused & options.external_initializers.keys()):
        raise errors.InvalidArgument(f"the model has no weight {missing[0]!r}")
    if unused and any(node.op_type == "EPContext" for node in model.graph):
        raise errors.NotImplemented(f"the weight {min(unused)!r} cannot be replaced in a compiled model")


def from_memory(options: SessionSettings, otherwise: Loader) -> Loader:
    """Returns a loader that copies weights from in-memory files, and uses `otherwise` for the rest."""

    def load(value: ir.Value, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        content = options.external_files.get(str(tensor.location).removeprefix("./"))
        if content is None:
            return otherwise(value, tensor)
        weights.check_raw(tensor)
        start = tensor.offset or 0
        end = start + (tensor.length or tensor.nbytes)
        if not 0 <= start <= end <= content.size:
            raise errors.InvalidArgument(
                f"the buffer for {str(tensor.location)!r} has {content.size} bytes, "
                f"but the weight {tensor.name!r} lies at bytes {start} to {end}"
            )
        return weights.from_bytes(content[start:end].copy(), tensor)

    return load


def _checked_replacement(own: ir.TensorProtocol, array: NDArray) -> ir.TensorProtocol:
    if (dtypes.to_onnx(array.dtype), array.shape) != (own.dtype, own.shape.numpy()):
        raise errors.InvalidArgument(
            f"the weight {own.name!r} is {own.dtype}{list(own.shape.numpy())} in the model, "
            f"but the supplied one is {array.dtype}{list(array.shape)}"
        )
    if array.dtype == dtypes.STRING:
        encoded = [text.encode() for text in array.flat]
        return ir.StringTensor(encoded, shape=ir.Shape(array.shape), name=own.name)
    return ir.Tensor(array, own.dtype, name=own.name)
