"""Makes a compiled model: each group that a provider saves becomes one EPContext node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from gpurt import errors
from gpurt.dtypes import NDArray
from gpurt.ep.compiled import (
    COMPATIBILITY_KEY,
    STORED_CONTEXT,
    Bytes,
    CallbackSupport,
    EpContext,
    is_ep_context,
)
from gpurt.graph import PreparedGraph, files, maps, serialization, stored_subgraph, weights
from gpurt.options import SessionSettings, WeightlessMode
from gpurt.providers.instance import SessionProvider
from gpurt.session.partition import AssignedGroup, Partition

_DEPENDENCIES = ("source_model", "external_weights", "ep_context_binary")
_TOO_LARGE = "a model cannot hold 2 GB: do not embed the payload, and name a file for the remaining weights"
_OPTIONAL_ATTRIBUTES = {"partition_name", "ep_sdk_version", "hardware_architecture", "notes", "max_size"}


@dataclass
class CompiledModelWriter:
    """Builds a compiled model.

    `store_payload(provider, pieces)` stores a payload and returns its name. With None, payloads are embedded.
    """

    model: PreparedGraph
    source_filename: str
    options: SessionSettings
    store_payload: Callable[[str, Sequence[Bytes]], str] | None
    saved_groups: int = 0
    _nodes: list[ir.Node] = field(default_factory=list)
    _metadata: dict[str, str] = field(default_factory=dict)
    _dependencies: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        source = self.model.onnx
        if source.ir_version < 4:  # it wants every weight among the inputs, where none can be overridden
            source.ir_version = 4
            for value in self.model.constants.keys() & source.graph.inputs:
                source.graph.inputs.remove(value)

    def compile(self, partition: Partition, providers: Sequence[SessionProvider]) -> None:
        """Compiles the groups, and replaces those that providers can save with EPContext nodes."""
        replacements: dict[AssignedGroup, ir.Node] = {}
        for provider in providers:
            if provider.ep.offers("get_ep_context"):
                replacements |= self._compile_for(provider, partition)
        for part in partition.parts:
            if part in replacements:
                self._nodes.append(replacements[part])
            else:
                self._nodes += [self._carried_over(node) for node in part.group.nodes]

    def to_bytes(self, store: serialization.WeightStore) -> bytes:
        """Serializes the compiled model. `store` decides where the remaining weights go."""
        source, constants = self.model.onnx, self.model.constants
        graph = source.graph

        def store_and_note(value: ir.Value, array: NDArray) -> weights.ExternalLocation | None:
            place = store(value, array)
            if place is not None:
                self._dependencies.add("external_weights")
            return place

        remaining = {*serialization.used_values(self._nodes), *graph.outputs}
        in_payloads = (constants.keys() & serialization.used_values(self.model.nodes)) - remaining
        inputs = [value for value in graph.inputs if value not in in_payloads]
        proto = serialization.serialize(
            self._nodes, inputs, graph.outputs, constants, source.opset_imports, store_and_note
        )
        maps.restore(proto.graph)
        proto.ir_version = source.ir_version
        for name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
            if (content := getattr(source, name)) is not None:
                setattr(proto, name, content)
        proto.graph.name, proto.graph.doc_string = graph.name or "", graph.doc_string or ""
        onnx.helper.set_model_props(proto, self._all_metadata())
        try:
            serialized: bytes = proto.SerializeToString()
        except (EncodeError, ValueError):
            serialized = b""
        if not 0 < len(serialized) <= files.PROTOBUF_LIMIT:
            raise errors.Fail(_TOO_LARGE)
        return serialized

    def _all_metadata(self) -> dict[str, str]:
        metadata = dict(self.model.onnx.metadata_props)
        if not self.saved_groups:
            return metadata
        for key in self._metadata.keys() & metadata.keys():
            self.options.warn(f"the model was compiled before, and its {key} is replaced")
        metadata.pop("weightless_mode", None)
        if mode := WeightlessMode.in_config(self.options.config):
            metadata["weightless_mode"] = str(mode.value)
        dependencies = ";".join(name for name in _DEPENDENCIES if name in self._dependencies)
        return metadata | self._metadata | {"external_dependencies": dependencies}

    def _compile_for(self, provider: SessionProvider, partition: Partition) -> dict[AssignedGroup, ir.Node]:
        """Returns an EPContext node for each of the provider's groups that it saves."""
        hooks, nodes = provider.ep, {}
        with partition.compiling(provider) as compiled:
            for part, view, result in compiled:
                if view.outputs and (
                    context := hooks.call_for("get_ep_context", EpContext | None, view, result)
                ):
                    nodes[part] = self._node(provider, part, context)
        hook = "get_compiled_model_compatibility_info"
        if nodes and (info := hooks.call(hook)):
            hooks.expect(hook, isinstance(info, str), f"returned {info!r}")
            self._metadata[COMPATIBILITY_KEY + provider.name] = info
        return nodes

    def _node(self, provider: SessionProvider, part: AssignedGroup, context: EpContext) -> ir.Node:
        """Builds a group's EPContext node, and stores its payload."""
        unknown = sorted(context.attributes.keys() - _OPTIONAL_ATTRIBUTES)
        provider.ep.expect("get_ep_context", not unknown, f"sets the unknown attributes {unknown}")
        prefix = self.options.config.get("ep.context_node_name_prefix", "")
        name = f"{prefix}{provider.name}_{self.saved_groups}"
        self.saved_groups += 1
        attributes: dict[str, object] = {
            "source": provider.name,
            "partition_name": name,
            **context.attributes,
        }
        if self.source_filename:
            attributes["onnx_model_filename"] = self.source_filename
        attributes |= {"embed_mode": int(self.store_payload is None), "main_context": 0}
        if context.payload is not None:
            if self.store_payload is not None:
                provider.require_callback_support(CallbackSupport.WRITE)
            attributes |= self._payload_attributes(provider.name, context.payload)
        if part.key.drops_constants:
            self._note_weights_left_out(part)
        return _ep_context(name, part.operands, part.group.results(), attributes)

    def _carried_over(self, node: ir.Node) -> ir.Node:
        """Returns a node that is not compiled now. An EPContext node has its payload stored again."""
        if not is_ep_context(node) or not node.attributes.get_int("main_context", 1):
            return node
        stored = node.meta[STORED_CONTEXT]
        attributes = {**stored.attributes, "embed_mode": int(self.store_payload is None)}
        attributes |= self._payload_attributes("carried", stored.read())
        return _ep_context(node.name, node.inputs, node.outputs, attributes)

    def _payload_attributes(self, maker: str, payload: Bytes | Sequence[Bytes]) -> dict[str, object]:
        """Embeds or stores a payload, and returns the node attributes that refer to it."""
        pieces = [payload] if isinstance(payload, bytes | bytearray | memoryview) else payload
        if self.store_payload is None:
            if sum(map(len, pieces)) > files.PROTOBUF_LIMIT:
                raise errors.Fail(_TOO_LARGE)
            return {"main_context": 1, "ep_cache_context": b"".join(pieces)}
        self._dependencies.add("ep_context_binary")
        return {"main_context": 1, "ep_cache_context": self.store_payload(maker, pieces)}

    def _note_weights_left_out(self, part: AssignedGroup) -> None:
        """Records the files that a weightless payload depends on for its weights."""
        mode = WeightlessMode.in_effect(self.options.config)
        for value in serialization.used_values(part.group.nodes):
            if stored_subgraph.omitted_weight_location(value, mode):
                is_external = weights.external_location(value) is not None
                self._dependencies.add("external_weights" if is_external else "source_model")


def _ep_context(
    name: str | None,
    inputs: Sequence[ir.Value | None],
    outputs: Sequence[ir.Value],
    attributes: dict[str, object],
) -> ir.Node:
    """Returns an EPContext node that belongs to no graph, and is only to be serialized."""
    copies = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in outputs]
    members = [
        ir.Attr(key, ir.AttributeType.INT if isinstance(value, int) else ir.AttributeType.STRING, value)
        for key, value in attributes.items()
    ]
    return ir.Node("com.microsoft", "EPContext", inputs, members, outputs=copies, name=name)
