"""Selects a package's variant, and works out the model file and options for its session."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpurt import errors
from gpurt.api.options import SessionOptions
from gpurt.api.provider_choice import ProviderList, ProviderOptions, usable_providers
from gpurt.ep.devices import CPU
from gpurt.package import schema
from gpurt.package.errors import NoMatchingVariant, PackageError
from gpurt.package.reader import PackageVariant, ParsedPackage, read_package
from gpurt.package.selection import VariantSelection, select
from gpurt.providers import selection
from gpurt.providers.selection import ProviderChoice
from gpurt.wrong_files import explain_folder


@dataclass(frozen=True)
class PackagedModel(os.PathLike[str]):
    """The model file of a selected variant, which a session loads with `options`."""

    path: Path
    options: SessionOptions
    shown_options: SessionOptions  # without the entries that only locate the variant's files
    variant: PackageVariant

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class SelectedVariant:
    """A component's chosen variant, with its provider and the reasons for the choice."""

    variant: PackageVariant
    choice: ProviderChoice
    explanation: VariantSelection

    @classmethod
    def select(
        cls, package: ParsedPackage, component_name: str, choices: Sequence[ProviderChoice]
    ) -> "SelectedVariant":
        """Selects the best variant for these providers, or raises `NoMatchingVariant`."""
        component = package.component(component_name)
        explanation = select(component, choices)
        if explanation.selected is None:
            reasons = "; ".join(map(str, explanation.variants)) or "it has no variants"
            providers = " or ".join(choice.name for choice in choices)
            raise NoMatchingVariant(
                f"no variant of {component_name!r} in {package.root} runs on {providers}: {reasons}"
            )
        variant = component.variant(explanation.selected)
        return cls(variant, next(choice for choice in choices if choice.name == variant.ep), explanation)

    def merged_with(self, selecting: SessionOptions, fixed: Collection[str] = ()) -> PackagedModel:
        """Returns the model with the variant's options laid over the caller's, but for `fixed` keys."""
        settings, options = self.variant.settings, selecting.snapshot()
        if settings.provider_options and self.choice.name == CPU:
            raise errors.NotImplemented(f"{settings.place} has provider_options, and {CPU} takes none")
        settings.apply(options)
        for key in settings.paths:
            options.config.pop(key, None)
        # The variant was judged for one device, and cannot move the session to another.
        kept = {key: value for key, value in self.choice.options.items() if key in (*fixed, "device_id")}
        merged = {**self.choice.options, **settings.provider_options, **kept}
        options.choices, options.policy = [ProviderChoice(self.choice.devices, merged)], None
        return self._with_file_locations(options)

    def replaced_by(self, given: SessionOptions) -> PackagedModel:
        """Returns the model with the caller's options alone. The package only locates its files."""
        options, name = given.snapshot(), self.choice.name
        if not options.has_providers():
            own = selection.options_in(options.config, name)
            options.choices = [ProviderChoice(self.choice.devices, own | self.choice.devices[0].ep_options)]
        elif name not in (names := [choice.name for choice in usable_providers(None, None, options, None)]):
            raise errors.EPFail(
                f"the variant {self.variant.name!r} needs {name}, and the options have {', '.join(names)}"
            )
        return self._with_file_locations(options)

    def _with_file_locations(self, shown: SessionOptions) -> PackagedModel:
        """Verifies the variant's assets, and adds their paths to the config entries."""
        self.variant.verify_assets()
        options = shown.snapshot()
        options.config = {key: str(path) for key, path in self.variant.settings.paths.items()} | shown.config
        return PackagedModel(self.variant.model_file(), options, shown, self.variant)


def select_only_component(
    folder: str | os.PathLike[str],
    options: SessionOptions,
    providers: ProviderList | None,
    provider_options: ProviderOptions | None,
) -> PackagedModel:
    """Selects a variant of a one-component package, for a session that is given a folder."""
    if not os.path.lexists(Path(folder, schema.MANIFEST_FILE)):
        raise errors.InvalidProtobuf(
            f"{folder} is a folder, not an ONNX model, and no package: it has no {schema.MANIFEST_FILE}. "
            f"{explain_folder(Path(folder))}"
        )
    package = read_package(folder)
    if len(package.components) != 1:
        raise PackageError(
            f"{folder} has {len(package.components)} components {list(package.components)}, and not one; "
            "choose with ModelPackageContext.select_component"
        )
    (name,) = package.components
    choices = usable_providers(providers, provider_options, options, None)
    selected = SelectedVariant.select(package, name, choices)
    given = selected.choice.options.items() - selected.choice.devices[0].ep_options.items()
    return selected.merged_with(options, fixed=dict(given))
