"""Reads a model's inputs and expected outputs from .npy, .npz and .pb files."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import gpurt
from gpurt import dtypes
from gpurt.cli.terminal import CommandError

_UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
    onnx.checker.ValidationError,
)


def read_input_argument(text: str, inputs: Sequence[gpurt.NodeArg], required: int) -> dict[str, Any]:
    """Reads one `[NAME=]PATH`. The inputs after the first `required` are overridable initializers."""
    name, _, location = ("", "", text) if Path(text).exists() or "=" not in text else text.partition("=")
    path, declared = Path(location), {each.name: each for each in inputs}
    if path.is_dir():
        if not (found := dict(onnx_test_data(path, "input", inputs))):
            raise CommandError(f"{path} holds no input_0.pb; name a folder such as test_data_set_0")
        return found
    only = inputs[0].name if required == 1 else ""
    assumed = name or (path.stem if path.stem in declared else only)
    found = _read_values(path, declared[assumed].type if assumed in declared else "")
    if name in found and name:
        found = {name: found[name]}
    elif len(found) == 1 and (name or not found.keys() & declared):
        if not assumed:
            example = inputs[0].name if inputs else "NAME"
            raise CommandError(f"say which input {path} is, as in --input {example}={path}")
        found = {assumed: found.popitem()[1]}
    elif name or not found:
        raise CommandError(f"{path} has no array for the input {assumed!r}; it has {list(found)[:8]}")
    return {
        key: _cast_to_declared(each, declared[key]) if key in declared else each
        for key, each in found.items()
    }


def onnx_test_data(folder: Path, kind: str, declared: Sequence[gpurt.NodeArg]) -> Iterator[tuple[str, Any]]:
    """Yields the named values in a folder's `input_N.pb` or `output_N.pb` files."""
    names = {each.name for each in declared}
    for index, each in enumerate(declared):
        if (path := folder / f"{kind}_{index}.pb").exists():
            ((own_name, value),) = _read_values(path, each.type).items()
            yield own_name if own_name in names else each.name, value


def _read_values(path: Path, type_name: str) -> dict[str, Any]:
    """Returns a file's values by their own names. `type_name` says what a .pb file holds."""
    try:
        if path.suffix.lower() == ".npz":
            with path.open("rb") as file:
                return {name: np.asarray(array) for name, array in np.lib.npyio.NpzFile(file).items()}
        if path.suffix.lower() != ".pb":
            with path.open("rb") as file:
                return {"": np.lib.format.read_array(file)}
        if type_name.startswith("seq"):
            sequence = onnx.SequenceProto.FromString(path.read_bytes())
            return {sequence.name: onnx.numpy_helper.to_list(sequence)}
        if type_name.startswith("optional"):
            optional = onnx.OptionalProto.FromString(path.read_bytes())
            return {optional.name: onnx.numpy_helper.to_optional(optional)}
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return {tensor.name: onnx.numpy_helper.to_array(tensor, str(path.parent))}
    except _UNREADABLE as error:
        raise CommandError(f"{path} is not a .npy, .npz or .pb file of plain arrays: {error}") from None


def _cast_to_declared(value: Any, declared: gpurt.NodeArg) -> Any:
    """Casts an array to the input's dtype: numpy saves float64 by default, and bfloat16 as bytes."""
    if not declared.type.startswith("tensor") or not isinstance(value, np.ndarray):
        return value
    dtype = dtypes.from_type_name(declared.type)
    if value.dtype == f"V{dtype.itemsize}" and dtype.isbuiltin != 1:
        return value.view(dtype)
    if value.dtype == dtype or dtype == dtypes.STRING or value.dtype.kind not in "biuf":
        return value
    if (fitted := dtypes.try_cast(value, dtype)) is None:
        raise CommandError(f"a value does not fit the input {declared.name!r}, which is a {declared.type}")
    return fitted
