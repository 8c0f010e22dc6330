"""Writes a model again with its weights in one file of their own, a piece at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from gpurt import errors
from gpurt.graph import protobuf_wire, weights
from gpurt.graph.files import not_a_file, parse_skeleton
from gpurt.graph.source_file import ALIGNMENT, SourceFile
from gpurt.package.assets import CHUNK_BYTES, Advance

WEIGHTS_FILE = "weights.bin"
_SMALL_BYTES = 1024  # shape inference reads such tensors, and onnxruntime's only if they are in the model
_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def separate_weights(source: Path, data: BinaryIO, advance: Advance) -> onnx.ModelProto:
    """Copies a model's weights into `data`, and returns the model, which knows it as WEIGHTS_FILE."""
    if not source.is_file():
        raise not_a_file(source)
    model_file = SourceFile(source)
    with model_file.open() as serialized:
        model, extents = parse_skeleton(serialized, f"{source} is")
    if any(node.op_type == "EPContext" for node in model.graph.node):
        raise errors.InvalidArgument(f"{source} is compiled already; a package is built from its source")
    files = weights.ExternalFiles(source.parent, source)
    tensors = list(model.graph.initializer)
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        tensors += _tensors_in(nodes)

    def store(tensor: onnx.TensorProto, size: int, pieces: Iterable[bytes]) -> None:
        for field in ("raw_data", "external_data", "data_location", *_TYPED_FIELDS):
            tensor.ClearField(field)
        if size < _SMALL_BYTES:
            tensor.raw_data = b"".join(pieces)
            return
        data.write(bytes(-data.tell() % ALIGNMENT))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": WEIGHTS_FILE, "offset": data.tell(), "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))
        for piece in pieces:
            advance(data.write(piece))

    for tensor in tensors:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            external = ir.serde.deserialize_tensor(tensor)
            assert isinstance(external, ir.ExternalTensor)
            location = str(external.location)
            if location in extents:
                file, extent = model_file, extents[location]
            else:
                file = files.locate(location, f"the weight {tensor.name!r}")
                extent = protobuf_wire.ByteRange(external.offset or 0, external.length or external.nbytes)
            store(tensor, extent.length, _read_in_chunks(file, extent))
        elif tensor.data_type != onnx.TensorProto.STRING and tensor.ByteSize() >= _SMALL_BYTES:
            raw = ir.serde.deserialize_tensor(tensor).tobytes()
            store(tensor, len(raw), [raw])
    for file in (model_file, *files.located()):
        file.require_unchanged()
    return model


def _tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """Yields the tensors in the nodes' attributes, and all those of nested graphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        for graph in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
            yield from graph.initializer
            yield from _tensors_in(graph.node)


def _read_in_chunks(file: SourceFile, extent: protobuf_wire.ByteRange) -> Iterator[bytes]:
    start, end = extent.offset, extent.offset + extent.length
    if not 0 <= start <= end <= file.size:
        raise errors.Fail(f"{file.path} has no bytes {start} to {end}: {file.why_too_short()}")
    with file.open() as data:
        data.seek(start)
        for position in range(start, end, CHUNK_BYTES):
            yield data.read(min(CHUNK_BYTES, end - position))
