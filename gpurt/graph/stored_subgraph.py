"""Stores a group of nodes in a compiled model's payload, and splices it back into a graph.

It is an ONNX model in which every weight is an external tensor. The location says where the bytes are:

    payload                   at that offset among the weights that travel with it
    file:<size>:<location>    in one of the source model's weights files, which has that size
    source:<name>             inside the source model

For each weight that stays behind, its metadata holds a SHA-256 by which to know that weight again.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from gpurt import errors
from gpurt.concurrency import parallel_map
from gpurt.dtypes import NDArray
from gpurt.graph import files, serialization, weightless_sources, weights
from gpurt.options import WeightlessMode

WEIGHT_ALIGNMENT = 64
_DIGEST = "sha256:"  # before the key of a weight, in the metadata
_SAMPLES = 1024


@dataclass
class StoredSubgraph:
    """A serialized subgraph, and the bytes of the weights that travel with it."""

    skeleton: bytes = b""
    carried: list[memoryview] = field(default_factory=list)  # the weights that travel with it, in pieces
    _arrays: dict[tuple[str | None, str, int], NDArray] = field(default_factory=dict)
    _size: int = 0

    @classmethod
    def of(
        cls,
        nodes: Sequence[ir.Node],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        constants: Mapping[ir.Value, NDArray],
        opsets: Mapping[str, int],
        mode: WeightlessMode,
    ) -> "StoredSubgraph":
        """Serializes the nodes. The inputs are `inputs`, and then the weights that a run may override."""
        detached, omitted = cls(), {}

        def store(value: ir.Value, array: NDArray) -> weights.ExternalLocation:
            if place := omitted_weight_location(value, mode):
                omitted[_DIGEST + _digest_key(value.name, place.location, place.offset)] = array
            else:
                place = detached._append_weight(serialization.raw_bytes(array))
            detached._arrays[value.name, place.location, place.offset] = array
            return place

        used = dict.fromkeys(serialization.used_values(nodes))
        overridable = [value for value in used if value in constants and value.is_graph_input()]
        model = serialization.serialize(nodes, [*inputs, *overridable], outputs, constants, opsets, store)
        digests = parallel_map(_digest, omitted.values())
        onnx.helper.set_model_props(model, dict(zip(omitted, digests, strict=True)))
        detached.skeleton = model.SerializeToString()
        return detached

    def reopen(self) -> ir.Model:
        """Parses a fresh copy of the subgraph, over the weights that are in memory already."""

        def load(_: ir.Value, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
            return ir.Tensor(self._arrays[tensor.name, str(tensor.location), tensor.offset or 0])

        model = files.parse_bytes(self.skeleton, "the subgraph is")
        files.load_external_weights(model, load)
        return model

    def _append_weight(self, data: memoryview) -> weights.ExternalLocation:
        padding = -self._size % WEIGHT_ALIGNMENT
        place = weights.ExternalLocation("payload", self._size + padding, len(data))
        self.carried += [memoryview(bytes(padding)), data]
        self._size += padding + len(data)
        return place


def omitted_weight_location(value: ir.Value, mode: WeightlessMode) -> weights.ExternalLocation | None:
    """Returns where a weight stays if this mode omits it from a payload, and otherwise None."""
    place, name = weights.external_location(value), weightless_sources.source_name(value)
    if mode and place is not None:
        return place._replace(location=f"file:{place.file_size}:{place.location}")
    if mode == WeightlessMode.ALL and name is not None:
        return weights.ExternalLocation(f"source:{name}", 0, 0)
    return None


def open_subgraph(
    skeleton: bytes, carried: memoryview, surroundings: weightless_sources.EpContextFiles, label: str
) -> ir.Model:
    """Parses a stored subgraph and loads its weights, checking the hashes of those stored elsewhere."""
    omitted: list[tuple[Path, ir.ExternalTensor, NDArray]] = []

    def load(value: ir.Value, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        kind, _, rest = str(tensor.location).partition(":")
        offset, length = tensor.offset or 0, tensor.length or 0
        if kind == "payload":
            return weights.from_bytes(np.frombuffer(carried[offset : offset + length], np.uint8), tensor)
        if kind == "source":
            path, found = surroundings.source_weight(rest)
        else:
            size, _, location = rest.partition(":")
            place = weights.ExternalLocation(location, offset, length, int(size))
            path, found = _read_omitted_weight(tensor, place, surroundings, label)
        array = weights.to_array(found)
        surroundings.needed.add(path)
        if (found.dtype, found.shape) != (tensor.dtype, tensor.shape):
            raise refusal(path, tensor)
        omitted.append((path, tensor, array))
        return ir.Tensor(array, tensor.dtype, name=tensor.name)

    def refusal(path: Path, tensor: ir.ExternalTensor) -> errors.Fail:
        return errors.Fail(
            f"in {path}, the weight {tensor.name!r} is not the one that {label} was compiled with: "
            "the file has changed, or belongs to another model"
        )

    def verify(path: Path, tensor: ir.ExternalTensor, array: NDArray) -> None:
        key = _digest_key(tensor.name, str(tensor.location), tensor.offset or 0)
        for name, compute in ((_DIGEST + key, _digest), (key, _sampled_digest)):
            if name in model.metadata_props and model.metadata_props[name] != compute(array):
                raise refusal(path, tensor)

    model = files.parse_bytes(skeleton, f"{label} is")
    try:
        files.load_external_weights(model, load)
    except OSError as error:
        raise errors.Fail(f"cannot read a weights file: {error}") from None
    parallel_map(lambda each: verify(*each), omitted)
    return model


def _digest_key(name: str | None, location: str, offset: int) -> str:
    return f"{name}@{location}@{offset}"


def _digest(array: NDArray) -> str:
    return hashlib.sha256(serialization.raw_bytes(array)).hexdigest()


def _sampled_digest(array: NDArray) -> str:
    """Hashes evenly spread elements, which is all that the payloads of earlier releases record."""
    count = min(array.size, _SAMPLES)
    return _digest(array.flat[np.arange(count) * (array.size - 1) // max(count - 1, 1)])[:16]


def _read_omitted_weight(
    tensor: ir.ExternalTensor,
    place: weights.ExternalLocation,
    surroundings: weightless_sources.EpContextFiles,
    label: str,
) -> tuple[Path, ir.TensorProtocol]:
    try:
        file = surroundings.weight_files.locate(place.location, f"the weight {tensor.name!r}")
    except errors.NoSuchFile as error:
        raise errors.NoSuchFile(
            f"{error}, and {label} is weightless; set {files.WEIGHTS_FOLDER} to the folder that holds it"
        ) from None
    if file.size != place.file_size:
        raise errors.Fail(
            f"{file.path} has {file.size} bytes, but had {place.file_size} when {label} was compiled: "
            "it is truncated, or belongs to another model"
        )
    return file.path, surroundings.weight_files.read(place, tensor)


def splice(model: ir.Model, node: ir.Node, subgraph: ir.Model) -> list[ir.Node]:
    """Replaces an EPContext node with the nodes of `subgraph`, which is consumed, and returns them."""
    graph, inner = model.graph, subgraph.graph
    inputs, outputs, nodes = list(inner.inputs), list(inner.outputs), list(inner)
    overridable = inputs[len(node.inputs) :]
    fits = len(inputs) >= len(node.inputs) and all(value.is_initializer() for value in overridable)
    if not fits or len(outputs) != len(node.outputs) or None in node.inputs:
        raise errors.InvalidGraph(f"the EPContext node {node.name!r} does not match its payload's subgraph")
    for domain, version in subgraph.opset_imports.items():
        if model.opset_imports.setdefault(domain, version) != version:
            raise errors.InvalidGraph(
                f"the EPContext node {node.name!r} was compiled for opset {version} of {domain or 'ai.onnx'}"
            )

    initializers = list(inner.initializers.values())
    for members in (inner.inputs, inner.outputs, inner.initializers):
        members.clear()
    inner.remove(nodes)
    known = {value.name: value for value in graph.inputs}
    shared = {value: known[value.name] for value in overridable if value.name in known}
    for placeholder, value in (*zip(inputs, node.inputs, strict=False), *shared.items()):
        ir.convenience.replace_all_uses_with(placeholder, value)  # type: ignore[arg-type]

    taken = {*known, *graph.initializers, *(value.name for each in graph for value in each.outputs)}
    initializers = [value for value in initializers if value not in shared]
    for value in (*initializers, *(value for each in nodes for value in each.outputs)):
        while value.name and value.name in taken:
            value.name += "_"
        taken.add(value.name)
    for value in initializers:
        graph.initializers[value.name or ""] = value
    graph.inputs.extend(value for value in overridable if value not in shared)

    graph.insert_after(node, nodes)
    for old, new in zip(node.outputs, outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type or new.type, old.shape
    ir.convenience.replace_all_uses_with(node.outputs, outputs, replace_graph_outputs=True)
    graph.remove(node, safe=True)
    return nodes
