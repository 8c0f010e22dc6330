"""Finds the ONNX graph behind what a command names: a file, a model builder's folder or a package."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

import gpurt
from gpurt.cli.terminal import CommandError
from gpurt.wrong_files import explain_file, explain_folder

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class SourceModel:
    """An ONNX file that any runtime can load, and the config entries that locate its weights."""

    path: Path
    config: dict[str, str] = field(default_factory=dict)

    def read(self) -> onnx.ModelProto:
        try:
            model = onnx.load_model_from_string(self.path.read_bytes())
        except DecodeError:
            model = onnx.ModelProto()
        if not model.HasField("graph"):
            cause = explain_file(self.path) or "no graph can be read from it. Export or download it again"
            raise CommandError(f"{self.path} is not an ONNX model: {cause}")
        return model

    @property
    def config_for_bytes(self) -> dict[str, str]:
        return {WEIGHTS_FOLDER: str(self.path.absolute().parent)} | self.config


def model_path(text: str) -> Path:
    """Parses the model argument. A model builder's folder stands for its decoder's ONNX file."""
    try:
        name = json.loads(Path(text, "genai_config.json").read_bytes())["model"]["decoder"]["filename"]
        return Path(text, Path(name).name)
    except (OSError, ValueError, KeyError, TypeError):
        return Path(text)


def source_model(model: Path, session: gpurt.InferenceSession) -> SourceModel:
    """Returns the uncompiled ONNX file behind `session`: for a package, its provider's variant."""
    return source_model_for(model, session.get_providers())


def source_model_for(model: Path, providers: Sequence[str]) -> SourceModel:
    """Returns a file as it is, and for a package, the variant of the first of `providers` that has one."""
    if not model.is_dir():
        return SourceModel(model)
    if not (model / "manifest.json").exists():
        raise CommandError(f"{model} is a folder, and no package. {explain_folder(model)}")
    package = gpurt.ModelPackageContext(model)
    (component,) = package.get_component_names()
    variants = package.explain(component).variants
    provider = next((name for name in providers if any(each.ep == name for each in variants)), providers[0])
    for variant in variants:
        if variant.ep == provider and not variant.compatibility_string:
            return SourceModel(*package.locate_variant(component, variant.name))
    raise CommandError(f"{model} has only compiled variants for {provider}; name its source model instead")


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    """The main graph and every subgraph."""
    graphs = [model.graph]
    for graph in graphs:
        yield graph
        graphs += (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
