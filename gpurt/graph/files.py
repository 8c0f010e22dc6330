"""Reads ONNX files and bytes into onnx-ir models, with their embedded and external weights."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from gpurt import errors, wrong_files
from gpurt.dtypes import NDArray
from gpurt.graph import maps, protobuf_wire, repairs, scopes, sparse, weight_overrides, weights
from gpurt.graph.nodes import GRAPH_TYPES, all_node_protos
from gpurt.graph.source_file import SourceFile, wants_mapping
from gpurt.options import SessionSettings

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
PROTOBUF_LIMIT = 2**31 - 2**26  # leaves room for the graph itself
PAYLOAD = "ep_cache_context"  # an EPContext node's attribute, which is moved to its `meta`
_ORIGIN, _FILE, _REPAIRS = "gpurt.origin", "gpurt.file", "gpurt.repairs"


@dataclass(frozen=True)
class ModelOrigin:
    """The files that a model was read from, by their real paths."""

    model_file: Path | None
    weight_files: set[Path]
    versions: tuple[SourceFile, ...] = ()  # of the model and of the weights files that it names


def origin_of(model: ir.Model) -> ModelOrigin:
    origin: ModelOrigin = model.meta.setdefault(_ORIGIN, ModelOrigin(None, set()))
    return origin


def read_model(source: Path | bytes, options: SessionSettings) -> ir.Model:
    """Reads a model with one copy of each weight, whether that is stored inside it or beside it."""
    model = read_graph(source)
    for note in model.meta.pop(_REPAIRS):
        options.warn(note)
    path = source if isinstance(source, Path) else None
    weight_overrides.replace_weights(model, options)
    try:
        on_disk = weight_files(path, options)
        load_external_weights(model, weight_overrides.from_memory(options, on_disk.load))
        versions = tuple(filter(None, (model.meta.get(_FILE), *on_disk.located())))
        if on_disk.located():  # or a deployment in progress could pair two versions' files
            for file in versions:
                file.require_unchanged()
    except OSError as error:
        raise errors.Fail(f"cannot read a weights file: {error}") from None
    weight_paths = {file.path for file in on_disk.located()}
    model.meta[_ORIGIN] = ModelOrigin(path and path.resolve(), weight_paths, versions)
    return model


def weight_files(model_path: Path | None, options: SessionSettings) -> weights.ExternalFiles:
    """Returns the reader of a model's external weights, in its folder or the configured one."""
    given = options.config.get(WEIGHTS_FOLDER)
    folder = Path(given) if given else model_path and model_path.parent
    return weights.ExternalFiles(folder, model_path, is_mapped=wants_mapping(options))


def parse_bytes(data: bytes, subject: str) -> ir.Model:
    """Parses a serialized model. `subject` opens any error message, as in "the bytes are"."""
    return _parse(
        io.BytesIO(data), subject, lambda at: np.frombuffer(data, np.uint8, at.length, at.offset).copy()
    )


def read_graph(source: Path | bytes) -> ir.Model:
    """Reads a model without its external weights."""
    if isinstance(source, bytes):
        return parse_bytes(source, "the bytes are")
    try:
        file = SourceFile(source.absolute())
        with file.open() as data:
            model = _parse(data, f"{source} is", lambda at: file.read(*at))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise not_a_file(source) from None
    except OSError as error:
        raise errors.Fail(f"cannot read {source}: {error}") from None
    model.meta[_FILE] = file
    return model


def not_a_file(path: Path) -> Exception:
    """Returns the error for a model's path that names a folder, or nothing."""
    if path.is_dir():
        return errors.InvalidProtobuf(
            f"{path} is a folder, not an ONNX model. {wrong_files.explain_folder(path)}"
        )
    return errors.NoSuchFile(f"the model file {path} does not exist. {wrong_files.explain_missing(path)}")


