"""Language models in model packages: what goes into one, and what comes out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gpurt
from gpurt.llm.errors import ModelError
from gpurt.llm.files import ADDED_TOKENS, DESCRIPTIONS, ModelFiles
from gpurt.llm.long_rope import may_switch_tables
from gpurt.llm.sources import GENAI_CONFIG, graph_files, graph_path, is_package
from gpurt.llm.tokenizer import Tokenizer


def package_source(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    precision: str | None = None,
    device: str = "cuda",
    progress: bool = False,
) -> gpurt.PackageSource:
    """Returns what `gpurt.build_package` needs to package a language model with its tokenizer.

    A checkpoint is converted as it would be for `device`, which is "cuda" or "cpu".
    """
    files = ModelFiles(source, revision=revision, progress=progress)
    if is_package(files):
        raise ModelError(f"{files.name} is a package already; build from its source")
    graph = graph_files(files, precision, device, progress)
    Tokenizer(files)  # a package should not ship one that cannot be read
    names = ("tokenizer.json", ADDED_TOKENS, *DESCRIPTIONS)
    companions = {name: files.fetch(name) for name in names if files.has(name)}
    companions.pop("model.safetensors.index.json", None)
    model = graph_path(graph)
    if may_switch_tables(graph.config(GENAI_CONFIG)):  # only the source graph records where
        companions[model.name] = model
    return gpurt.PackageSource(model, companions | {GENAI_CONFIG: graph.fetch(GENAI_CONFIG)})


class PackagedDecoder:
    """A package's decoder and tokenizer files, for the first of `providers` that has a variant."""

    def __init__(self, folder: Path, providers: list[str]) -> None:
        self._context = gpurt.ModelPackageContext(folder)
        names = self._context.get_component_names()
        selected = {name: self._select(name, providers, gpurt.SessionOptions(), {}) for name in names}
        infos = {name: each.get_executor_info("gpurt") for name, each in selected.items()}
        decoders = [
            name
            for name, info in infos.items()
            if isinstance(info, dict) and isinstance(info.get("files"), str)
        ]
        if len(decoders) != 1:
            raise ModelError(
                f"{folder} has {len(decoders)} components with a tokenizer, and generation needs one; "
                "build it from a checkpoint or from the model builder's folder"
            )
        (self._name,) = decoders
        variant = selected[self._name]
        self.provider = (
            self._context.get_variant_ep_name(self._name, variant.get_selected_variant_name()) or ""
        )
        base = variant.get_selected_variant_folder_path()
        path = self._context.resolve_string_ref(
            infos[self._name]["files"], base, must_exist=True, verify=True
        )
        self.files = ModelFiles(Path(path))

    def open_session(
        self, options: gpurt.SessionOptions, provider_options: Mapping[str, Any]
    ) -> gpurt.InferenceSession:
        return self._select(self._name, [self.provider], options, provider_options).create_session()

    def _select(
        self,
        name: str,
        providers: list[str],
        options: gpurt.SessionOptions,
        provider_options: Mapping[str, Any],
    ) -> gpurt.ModelPackageComponentContext:
        for provider in providers:
            options.add_provider(provider, provider_options)
        return self._context.select_component(name, gpurt.ModelPackageOptions(options))
