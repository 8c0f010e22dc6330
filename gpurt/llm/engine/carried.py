"""The KV caches and recurrent states that a decoder carries between runs, as its graph declares them."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

import gpurt
from gpurt.llm.errors import ModelError
from gpurt.llm.files import JsonConfig
from gpurt.llm.writer.precision import FLOAT_TYPES

_PAST = re.compile(r"past_key_values\.(\d+)\.(key|value)|past\.(\d+)\.(conv|recurrent)")
_CACHE_AXES = {  # after the first, by the config's names for their sizes; None is the axis of tokens
    "BNSH": ("num_key_value_heads", None, "head_size"),
    "BNHS": ("num_key_value_heads", "head_size", None),
    "paged": (None, "num_key_value_heads", "head_size"),
}
_TENSOR_TYPES = {
    "tensor(float)": FLOAT_TYPES["float32"],
    "tensor(float16)": FLOAT_TYPES["float16"],
    "tensor(bfloat16)": FLOAT_TYPES["bfloat16"],
}


@dataclass(frozen=True)
class CarriedTensor:
    """A graph input and the output that continues it: one layer's keys, values or state."""

    past: str
    present: str
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...]  # for one block or sequence, with None for the axis of tokens

    @property
    def is_state(self) -> bool:
        """Whether it is a recurrent state, which starts at zero and cannot be rolled back."""
        return None not in self.sizes

    def shape(self, batch: int, capacity: int) -> list[int]:
        return [batch, *(capacity if size is None else size for size in self.sizes)]


def carried_tensors(inputs: list[gpurt.NodeArg], decoder: JsonConfig, layout: str) -> list[CarriedTensor]:
    """Returns the caches and states among `inputs`. `layout` is "paged", or else the value cache's."""
    tensors = []
    for arg in inputs:
        if match := _PAST.fullmatch(arg.name):
            layer, kind = filter(None, match.groups())
            if kind in ("key", "value"):
                sizes = _cache_sizes(arg, decoder, "BNSH" if (kind, layout) == ("key", "BNHS") else layout)
            else:
                sizes = _state_sizes(arg, kind)
            tensors.append(CarriedTensor(arg.name, f"present.{layer}.{kind}", float_type(arg), sizes))
    return tensors


def _cache_sizes(arg: gpurt.NodeArg, decoder: JsonConfig, layout: str) -> tuple[int | None, ...]:
    """Returns a KV cache's shape for one block or sequence, from the graph or else from the config."""
    declared = arg.shape[1:] if len(arg.shape) == 4 else [None] * 3
    return tuple(
        None if setting is None else size if isinstance(size, int) else decoder.get(setting, int)
        for size, setting in zip(declared, _CACHE_AXES[layout], strict=True)
    )


def _state_sizes(arg: gpurt.NodeArg, kind: str) -> tuple[int, ...]:
    sizes = tuple(size for size in arg.shape[1:] if isinstance(size, int))
    if not len(sizes) == len(arg.shape) - 1 == (2 if kind == "conv" else 3):
        raise ModelError(
            f"{arg.name} has shape {arg.shape}, and generation needs one state of fixed size for each "
            "sequence; build the model without state_window"
        )
    return sizes


def float_type(arg: gpurt.NodeArg) -> np.dtype[Any]:
    if arg.type not in _TENSOR_TYPES:
        raise ModelError(f"generation needs {arg.name} in a float type, not {arg.type}")
    return _TENSOR_TYPES[arg.type]
