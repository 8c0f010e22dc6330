"""Reads and checks a whole package: every file that describes it, and every path that those name."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpurt.package import assets, schema
from gpurt.package.errors import InvalidPackage, MissingModel, NotInPackage, PackageError, UnusableVariant
from gpurt.package.references import ASSETS_FOLDER, URI, PathResolver
from gpurt.package.schema import Json, JsonLocation
from gpurt.package.settings import VariantSettings

_HOW_TO_BUILD = "`gpurt package build MODEL -o FOLDER` makes a package"
RUNTIME = "ort"  # the consumer whose executor_info makes a session


@dataclass(frozen=True)
class PackageVariant:
    """One build of a component, for one provider or device."""

    name: str
    body: Json
    directory: Path  # need not exist, unless the variant names it
    executor_info: dict[str, Any]
    settings: VariantSettings
    resolver: PathResolver

    @property
    def ep(self) -> str | None:
        return self.body.get("ep")

    @property
    def device(self) -> str:
        return str(self.body.get("device", ""))

    @property
    def compatibility_string(self) -> str:
        return str(self.body.get("compatibility_string", ""))

    def model_file(self) -> Path:
        path, place = self.settings.model_file, self.settings.place
        if path is None:
            raise UnusableVariant(f"{place} names no model_file")
        if not os.path.isfile(path):
            raise MissingModel(f"{place / 'model_file'} leads to {path}, and there is no such file")
        return path

    def verify_assets(self) -> None:
        for path in (self.model_file(), *self.settings.paths.values()):
            verify_assets_holding(path, self.resolver)


@dataclass(frozen=True)
class PackageComponent:
    """One model of a package, with its variants."""

    name: str
    body: Json
    file: Path | None  # None if the body is in the manifest
    directory: Path
    variants: dict[str, PackageVariant]

    def variant(self, name: str) -> PackageVariant:
        if name not in self.variants:
            raise NotInPackage(f"the component {self.name!r} has no variant {name!r}")
        return self.variants[name]


@dataclass(frozen=True)
class ParsedPackage:
    manifest: Json
    version: tuple[int, int]
    is_strict: bool  # whether unknown keys are errors
    resolver: PathResolver
    components: dict[str, PackageComponent]

    @property
    def root(self) -> Path:
        return self.resolver.root

    def component(self, name: str) -> PackageComponent:
        if name not in self.components:
            known = ", ".join(map(repr, self.components)) or "none"
            raise NotInPackage(f"{self.root} has no component {name!r}; it has {known}")
        return self.components[name]


def read_package(
    folder: str | os.PathLike[str],
    *,
    allow_external_paths: bool = False,
    ignore_layout: bool = False,
    strict: bool = True,
) -> ParsedPackage:
    """Reads and validates a package. Paths may leave it only if both caller and layout allow that."""
    root = real_root(folder)
    if not os.path.isdir(root):
        raise NotInPackage(f"{root} is not a folder, so it is not a package; {_HOW_TO_BUILD}")
    if not os.path.lexists(root / schema.MANIFEST_FILE):
        raise NotInPackage(f"{root / schema.MANIFEST_FILE} does not exist; {_HOW_TO_BUILD}")
    place = JsonLocation(root / schema.MANIFEST_FILE)
    manifest = schema.read(root / schema.MANIFEST_FILE)
    version = schema.version_of(manifest, place)
    strict = strict and version[1] <= schema.MINOR
    schema.MANIFEST.check(manifest, place, strict=strict)
    layout = manifest.get("layout", "portable")
    if layout not in schema.LAYOUTS:
        raise InvalidPackage(f"{place / 'layout'} must be 'portable' or 'installed', not {layout!r}")
    is_portable = layout == "portable" and not ignore_layout
    resolver = PathResolver(root, is_portable, allow_external_paths and not is_portable)
    resolver.assets.update(find_assets(manifest, resolver))
    components = {
        name: read_component(name, value, place / "components" / name, resolver, strict)
        for name, value in manifest["components"].items()
    }
    return ParsedPackage(manifest, version, strict, resolver, components)


def real_root(folder: str | os.PathLike[str]) -> Path:
    name = os.fspath(folder)
    if not name or "\0" in name:
        raise InvalidPackage(f"{name!r} is not the path of a package")
    return Path(os.path.realpath(name))


def read_component(
    name: str, value: Any, place: JsonLocation, resolver: PathResolver, strict: bool
) -> PackageComponent:
    file, directory = None, resolver.root
    if isinstance(value, str):
        file = component_file(value, place, resolver)
        value, place, directory = schema.read(file), JsonLocation(file), file.parent
    body = schema.COMPONENT.check(value, place, strict=strict)
    variants = {
        name: read_variant(name, value, place / "variants" / name, resolver, directory, strict)
        for name, value in body["variants"].items()
    }
    return PackageComponent(name, body, file, directory, variants)


def component_file(reference: str, place: JsonLocation, resolver: PathResolver) -> Path:
    path = resolver.resolve(reference, place)
    return resolver.resolve(schema.COMPONENT_FILE, place, path) if os.path.isdir(path) else path


def read_variant(
    name: str, value: Any, place: JsonLocation, resolver: PathResolver, base: Path, strict: bool
) -> PackageVariant:
    body = schema.VARIANT.check(value, place, strict=strict)
    directory = variant_directory(name, body, place, resolver, base, must_exist="variant_directory" in body)
    executor_info, settings = {}, VariantSettings(place / "executor_info" / RUNTIME)
    for consumer, info in body.get("executor_info", {}).items():
        info_place = place / "executor_info" / consumer
        if isinstance(info, str):
            file = resolver.resolve(info, info_place, directory, must_exist=True)
            info, info_place = schema.read(file), JsonLocation(file)
        else:
            schema.expect(info, dict, info_place)
        executor_info[consumer] = info
        if consumer == RUNTIME:
            settings = VariantSettings.read(info, info_place, resolver, directory)
    return PackageVariant(name, body, directory, executor_info, settings, resolver)


def variant_directory(
    name: str,
    body: Json,
    place: JsonLocation,
    resolver: PathResolver,
    base: Path,
    *,
    must_exist: bool = False,
) -> Path:
    if "variant_directory" in body:
        name, place = body["variant_directory"], place / "variant_directory"
    return resolver.resolve(name, place, base, must_exist=must_exist)


def verify_assets_holding(path: Path, resolver: PathResolver) -> None:
    for uri in resolver.assets_holding(path):
        assets.verify_once(resolver.assets[uri], uri, resolver)


def find_assets(manifest: Json, resolver: PathResolver) -> dict[str, Path]:
    """Returns the folder of each shared asset by URI, from the assets folder and the manifest."""
    folder, place = resolver.root / ASSETS_FOLDER, JsonLocation(resolver.root / schema.MANIFEST_FILE)
    try:
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    except OSError as error:
        raise PackageError(f"cannot list {folder}: {error.strerror}") from error
    found = {}
    for name in names:
        uri = name.replace("-", ":")
        if ":" not in name and URI.fullmatch(uri) and os.path.isdir(folder / name):
            if resolver.is_portable and os.path.islink(folder / name):
                raise InvalidPackage(f"{folder / name} is a symbolic link, which a portable asset may not be")
            found[uri] = resolver.resolve(f"{ASSETS_FOLDER}/{name}", JsonLocation(f"{folder}: an asset"))
    for uri, reference in manifest.get("shared_assets", {}).items():
        entry = place / "shared_assets" / uri
        if not URI.fullmatch(uri):
            raise InvalidPackage(f"{entry} must be 'sha256:' and 64 lower-case hex digits")
        schema.expect(reference, str, entry)
        found[uri] = resolver.resolve(reference, entry)
    return found
