"""The classes that open a model package and select from it."""

import copy
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gpurt import errors
from gpurt.api.handles import Handle
from gpurt.api.options import SessionOptions
from gpurt.api.package_variant import SelectedVariant
from gpurt.api.provider_choice import usable_providers
from gpurt.api.session import InferenceSession
from gpurt.ep.devices import CPU, CUDA
from gpurt.ep.provider import EpInfo
from gpurt.package import reader
from gpurt.package.editor import StrPath
from gpurt.package.errors import IncompleteVariant
from gpurt.package.reader import ParsedPackage
from gpurt.package.selection import VariantSelection, select
from gpurt.providers import registry
from gpurt.providers.instance import SessionProvider
from gpurt.providers.selection import ProviderChoice


class ModelPackageOptions(Handle[tuple[SessionOptions, list[ProviderChoice]]]):
    """A copy of session options, and the providers that they ask for."""

    def __init__(self, sess_options: SessionOptions | None = None) -> None:
        options = (sess_options or SessionOptions()).snapshot()
        choices = usable_providers(None, None, options, None)
        if choices[0].name not in (CPU, CUDA):  # so that a plugin refuses bad options now
            config = options.config | choices[0].config_entries()
            info = EpInfo(dict(choices[0].options), config, options.make_logger(), options.ep_context_config)
            with registry.lock, ExitStack() as releases:
                SessionProvider(choices[0], info, releases)
        super().__init__((options, choices))


class ModelPackageComponentContext(Handle[tuple[SelectedVariant, SessionOptions]]):
    """A component's selected variant. It outlives the context and the options that it came from."""

    def get_selected_variant_name(self) -> str:
        return self._selected.variant.name

    def get_selected_variant_folder_path(self) -> str:
        """Returns the variant's folder, or "" if it has none."""
        directory = self._selected.variant.directory
        return str(directory) if os.path.isdir(directory) else ""

    def get_executor_info(self, consumer: str) -> Any:
        """Returns a copy of the variant's `executor_info` for that consumer, or None."""
        return copy.deepcopy(self._selected.variant.executor_info.get(consumer))

    def explain(self) -> VariantSelection:
        return self._selected.explanation

    def create_session(self, sess_options: SessionOptions | None = None) -> InferenceSession:
        """Opens the variant with the given options, or else with its own over those of selection."""
        selected, selecting = self._contents
        model = (
            selected.merged_with(selecting) if sess_options is None else selected.replaced_by(sess_options)
        )
        try:
            return InferenceSession(model)
        except errors.NoSuchFile as error:
            raise IncompleteVariant(str(error)) from None

    @property
    def _selected(self) -> SelectedVariant:
        return self._contents[0]


class ModelPackageContext(Handle[ParsedPackage]):
    """A package, read and checked as a whole.

    `allow_external_paths` lets one of the `installed` layout name files outside its folder.
    """

    def __init__(self, package_root: StrPath, *, allow_external_paths: bool = False) -> None:
        super().__init__(reader.read_package(package_root, allow_external_paths=allow_external_paths))

    def get_schema_version(self) -> int:
        return self._contents.version[0]

    def get_component_count(self) -> int:
        return len(self._contents.components)

    def get_component_names(self) -> list[str]:
        return list(self._contents.components)

    def get_variant_count(self, component_name: str) -> int:
        return len(self._contents.component(component_name).variants)

    def get_variant_names(self, component_name: str) -> list[str]:
        return list(self._contents.component(component_name).variants)

    def get_variant_ep_name(self, component_name: str, variant_name: str) -> str | None:
        return self._contents.component(component_name).variant(variant_name).ep

    def locate_variant(self, component_name: str, variant_name: str) -> tuple[Path, dict[str, str]]:
        """Returns a variant's model file, and the config entries that locate its other files."""
        variant = self._contents.component(component_name).variant(variant_name)
        variant.verify_assets()
        return variant.model_file(), {key: str(path) for key, path in variant.settings.paths.items()}

    def resolve_string_ref(
        self,
        string_ref: StrPath,
        base_dir: StrPath | None = None,
        must_exist: bool = False,
        *,
        verify: bool = False,
    ) -> str:
        """Resolves a path or `sha256:` reference. With `verify`, its asset must match its hash."""
        resolver = self._contents.resolver
        path = resolver.resolve_for_caller(string_ref, base_dir, must_exist)
        if verify:
            reader.verify_assets_holding(path, resolver)
        return str(path)

    def explain(self, component_name: str, options: ModelPackageOptions | None = None) -> VariantSelection:
        """Returns each variant's score, or why it is skipped, even if none can run."""
        _, choices = (options or ModelPackageOptions())._contents
        return select(self._contents.component(component_name), choices)

    def select_component(
        self, component_name: str, options: ModelPackageOptions | None = None
    ) -> ModelPackageComponentContext:
        if not isinstance(options, ModelPackageOptions | None):
            raise TypeError(f"selection takes ModelPackageOptions, not {type(options).__name__}")
        selecting, choices = (options or ModelPackageOptions())._contents
        selected = SelectedVariant.select(self._contents, component_name, choices)
        return ModelPackageComponentContext((selected, selecting))
