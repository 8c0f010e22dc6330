"""Turns the tensors that a model stores, inside it or beside it, into numpy arrays."""

import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.caches import hub_blob_folders
from gpurt.dtypes import NDArray
from gpurt.graph import limits
from gpurt.graph.source_file import SourceFile

_PLACE = "gpurt.place"


class ExternalLocation(NamedTuple):
    """The file and byte range of a weight that is stored outside its model."""

    location: str
    offset: int
    length: int
    file_size: int = 0


def external_location(value: ir.Value) -> ExternalLocation | None:
    """Returns the external file range that a weight was read from, or None if it was embedded."""
    place: ExternalLocation | None = value.meta.get(_PLACE)
    return place


def _check_shape_and_dtype(tensor: ir.TensorProtocol) -> None:
    what = f"the weight {tensor.name!r}"
    limits.check(f"the rank of {what}", len(tensor.shape), limits.MAX_RANK)
    shape = tensor.shape.numpy()
    if min(shape, default=0) < 0 or tensor.dtype == ir.DataType.UNDEFINED:
        raise errors.InvalidGraph(f"{what} is malformed: it has type {tensor.dtype} and shape {list(shape)}")
    limits.check(f"the size of {what}", math.prod(filter(None, shape)), limits.MAX_TENSOR_BYTES)


def check_raw(tensor: ir.TensorProtocol) -> None:
    """Raises unless the tensor's shape and dtype are valid for raw bytes."""
    _check_shape_and_dtype(tensor)
    if tensor.dtype == ir.DataType.STRING:
        raise errors.InvalidGraph(f"the weight {tensor.name!r} has strings, which cannot be raw bytes")


def from_bytes(raw: NDArray, like: ir.TensorProtocol) -> ir.TensorProtocol:
    """Wraps the uint8 array `raw` as a tensor with the name, dtype and shape of `like`."""
    check_raw(like)
    shape = like.shape.numpy()
    if raw.size != like.nbytes:
        raise errors.InvalidGraph(
            f"the weight {like.name!r} has {raw.size} bytes, but its shape needs {like.nbytes}"
        )
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, like.dtype, shape=shape, name=like.name)
    return ir.Tensor(raw.view(like.dtype.numpy()).reshape(shape), like.dtype, name=like.name)


def to_array(tensor: ir.TensorProtocol) -> NDArray:
    if isinstance(tensor, ir.ExternalTensor):  # onnx-ir would open whatever file it names
        raise errors.InvalidGraph(f"the weight {tensor.name!r} is in a place where it cannot be external")
    _check_shape_and_dtype(tensor)
    try:
        if tensor.dtype == ir.DataType.STRING:
            strings = [text.decode() for text in tensor.string_data()]  # type: ignore[attr-defined]
            return np.array(strings, dtypes.STRING).reshape(tensor.shape.numpy())
        return np.asarray(tensor.numpy())
    except (ValueError, TypeError, AssertionError) as error:  # onnx-ir asserts that the data fits the type
        raise errors.InvalidGraph(f"the weight {tensor.name!r} is malformed: {error}") from None


class ExternalFiles:
    """The weights files of one model. Tensors that name the same bytes share one copy of them."""

    def __init__(self, folder: Path | None, model_path: Path | None, *, is_mapped: bool = False) -> None:
        self._is_mapped = is_mapped
        self._folder = folder
        # In a Hugging Face cache, the model and its weights are both links into one other folder.
        self._allowed = [
            path.resolve() for path in (folder, model_path and model_path.resolve().parent) if path
        ]
        self._allowed += hub_blob_folders(self._allowed[0]) if folder else ()
        self._files: dict[str, SourceFile] = {}  # by location
        self._arrays: dict[ExternalLocation, NDArray] = {}

    def load(self, value: ir.Value, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        """Reads an external weight, and records on `value` where it came from."""
        check_raw(tensor)
        location = str(tensor.location)
        size = self.locate(location, f"the weight {tensor.name!r}").size
        place = ExternalLocation(location, tensor.offset or 0, tensor.length or tensor.nbytes, size)
        value.meta[_PLACE] = place
        return self.read(place, tensor)

    def read(self, place: ExternalLocation, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        file = self.locate(place.location, f"the weight {tensor.name!r}")
        _, offset, length, size = place
        if not 0 <= offset <= offset + length <= size:
            raise errors.Fail(
                f"{file.path} has {size} bytes, but the weight {tensor.name!r} lies at bytes {offset} to "
                f"{offset + length}: {file.why_too_short()}"
            )
        if place not in self._arrays:
            data = file.read(offset, length)
            is_aligned = data.ctypes.data % math.ceil(tensor.dtype.itemsize) == 0
            self._arrays[place] = data if is_aligned else data.copy()  # or numpy would, on every use
        return from_bytes(self._arrays[place], tensor)

    def located(self) -> list[SourceFile]:
        """Returns the files that have been opened so far."""
        return list(self._files.values())

    def locate(self, location: str, what: str) -> SourceFile:
        """Returns the regular file that a model names, which must lie inside its folder."""
        if location in self._files:
            return self._files[location]
        if self._folder is None:
            raise errors.Fail(
                f"{what} is in the file {location!r}. Load the model from its path, or set "
                "session.model_external_initializers_file_folder_path"
            )
        if "\0" in location or Path(location).is_absolute():
            raise errors.Fail(f"{what} names {location!r}, which is not a relative path")
        path = Path(os.path.realpath(self._folder / location))
        if not any(path.is_relative_to(folder) for folder in self._allowed):
            raise errors.Fail(f"{what} names {location!r}, which is outside the model's folder")
        if not os.path.isfile(path):
            raise errors.NoSuchFile(
                f"the file {self._folder / location}, which holds {what}, does not exist. It was saved "
                "beside the model: copy or download it too, under that name"
            )
        self._files[location] = SourceFile(path, is_mapped=self._is_mapped)
        return self._files[location]
