"""Builds a package in which every variant of a model shares one copy of the weights."""

import os
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from gpurt import errors
from gpurt.api.compatibility import get_compatibility_info_from_model
from gpurt.api.compiler import ModelCompiler
from gpurt.api.devices import get_virtual_device
from gpurt.api.options import SessionOptions
from gpurt.ep.devices import CPU, CUDA
from gpurt.graph.files import WEIGHTS_FOLDER
from gpurt.graph.source_file import MAP_WEIGHTS
from gpurt.package import atomic_write, build_record, progress, reader, schema, weights
from gpurt.package.editor import StrPath
from gpurt.package.references import SCHEME, asset_folder
from gpurt.package.schema import Json

_MODEL_FILE = "model.onnx"
_PLAIN_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class PackageSource:
    """What one component is built from."""

    model: StrPath
    files: Mapping[str, StrPath] = field(default_factory=dict)  # travel with the model, under these names
    cpu: "PackageSource | None" = None  # for the CPU variant, if that has a source of its own


def build_package(
    components: StrPath | PackageSource | Mapping[str, StrPath | PackageSource],
    output: StrPath,
    architectures: Iterable[str] = (),
    *,
    progress: bool = False,
) -> None:
    """Builds a package whose components have the variants `cuda-<arch>` (compiled), `cuda` and `cpu`.

    A lone source becomes the component `model`. `output` is new, empty, or a package, which is replaced whole
    or not at all.
    """
    named = components if isinstance(components, Mapping) else {"model": components}
    sources = {name: s if isinstance(s, PackageSource) else PackageSource(s) for name, s in named.items()}
    if not sources:
        raise errors.InvalidArgument("a package needs a component")
    for name in sources:
        _require_plain_name(name, "a component")
    ordered = _newest_first([architectures] if isinstance(architectures, str) else architectures)
    root = reader.real_root(output)
    with atomic_write.drafting(root) as draft:
        old = build_record.recorded_folders(build_record.manifest_to_replace(root))
        build = _PackageBuilder(draft.tree, progress)
        entries = {name: build.component(name, each, ordered) for name, each in sources.items()}
        manifest = schema.new_manifest(entries)
        manifest["additional_metadata"] = build_record.metadata_for(build.folders)
        for name in build.folders.keys() & map(asset_folder, build.folders.values()):
            build_record.require_no_additions(root, draft.tree, name)
        unused = {name: uri for name, uri in old.items() if name not in build.folders}
        retired = [name for name, uri in unused.items() if build_record.is_intact(root, name, uri)]
        written = [path.relative_to(draft.tree) for path in draft.tree.rglob("*")]
        draft.publish(manifest, list(build.folders), retired)
    if kept := build_record.unrelated_files(root, written):
        warnings.warn(f"{root} also holds {', '.join(kept)}, which the package does not use", stacklevel=2)


@dataclass(frozen=True)
class _SplitModel:
    """A source model, and the URIs of the assets that hold its weights and its other files."""

    model: onnx.ModelProto
    weights: str | None
    files: str | None


