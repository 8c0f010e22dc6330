"""Writes the cleaned graph, as `optimized_model_filepath` asks."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from gpurt import errors
from gpurt.drafts import drafting
from gpurt.graph import files, maps

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_WEIGHTS_SIZE = "session.optimized_model_external_initializers_min_size_in_bytes"
# These describe payloads, and a compiled model is written with its subgraphs in their place.
_COMPILED_METADATA = ("ep_compatibility_info.", "external_dependencies", "weightless_mode")


def write_model(model: ir.Model, path: Path, config: Mapping[str, str]) -> None:
    """Saves the model. Weights go to the file that `config` names, or to `<name>.data` if too large."""
    named, least = config.get(_WEIGHTS_FILE), config.get(_WEIGHTS_SIZE, "1024")
    if named and (Path(named).name != named or named in ("..", path.name)):
        raise errors.InvalidArgument(f"{_WEIGHTS_FILE} must name a file beside the model, not {named!r}")
    if not least.isdecimal():
        raise errors.InvalidArgument(f"{_WEIGHTS_SIZE} must be a number of bytes, not {least!r}")
    if any(files.PAYLOAD in node.meta for node in model.graph):
        raise errors.Fail(f"cannot write the optimized model to {path}: it holds a plugin's compiled nodes")
    tensors = (value.const_value for value in model.graph.initializers.values())
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    external_data = named or (f"{path.name}.data" if size > files.PROTOBUF_LIMIT else None)
    _refuse_to_overwrite_source(files.origin_of(model), path, path.parent / (external_data or path.name))
    try:
        with drafting(path) as draft:
            ir.save(model, draft.new / path.name, "protobuf", external_data, max(int(least) - 1, 0))
            _make_portable(model, draft.new / path.name)
            draft.publish()
    except OSError as error:
        raise errors.Fail(f"cannot write the optimized model to {path}: {error}") from None


def _refuse_to_overwrite_source(origin: files.ModelOrigin, path: Path, weights_path: Path) -> None:
    """Raises if the output would replace only a part of the source, whose weights would then be wrong."""
    if path.resolve() == origin.model_file:
        return
    for target in (path, weights_path):
        if target.resolve() in (origin.model_file, *origin.weight_files):
            raise errors.InvalidArgument(f"the optimized model would replace {target}, a file of its source")


def _make_portable(model: ir.Model, draft: Path) -> None:
    """Rewrites the saved file without gpurt's in-memory map types and compiled-model metadata."""
    graph = model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    kept = {key: text for key, text in model.metadata_props.items() if not key.startswith(_COMPILED_METADATA)}
    if kept == model.metadata_props and not any(map(maps.map_type, values)):
        return
    proto = onnx.ModelProto.FromString(draft.read_bytes())
    maps.restore(proto.graph)
    onnx.helper.set_model_props(proto, kept)
    draft.write_bytes(proto.SerializeToString())
