"""Writes a small model with its data as a bug report, and the command that reproduces its fault."""

import argparse
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

import gpurt
from gpurt.cli.check.model_graph import Values, declaration
from gpurt.cli.check.piece_runner import changed, on_the_cpu, opener
from gpurt.cli.model_files import WEIGHTS_FOLDER, SourceModel, all_graphs
from gpurt.cli.terminal import CommandError
from gpurt.drafts import drafting

_MOST_EMBEDDED_BYTES = 1900 << 20  # protobuf ends at 2 GB


@dataclass(frozen=True)
class ReportPaths:
    """A bug report's files, all named after its model."""

    model: Path

    @property
    def data(self) -> Path:
        return self.model.with_name(f"{self.model.stem}_data")

    @property
    def source(self) -> Path:
        return self.model.with_name(f"{self.model.stem}_source.onnx")

    def require_unused(self) -> None:
        if self.model.suffix.lower() != ".onnx":
            raise CommandError(
                f"--reduce writes an ONNX model, so name a file such as bug.onnx, not {self.model}"
            )
        if not self.model.parent.is_dir():
            raise CommandError(f"the folder {self.model.parent} does not exist")
        for path in (self.model, self.data, self.source, *map(_weights_file, (self.model, self.source))):
            if os.path.lexists(path):
                raise CommandError(f"{path} exists, and --reduce replaces nothing; give it another name")


@dataclass(frozen=True)
class Excerpt:
    """A piece of a model, whose external weights lie beside the whole."""

    model: onnx.ModelProto
    whole: SourceModel


@dataclass(frozen=True)
class BugReport:
    subcommand: str
    arguments: argparse.Namespace  # of the session, with `against` and `tolerance` for `check`
    excerpt: Excerpt
    feeds: Values
    expected: Values
    source_excerpt: Excerpt | None = None

    def write(self, paths: ReportPaths, recurs: Callable[[argparse.Namespace], bool]) -> list[Path]:
        """Writes the files if `recurs` finds the fault in a draft of them, and returns them."""
        with drafting(paths.model) as draft:
            staged = ReportPaths(draft.new / paths.model.name)
            model = self._self_contained(self.excerpt)
            model.doc_string = f"Reduced by gpurt {gpurt.__version__}. To reproduce: {self.command(paths)}"
            for output in model.graph.output:
                if output.name in self.expected and not output.HasField("type"):
                    output.CopyFrom(declaration(output.name, self.expected[output.name]))
            self._write_data(model, staged.data)
            _save(model, staged.model)
            if self.source_excerpt:
                _save(self._self_contained(self.source_excerpt), staged.source)
            if not recurs(self._arguments_for(staged)):
                return []
            names = sorted(os.listdir(draft.new))
            paths.require_unused()
            draft.publish()
        return [paths.model.with_name(name) for name in names]

    def command(self, paths: ReportPaths) -> str:
        given = self._arguments_for(paths)
        words = ["gpurt", self.subcommand, _as_word(given.model), "-i", _as_word(paths.data)]
        if self.subcommand == "check":
            words += ["--against", _as_word(given.against)] if given.against else []
            words += [] if given.tolerance is None else ["--tolerance", repr(given.tolerance)]
        words += (word for plugin in given.plugin for word in ("--plugin", plugin))
        words += ["--provider", given.provider] if given.provider else []
        for flag, pairs in (("--option", given.option), ("--config", given.config)):
            words += (word for key, value in pairs for word in (flag, f"{key}={value}"))
        return shlex.join(words + (["--threads", str(given.threads)] if given.threads else []))

    def _arguments_for(self, paths: ReportPaths) -> argparse.Namespace:
        config = self.excerpt.whole.config | dict(self.arguments.config)
        return changed(
            self.arguments,
            model=paths.model,
            against=paths.source if self.source_excerpt else self.arguments.against,
            config=[pair for pair in config.items() if pair[0] != WEIGHTS_FOLDER],
            input=[str(paths.data)],
            dim=[],
            shape=[],
        )

    def _self_contained(self, excerpt: Excerpt) -> onnx.ModelProto:
        """Returns a copy with its weights inside. A session reads them, since it checks where they lie."""
        model = onnx.ModelProto()
        model.CopyFrom(excerpt.model)
        open_model = opener(on_the_cpu(self.arguments), excerpt.whole)
        for tensor in _tensors(model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                name = tensor.name or "weight"  # a Constant's has none
                graph = helper.make_graph([], "weight", [], [onnx.ValueInfoProto(name=name)], [tensor])
                graph.initializer[0].name = name
                (array,) = open_model(helper.make_model(graph, opset_imports=model.opset_import)).run(
                    None, {}
                )
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        return model

    def _write_data(self, model: onnx.ModelProto, folder: Path) -> None:
        """Writes the inputs and the expected outputs as ONNX test data."""
        folder.mkdir()
        graph = model.graph
        for kind, declared, values in (
            ("input", graph.input, self.feeds),
            ("output", graph.output, self.expected),
        ):
            for index, name in enumerate(each.name for each in declared):
                if (value := values.get(name)) is not None:
                    convert = numpy_helper.from_list if isinstance(value, list) else numpy_helper.from_array
                    (folder / f"{kind}_{index}.pb").write_bytes(convert(value, name).SerializeToString())


def _save(model: onnx.ModelProto, path: Path) -> None:
    is_large = sum(len(tensor.raw_data) for tensor in _tensors(model)) > _MOST_EMBEDDED_BYTES
    onnx.save(model, path, "protobuf", save_as_external_data=is_large, location=_weights_file(path).name)


def _tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    graphs = list(all_graphs(model))
    nodes = (node for body in (*graphs, *model.functions) for node in body.node)
    constants = [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    return [*(tensor for graph in graphs for tensor in graph.initializer), *constants]


def _weights_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def _as_word(path: object) -> str:
    """Returns a path in a form that is not taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)
