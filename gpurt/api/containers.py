"""Inputs and outputs that are not plain tensors. As in onnxruntime, they are lists, dicts and None."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.api.metadata import NodeArg, TensorDeclaration
from gpurt.api.sparse import SparseTensor
from gpurt.api.value import OrtValue
from gpurt.ep import HOST, Array, copy_to, to_host
from gpurt.graph import maps
from gpurt.prims.containers import EMPTY_OPTIONAL, SEQUENCE, box, unbox
from gpurt.prims.numpy_only import OnnxMap


def declare(value: ir.Value) -> TensorDeclaration:
    """Returns the declaration that converts and checks a graph input or output."""
    is_tensor = isinstance(value.type, ir.TensorType) and maps.map_type(value) is None
    return TensorDeclaration(value) if is_tensor else ContainerDeclaration(value)


class ContainerDeclaration(TensorDeclaration):
    """A sequence, map, optional or sparse input or output, or an output of unknown type."""

    def __init__(self, value: ir.Value) -> None:
        super().__init__(value)
        self._type = maps.map_type(value) or onnx.TypeProto()
        if value.type is not None and not self._type.WhichOneof("value"):
            ir.serde.serialize_type_into(self._type, value.type)
        self.is_optional = self._type.HasField("optional_type")
        self._content = self._type.optional_type.elem_type if self.is_optional else self._type
        self._is_sparse = self._type.HasField("sparse_tensor_type")
        self._is_tensor = self._content.HasField("tensor_type") or self._is_sparse
        self._spelling = self._type_string(self._type)

    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, self._spelling, super().node_arg().shape if self._is_tensor else [])

    def convert(self, feed: Any) -> Array:
        if feed is None and self.is_optional:
            return np.zeros((), EMPTY_OPTIONAL)
        if self._is_tensor:
            return super().convert(np.asarray(feed) if isinstance(feed, SparseTensor) else feed)
        if self._content.HasField("map_type"):
            return _object_array(self._as_map(feed, self._content.map_type), ())
        if not isinstance(feed, list | tuple):
            raise self._wrong_feed(feed, "a list")
        element = self._content.sequence_type.elem_type
        if element.HasField("map_type"):
            return _object_array([self._as_map(item, element.map_type) for item in feed], (len(feed),))
        convert = super().convert
        return box([convert(item._array if isinstance(item, OrtValue) else item) for item in feed])

    def check(self, array: Array) -> None:
        if array.dtype == SEQUENCE:
            for item in unbox(array):
                if item.dtype != self.dtype:
                    raise self._wrong_type(item)
        elif array.dtype != EMPTY_OPTIONAL and self._is_tensor:
            super().check(array)

    def export(self, result: Any) -> Any:
        """Converts a result to what `run` returns: a list of host arrays, dicts, or None."""
        if result.dtype == EMPTY_OPTIONAL:
            return None
        if result.dtype == SEQUENCE:
            return [to_host(copy_to(item, HOST)) for item in unbox(result)]
        if self._is_sparse:
            return SparseTensor(result)
        return result if maps.map_type(self.value) is None else result.tolist()

    def _as_map(self, feed: Any, declared: onnx.TypeProto.Map) -> dict[Any, Any]:
        if not isinstance(feed, Mapping):
            raise self._wrong_feed(feed, "a dict")
        keys = self._checked_scalars(list(feed), declared.key_type)
        code = declared.value_type.tensor_type.elem_type
        values = self._checked_scalars(list(feed.values()), code)
        return OnnxMap(zip(keys, values, strict=True), dtypes.from_onnx(code))

    def _checked_scalars(self, items: list[Any], code: int) -> list[Any]:
        dtype = dtypes.from_onnx(code)
        number = numbers.Integral if dtype in dtypes.INTEGERS else numbers.Real
        kind = str if dtype == dtypes.STRING else number
        for item in items:
            if not isinstance(item, kind):
                raise errors.InvalidArgument(
                    f"input {self.name!r} holds {item!r}, but the model declares {self._spelling}"
                )
        try:
            scalars: list[Any] = np.array(items, dtype).tolist()
        except OverflowError as error:
            raise errors.InvalidArgument(f"input {self.name!r} does not fit its type: {error}") from None
        return scalars

    def _wrong_feed(self, feed: Any, wanted: str) -> Exception:
        return errors.InvalidArgument(
            f"input {self.name!r} is a {self._spelling}, so it takes {wanted}, not {type(feed).__name__}"
        )

    def _type_string(self, declared: onnx.TypeProto) -> str:
        """Returns a type's name as onnxruntime writes it, such as `seq(tensor(float))`."""
        match declared.WhichOneof("value"):
            case None:
                return ""
            case "tensor_type":
                return dtypes.type_name(dtypes.from_onnx(declared.tensor_type.elem_type))
            case "sparse_tensor_type" if self._is_sparse:  # it is spelled as the dense tensor
                return dtypes.type_name(dtypes.from_onnx(declared.sparse_tensor_type.elem_type))
            case "map_type":
                keys = onnx.TensorProto.DataType.Name(declared.map_type.key_type).lower()
                return f"map({keys},{self._type_string(declared.map_type.value_type)})"
            case "sequence_type" if not declared.sequence_type.elem_type.HasField("sequence_type"):
                return f"seq({self._type_string(declared.sequence_type.elem_type)})"
            case "optional_type":
                return f"optional({self._type_string(declared.optional_type.elem_type)})"
        raise errors.NotImplemented(f"{self.name!r} is a {self.value.type}, which gpurt does not support")


def _object_array(content: Any, shape: tuple[int, ...]) -> Array:
    array = np.empty(shape, object)
    array[...] = content
    return array
