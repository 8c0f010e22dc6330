"""An ONNX model under construction, whose weights go to disk as they arrive."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper

from gpurt.llm.writer.precision import Array

MODEL_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
MICROSOFT = "com.microsoft"
_ALIGNMENT = 64  # a mapped tensor then starts on a cache line


class OnnxFile:
    """Collects nodes, and appends each weight to the open file `data`. Values are known by name."""

    def __init__(self, data: BinaryIO) -> None:
        self._data = data
        self.model = helper.make_model(
            onnx.GraphProto(name="decoder"),
            ir_version=10,
            opset_imports=[helper.make_opsetid("", 22), helper.make_opsetid(MICROSOFT, 1)],
            producer_name="gpurt",
        )
        self._graph = self.model.graph

    def input(self, name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> str:
        self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> str:
        self._graph.output.append(_value_info(name, dtype, shape))
        return name

    def weight(self, name: str, array: Array) -> str:
        """Appends an array to the data file as an external initializer, and returns its name."""
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        tensor = self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {"location": DATA_FILE, "offset": self._data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(np.ascontiguousarray(array).view(np.uint8).data)
        return name

    def constant(self, scope: str, value: int | list[int]) -> str:
        return self.node("Constant", scope, [], value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    def node(
        self, op_type: str, scope: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Adds the node `scope/op_type` and returns its first output, which it names unless told."""
        name = f"{scope}/{op_type}"
        outputs = outputs or [f"{name}/output_0"]
        self._graph.node.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs[0]


def _value_info(name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
