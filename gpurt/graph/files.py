"""Reading model files."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from gpurt import errors
from gpurt.dtypes import NDArray
from gpurt.graph import maps, repairs, sparse, supplied, weights, wire
from gpurt.graph.source_file import SourceFile, wants_mapping
from gpurt.options import Settings

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
PROTOBUF_LIMIT = 2**31 - 2**26  # leaves room for the graph itself
PAYLOAD = "ep_cache_context"  # an EPContext node's attribute, which is moved to its `meta`
_ORIGIN, _FILE, _REPAIRS = "gpurt.origin", "gpurt.file", "gpurt.repairs"
_GRAPH_TYPES = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


@dataclass(frozen=True)
class Origin:
    """The files that a model was read from, by their real paths."""

    model_file: Path | None
    weight_files: set[Path]
    versions: tuple[SourceFile, ...] = ()  # of the model and of the weights files that it names


def origin_of(model: ir.Model) -> Origin:
    origin: Origin = model.meta.setdefault(_ORIGIN, Origin(None, set()))
    return origin


def read_model(source: Path | bytes, options: Settings) -> ir.Model:
    """The model with one copy of each weight, whether that is stored inside it or beside it."""
    model = read_graph(source)
    for note in model.meta.pop(_REPAIRS):
        options.warn(note)
    path = source if isinstance(source, Path) else None
    supplied.replace_weights(model, options)
    try:
        on_disk = weight_files(path, options)
        load_external_weights(model, supplied.from_memory(options, on_disk.load))
        versions = tuple(filter(None, (model.meta.get(_FILE), *on_disk.located())))
        if on_disk.located():  # or a deployment in progress could pair two versions' files
            for file in versions:
                file.require_unchanged()
    except OSError as error:
        raise errors.Fail(f"cannot read a weights file: {error}") from None
    model.meta[_ORIGIN] = Origin(path and path.resolve(), {file.path for file in on_disk.located()}, versions)
    return model


def weight_files(model_path: Path | None, options: Settings) -> weights.ExternalFiles:
    given = options.config.get(WEIGHTS_FOLDER)
    folder = Path(given) if given else model_path and model_path.parent
    return weights.ExternalFiles(folder, model_path, is_mapped=wants_mapping(options))


def parse_bytes(data: bytes, subject: str) -> ir.Model:
    return _parse(
        io.BytesIO(data), subject, lambda at: np.frombuffer(data, np.uint8, at.length, at.offset).copy()
    )


def read_graph(source: Path | bytes) -> ir.Model:
    """The model, with its external weights not looked for yet."""
    if isinstance(source, bytes):
        return parse_bytes(source, "the bytes are")
    try:
        file = SourceFile(source.absolute())
        with file.open() as data:
            model = _parse(data, f"{source} is", lambda at: file.read(*at))
    except (FileNotFoundError, NotADirectoryError):
        raise errors.NoSuchFile(f"the model file {source} does not exist") from None
    except IsADirectoryError:
        raise errors.InvalidProtobuf(f"{source} is a folder, not an ONNX model") from None
    except OSError as error:
        raise errors.Fail(f"cannot read {source}: {error}") from None
    model.meta[_FILE] = file
    return model


def _parse(data: BinaryIO, subject: str, read: Callable[[wire.Extent], NDArray]) -> ir.Model:
    if data.read(8)[4:] == b"ORTM":
        raise errors.InvalidArgument(f"{subject} in onnxruntime's own .ort format; gpurt loads .onnx models")
    try:
        skeleton, extents = wire.split_weights(data)
        proto = onnx.ModelProto.FromString(skeleton)
    except DecodeError as error:
        raise errors.InvalidProtobuf(f"{subject} not an ONNX model: {error}") from None
    if not proto.HasField("graph"):
        raise errors.InvalidProtobuf(f"{subject} not an ONNX model: there is no graph")
    try:
        nodes = [node for body in (proto.graph, *proto.functions) for node in _all_nodes(body.node)]
        _check_references(nodes)
        notes = repairs.repair_nodes(nodes)
        repairs.repair_declarations(proto)
        _check_tensor_types(nodes)
        sparse.densify(proto.graph, nodes)
        notes += repairs.drop_redefined_constants(proto.graph)
        maps.disguise(proto.graph)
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
    """By the index of each EPContext node. onnx-ir would take them for text."""
    payloads = {}
    for index, node in enumerate(graph.node):
        for attribute in node.attribute if node.op_type == "EPContext" else ():
            if attribute.name == PAYLOAD:
                payloads[index], attribute.s = attribute.s, b""
    return payloads


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs) if attribute.type in _GRAPH_TYPES else ():
                yield from _all_nodes(graph.node)


def _check_references(nodes: Iterable[onnx.NodeProto]) -> None:
    """onnx-ir cannot walk a graph that has such a node."""
    for node in nodes:
        if any(each.ref_attr_name and each.type in _GRAPH_TYPES for each in node.attribute):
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
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = load(value, value.const_value)
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if isinstance(attribute.value, ir.ExternalTensor) and node.outputs:
                        node.attributes[name] = ir.AttrTensor(name, load(node.outputs[0], attribute.value))