class _PackageBuilder:
    """Writes variants and assets into a staging tree, and records each folder's hash."""

    def __init__(self, tree: Path, progress: bool) -> None:
        self.folders: dict[str, str] = {}
        self._tree, self._progress = tree, progress

    def component(self, name: str, source: PackageSource, architectures: Sequence[str]) -> Json:
        """Writes all variants of one component, and returns its manifest entry."""
        for_gpu = self._split_into_assets(source)
        for_cpu = for_gpu if source.cpu is None else self._split_into_assets(source.cpu)
        if source.cpu is not None:
            _require_same_inputs_and_outputs(source.model, for_gpu.model, source.cpu.model, for_cpu.model)
        plain = {
            "cuda": self._write_uncompiled_variant(f"{name}/cuda", for_gpu, CUDA),
            "cpu": self._write_uncompiled_variant(f"{name}/cpu", for_cpu, CPU),
        }
        model = self._tree / plain["cuda"]["variant_directory"] / _MODEL_FILE
        compiled = {
            f"cuda-{arch}": variant
            for arch in architectures
            if (variant := self._write_compiled_variant(name, arch, model, for_gpu))
        }
        return {"variants": compiled | plain}

    def _split_into_assets(self, source: PackageSource) -> _SplitModel:
        path, folder = Path(source.model), self._empty_scratch_folder()
        with (
            (folder / weights.WEIGHTS_FILE).open("wb") as data,
            progress.counting_bytes("Copying the weights", None, self._progress) as advance,
        ):
            model = weights.separate_weights(path, data, advance)
            has_weights = data.tell() > 0
        weights_uri = self._keep_asset(folder) if has_weights else None
        folder = self._empty_scratch_folder()
        for name, file in source.files.items():
            atomic_write.copy_file(Path(file), folder / _require_plain_name(name, "a file"))
        return _SplitModel(model, weights_uri, self._keep_asset(folder) if source.files else None)

    def _write_uncompiled_variant(self, name: str, source: _SplitModel, provider: str) -> Json:
        folder = self._empty_scratch_folder()
        (folder / _MODEL_FILE).write_bytes(source.model.SerializeToString())
        return self._keep_variant(folder, name, source, provider)

    def _write_compiled_variant(
        self, component: str, arch: str, model: Path, source: _SplitModel
    ) -> Json | None:
        folder, options = self._empty_scratch_folder(), SessionOptions()
        options.add_provider_for_devices([get_virtual_device(arch)], {})
        if source.weights:
            options.add_session_config_entry(WEIGHTS_FOLDER, str(self._tree / asset_folder(source.weights)))
            options.add_session_config_entry(MAP_WEIGHTS, "1")  # nobody else writes to the draft
        # The weights of nodes that stay on the CPU remain where they are, too.
        compiler = ModelCompiler(options, model, get_initializer_location_func=lambda _, __, place: place)
        compiler.set_weightless_mode("external_only")
        with progress.step(f"Compiling {component} for {arch}", self._progress):
            compiler.compile_to_file(folder / _MODEL_FILE)
        needs = get_compatibility_info_from_model(folder / _MODEL_FILE, CUDA)
        if not needs:
            warnings.warn(
                f"no node of {component} runs on CUDA, so it has no variant for {arch}", stacklevel=1
            )
            shutil.rmtree(folder)
            return None
        variant = self._keep_variant(folder, f"{component}/cuda-{arch}", source, CUDA)
        return variant | {"compatibility_string": needs}

    def _empty_scratch_folder(self) -> Path:
        folder = self._tree / ".unnamed"
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir()
        return folder

    def _keep_asset(self, folder: Path) -> str:
        """Moves a scratch folder into place as a shared asset, and returns its URI."""
        uri = build_record.hash_folder(folder, "Hashing", self._progress)
        self._move_into_tree(folder, asset_folder(uri), uri)
        return uri

    def _keep_variant(self, folder: Path, name: str, source: _SplitModel, provider: str) -> Json:
        """Moves a scratch folder into place as a variant, and returns its manifest entry."""
        uri = build_record.hash_folder(folder, "Hashing", self._progress)
        directory = f"{name}-{uri.removeprefix(SCHEME)[:12]}"  # so that it can move in beside an older one
        self._move_into_tree(folder, directory, uri)
        runtime: Json = {"model_file": _MODEL_FILE}
        if source.weights:
            runtime["session_options"] = {WEIGHTS_FOLDER: source.weights}
        files = {build_record.CONSUMER: {"files": source.files}} if source.files else {}
        return {
            "ep": provider,
            "device": "cpu" if provider == CPU else "gpu",
            "variant_directory": directory,
            "executor_info": {reader.RUNTIME: runtime, **files},
        }

    def _move_into_tree(self, folder: Path, name: str, uri: str) -> None:
        if name not in self.folders:
            (self._tree / name).parent.mkdir(exist_ok=True)
            folder.rename(self._tree / name)
            self.folders[name] = uri


def _newest_first(architectures: Iterable[str]) -> list[str]:
    """Validates and sorts architectures, so that of two that tie in selection the newer wins."""
    names = list(dict.fromkeys(architectures))
    for name in names:
        get_virtual_device(name)  # a mistake should show before the weights are copied
    return sorted(names, key=lambda name: -int(name.removeprefix("sm_")))


def _require_plain_name(name: str, what: str) -> str:
    if not _PLAIN_NAME.fullmatch(name) or name == schema.MANIFEST_FILE:
        raise errors.InvalidArgument(f"{name!r} cannot name {what}: use letters, digits and _ . + -")
    return name


def _require_same_inputs_and_outputs(
    path: StrPath, model: onnx.ModelProto, cpu_path: StrPath, cpu: onnx.ModelProto
) -> None:
    def names(graph: onnx.GraphProto) -> set[tuple[str, str]]:
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {("input", value.name) for value in graph.input if value.name not in weights}
        return inputs | {("output", value.name) for value in graph.output}

    ours, theirs = names(model.graph), names(cpu.graph)
    if ours != theirs:
        kind, name = min(ours ^ theirs)
        owner = path if (kind, name) in ours else cpu_path
        raise errors.InvalidArgument(
            f"{os.fspath(path)} and {os.fspath(cpu_path)} must have the same inputs and outputs, but only "
            f"{os.fspath(owner)} has the {kind} {name!r}"
        )
