"""What a model declares: its inputs, its outputs and its own description."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.api import dlpack, feed_advice
from gpurt.dtypes import DType
from gpurt.ep import Array, DeviceArray
from gpurt.graph import declared_shape

_NO_VERSION = 2**63 - 1  # as onnxruntime reports it


@dataclass(frozen=True)
class NodeArg:
    """The name, type and shape of a model's input or output."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: ir.Model) -> "ModelMetadata":
        return cls(
            producer_name=model.producer_name or "",
            graph_name=model.graph.name or "",
            domain=model.domain or "",
            description=model.doc_string or "",
            graph_description=model.graph.doc_string or "",
            version=_NO_VERSION if model.model_version is None else model.model_version,
            custom_metadata_map=dict(model.metadata_props),
        )


class TensorDeclaration:
    """A graph input or output, which converts feeds and checks them against its dtype and shape."""

    is_optional = False

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.name = value.name or ""
        self.dtype: DType | None = dtypes.from_onnx(value.dtype) if value.dtype else None
        if self.dtype is None and value.is_graph_input():
            raise errors.InvalidGraph(f"the input {self.name!r} has no type")
        self._plain_dtype = None if self.dtype == dtypes.STRING else self.dtype
        self._shape = declared_shape(value)
        self._fixed = [(axis, dim) for axis, dim in enumerate(self._shape or ()) if isinstance(dim, int)]

    def node_arg(self) -> NodeArg:
        type_name = "" if self.dtype is None else dtypes.type_name(self.dtype)
        return NodeArg(self.name, type_name, list(self._shape or ()))

    def convert(self, feed: Any) -> Array:
        """Converts a feed to a contiguous array in native byte order. Only lists are cast."""
        if type(feed) is np.ndarray and feed.dtype is self._plain_dtype:
            flags = feed.flags
            if flags.c_contiguous and flags.aligned:
                return feed
        elif isinstance(feed, DeviceArray):
            return feed
        elif not isinstance(feed, np.ndarray) and hasattr(feed, "__dlpack__"):
            return self.convert(dlpack.as_feed(feed, f"input {self.name!r}"))
        if not isinstance(feed, np.ndarray | np.generic) and not hasattr(feed, "__array__"):
            try:
                if feed is None:
                    raise TypeError("it is None")
                return np.array(feed, self.dtype)
            except (TypeError, ValueError, OverflowError) as error:
                padding = ", padding its rows" if isinstance(feed, list) else ""
                raise errors.InvalidArgument(
                    f"input {self.name!r} cannot be made into an array: {error}. Feed {self.dtype} values of "
                    f"the shape {self.node_arg().shape}{padding}"
                ) from None
        array = np.asarray(feed, order="C")
        if array.dtype.kind in "UST":
            return array.astype(str if array.dtype.kind == "S" else array.dtype).astype(dtypes.STRING)
        is_native = array.dtype.isnative and array.flags.aligned
        return array if is_native else array.astype(array.dtype.newbyteorder("="))

    def check(self, array: Array) -> None:
        """Raises unless the array has the declared dtype, rank and fixed sizes."""
        if array.dtype != self.dtype:
            raise self._wrong_type(array)
        if self._shape is None:
            return
        shape = array.shape
        if len(shape) != len(self._shape):
            raise self._wrong_shape(shape, f"its rank is {len(shape)}, not {len(self._shape)}")
        for axis, size in self._fixed:
            if shape[axis] != size:
                raise self._wrong_shape(shape, f"dimension {axis} is {shape[axis]}, not {size}")

    def _wrong_type(self, array: Array) -> Exception:
        declared = self.node_arg().type
        advice = feed_advice.for_wrong_dtype(array.dtype, self.dtype)
        return errors.InvalidArgument(
            f"input {self.name!r} is {array.dtype}, but the model declares {declared}. {advice}"
        )

    def _wrong_shape(self, shape: tuple[int, ...], detail: str) -> Exception:
        declared = self.node_arg().shape
        return errors.InvalidArgument(
            f"input {self.name!r} has shape {list(shape)}, but the model declares {declared}: {detail}. "
            f"{feed_advice.for_wrong_shape(shape, declared)}"
        )
