"""How a converted model stores a tensor of its source: in another float type, or as scaled integers."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from gpurt import dtypes
from gpurt.cli.check.survey import Survey
from gpurt.dtypes import DType

_QUANTIZED_TYPES = {
    *map(np.dtype, ("int8", "uint8", "int16", "uint16")),
    *dtypes.NARROW_INTEGERS,
    *dtypes.FLOAT8S,
}
# These return some of their input's integers, which keep their scale.
_SELECTIONS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Pad"),
    *("MaxPool", "Resize", "Identity"),
}


@dataclass(frozen=True)
class Encoding:
    dtype: DType
    scale: float | None = None
    zero_point: float = 0

    def encode(self, value: Any) -> Any:
        """Converts a tensor of the source. Finite numbers saturate, so that no overflow is handed on."""
        if not isinstance(value, np.ndarray) or value.dtype == self.dtype:
            return value
        is_integer = "int" in self.dtype.name
        with np.errstate(all="ignore"):
            if self.scale is not None:
                steps = value.astype(np.float32) / np.float32(self.scale)
                value = (np.rint(steps) if is_integer else steps) + self.zero_point
            elif self.dtype not in dtypes.FLOATS:
                return value.astype(self.dtype)
            limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(self.dtype)
            clipped = np.clip(value.astype(np.float64), float(limits.min), float(limits.max))
            return np.where(np.isinf(value) & (self.scale is None), value, clipped).astype(self.dtype)

    def decode(self, value: Any, dtype: DType) -> Any:
        """Converts a stored tensor to the source's `dtype`."""
        if not isinstance(value, np.ndarray):
            return value
        if self.scale is not None:
            value = (value.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)
        with np.errstate(all="ignore"):
            return np.asarray(value).astype(dtype, copy=False)


def find_encodings(survey: Survey) -> dict[str, Encoding]:
    """Returns each tensor's encoding. An integer tensor has a scale if its readers give it a constant one."""
    graph, found = survey.graph, {name: Encoding(each.dtype) for name, each in survey.tensors.items()}
    quantized = {name for name, each in found.items() if each.dtype in _QUANTIZED_TYPES}
    parameters: dict[str, tuple[str, ...]] = {}
    for node in (graph.nodes[at] for at in reversed(graph.computing)):
        if node.op_type in ("DequantizeLinear", "QGemm") or node.op_type.startswith("QLinear"):
            for index, name in enumerate(node.input):
                names = tuple(filter(None, node.input[index + 1 : index + 3]))
                if name in quantized and names and graph.activations.isdisjoint(names):
                    parameters[name] = names
        elif node.op_type in _SELECTIONS and node.output[0] in parameters and node.input[0] in quantized:
            parameters[node.input[0]] = parameters[node.output[0]]
    values = survey.runner.evaluate([name for names in parameters.values() for name in names], {})
    for name, names in parameters.items():
        if all(values[each].size == 1 for each in names):
            scale, zero_point, *_ = (*(float(values[each].item()) for each in names), 0)
            found[name] = Encoding(found[name].dtype, scale, zero_point)
    return found