def parse_skeleton(
    data: BinaryIO, subject: str
) -> tuple[onnx.ModelProto, dict[str, protobuf_wire.ByteRange]]:
    """Parses a model without its large tensors' data, and returns their byte ranges too."""
    head = data.read(wrong_files.HEAD_BYTES)
    if head[4:8] == b"ORTM":
        raise errors.InvalidArgument(
            f"{subject} in onnxruntime's own .ort format; give gpurt the .onnx model that it was made from"
        )
    try:
        skeleton, extents = protobuf_wire.split_weights(data)
        proto = onnx.ModelProto.FromString(skeleton)
        if proto.HasField("graph"):
            return proto, extents
        cause = "there is no graph"
    except DecodeError as error:
        cause = str(error)
    cure = "Export or download it again, or if it holds a model's weights, name the .onnx file beside it"
    explanation = wrong_files.explain_format(head) or f"{cause}. {cure}"
    raise errors.InvalidProtobuf(f"{subject} not an ONNX model: {explanation}")


def _parse(data: BinaryIO, subject: str, read: Callable[[protobuf_wire.ByteRange], NDArray]) -> ir.Model:
    """Parses and repairs a model. Large embedded weights bypass protobuf, and come through `read`."""
    proto, extents = parse_skeleton(data, subject)
    try:
        nodes = [node for body in (proto.graph, *proto.functions) for node in all_node_protos(body.node)]
        _refuse_subgraph_references(nodes)
        notes = repairs.repair_nodes(nodes)
        repairs.repair_declarations(proto)
        _check_tensor_types(nodes)
        sparse.densify(proto.graph, nodes)
        notes += repairs.drop_redefined_constants(proto.graph)
        maps.encode_as_tensors(proto.graph)
        payloads = _take_payloads(proto.graph)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, LookupError, TypeError, ValueError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise errors.InvalidGraph(f"{subject} not a valid model: {error}") from None
    for index, payload in payloads.items():
        model.graph[index].meta[PAYLOAD] = payload

    def load_embedded(_: ir.Value, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        extent = extents.get(str(tensor.location))
        return tensor if extent is None else weights.from_bytes(read(extent), tensor)

    if extents:
        load_external_weights(model, load_embedded)
    model.meta[_REPAIRS] = notes
    return model


def _take_payloads(graph: onnx.GraphProto) -> dict[int, bytes]:
    """Removes the EPContext nodes' payloads, which onnx-ir would take for text. Returns them by index."""
    payloads = {}
    for index, node in enumerate(graph.node):
        for attribute in node.attribute if node.op_type == "EPContext" else ():
            if attribute.name == PAYLOAD:
                payloads[index], attribute.s = attribute.s, b""
    return payloads


def _refuse_subgraph_references(nodes: Iterable[onnx.NodeProto]) -> None:
    """Raises for a node whose subgraph is a function attribute, which onnx-ir cannot walk."""
    for node in nodes:
        if any(each.ref_attr_name and each.type in GRAPH_TYPES for each in node.attribute):
            raise errors.NotImplemented(
                f"the {node.op_type} node {node.name!r} takes a subgraph from its function's attributes"
            )


def _check_tensor_types(nodes: Iterable[onnx.NodeProto]) -> None:
    """onnx-ir would fail on these only when the attribute is first used, with an error of its own."""
    for node in nodes:
        for each in node.attribute:
            is_tensor = each.type == onnx.AttributeProto.TENSOR and not each.ref_attr_name
            if is_tensor and ir.DataType(each.t.data_type) == ir.DataType.UNDEFINED:
                raise ValueError(
                    f"the tensor {each.name!r} of the {node.op_type} node {node.name!r} has no type"
                )


def load_external_weights(
    model: ir.Model, load: Callable[[ir.Value, ir.ExternalTensor], ir.TensorProtocol]
) -> None:
    """Replaces every external tensor, at any depth, with what `load` returns for it."""
    for graph in scopes.all_graphs(model):
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = load(value, value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor) and node.outputs:
                    node.attributes[name] = ir.AttrTensor(name, load(node.outputs[0], attribute.value))
