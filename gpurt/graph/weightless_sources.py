"""Finds the weights that a weightless compiled model leaves in its source model's files."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from gpurt import errors
from gpurt.graph import files, weights
from gpurt.graph.source_file import SourceFile, wants_mapping
from gpurt.options import SessionSettings

SOURCE_MODEL = "ep.context_source_model_path"
CONTEXT_FILE = "ep.context_file_path"

_SOURCE_NAME = "gpurt.source_name"
# A Constant node of up to this many elements is a shape or a factor: a part of the program, and no weight.
_LARGEST_LITERAL = 128


def name_weights(model: ir.Model) -> None:
    """Records each weight's name in the freshly read model, since passes may rename it."""
    for name, (value, _) in _named_weights(model).items():
        value.meta[_SOURCE_NAME] = name


def source_name(value: ir.Value) -> str | None:
    """Returns the name that `name_weights` recorded for a weight, if any."""
    name: str | None = value.meta.get(_SOURCE_NAME)
    return name


def _named_weights(model: ir.Model) -> dict[str, tuple[ir.Value, ir.TensorProtocol]]:
    """Returns the weights by name, without those whose name two subgraphs share."""
    found = list(_all_weights(model))
    counts = Counter(value.name for value, _ in found)
    return {value.name: (value, tensor) for value, tensor in found if value.name and counts[value.name] == 1}


def _all_weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value
        for node in graph:
            tensor = node.attributes.get("value") if node.op_type == "Constant" and node.outputs else None
            is_tensor = tensor is not None and tensor.type == ir.AttributeType.TENSOR
            if tensor is not None and is_tensor and tensor.as_tensor().size > _LARGEST_LITERAL:
                yield node.outputs[0], tensor.as_tensor()


@dataclass(frozen=True)
class EpContextFiles:
    """Locates the files that one EPContext node refers to: payloads, weights and the source model."""

    model_path: Path | None  # None for bytes that were given no place
    source_filename: str  # as the node has it, and so not to be trusted
    options: SessionSettings
    needed: set[Path] = field(default_factory=set)  # the files that have given weights so far

    @classmethod
    def of(cls, source: Path | bytes, source_filename: str, options: SessionSettings) -> "EpContextFiles":
        place = options.config.get(CONTEXT_FILE)
        path = source if isinstance(source, Path) else Path(place) if place else None
        return cls(path, source_filename, options)

    def beside_model(self, name: str, what: str) -> SourceFile:
        """Returns a file in the compiled model's folder. `what` names it in errors."""
        if self.model_path is None:
            raise errors.InvalidArgument(
                f"{what} is in the file {name!r}. Load the model from its path, or set {CONTEXT_FILE}"
            )
        return self._neighbours.locate(name, what)

    @functools.cached_property
    def _neighbours(self) -> weights.ExternalFiles:
        path = self.model_path
        return weights.ExternalFiles(path and path.parent, path, is_mapped=wants_mapping(self.options))

    @functools.cached_property
    def weight_files(self) -> weights.ExternalFiles:
        source = self.options.config.get(SOURCE_MODEL)
        return files.weight_files(Path(source) if source else self.model_path, self.options)

    def source_weight(self, name: str) -> tuple[Path, ir.TensorProtocol]:
        """Returns the source model's path, and its weight of that name."""
        path, found = self._source_weights
        if name not in found:
            raise errors.Fail(f"{path} has no weight {name!r}, so it is not the compiled model's source")
        value, tensor = found[name]
        if isinstance(tensor, ir.ExternalTensor):  # the source has been saved again, in another form
            return path, self.weight_files.load(value, tensor)
        return path, tensor

    @functools.cached_property
    def _source_weights(self) -> tuple[Path, dict[str, tuple[ir.Value, ir.TensorProtocol]]]:
        cure = f"a weightless model needs its source model; set {SOURCE_MODEL} to its path"
        if given := self.options.config.get(SOURCE_MODEL):
            path = Path(given)
        elif self.source_filename and self.model_path is not None:
            try:
                path = self.beside_model(self.source_filename, "the source model").path
            except errors.NoSuchFile as error:
                raise errors.NoSuchFile(f"{error}: {cure}") from None
        else:
            raise errors.NoSuchFile(cure)
        return path, _named_weights(files.read_graph(path))
