"""Checks everything in a package that can be checked without a GPU."""

from collections.abc import Iterator
from pathlib import Path

from gpurt.api.compatibility import get_compatibility_info_from_model, verify_compiled_model
from gpurt.api.options import SessionOptions
from gpurt.api.package_variant import SelectedVariant
from gpurt.api.session import InferenceSession
from gpurt.ep.devices import CPU
from gpurt.package import assets, build_record, progress, schema
from gpurt.package.editor import StrPath
from gpurt.package.errors import UnusableVariant
from gpurt.package.reader import PackageVariant, ParsedPackage, read_package
from gpurt.package.schema import JsonLocation
from gpurt.package.selection import VariantSelection
from gpurt.providers import selection


def verify_package(
    package_root: StrPath, *, allow_external_paths: bool = False, progress: bool = False
) -> list[str]:
    """Rehashes every asset and payload, and loads each CPU variant. Returns a line for each check."""
    return list(_run_checks(read_package(package_root, allow_external_paths=allow_external_paths), progress))


def _run_checks(package: ParsedPackage, shown: bool) -> Iterator[str]:
    resolver = package.resolver
    for uri, folder in resolver.assets.items():
        _check_hash(package, folder, uri, shown)
        yield f"the asset {uri} matches its hash"
    for component in package.components.values():
        for variant in component.variants.values():
            title = f"the variant {variant.name!r} of {component.name!r}"
            with progress.step(f"Checking {title}", shown):
                outcome = _check_variant(variant)
            yield f"{title} {outcome}"
    place = JsonLocation(package.root / schema.MANIFEST_FILE, ("additional_metadata",))
    recorded = build_record.recorded_folders(package.manifest)
    folders = {resolver.resolve(name, place): uri for name, uri in recorded.items()}
    for component in package.components.values():
        directories = (variant.directory for variant in component.variants.values())
        for directory in filter(folders.__contains__, directories):
            _check_hash(package, directory, folders[directory], shown)
            yield f"the folder {directory.name} is as it was built"


def _check_hash(package: ParsedPackage, folder: Path, uri: str, shown: bool) -> None:
    total = assets.size_of(assets.files_in(folder, package.resolver))
    with progress.counting_bytes("Hashing", total, shown) as advance:
        assets.verify(folder, uri, package.resolver, advance)


def _check_variant(variant: PackageVariant) -> str:
    """Loads a variant or verifies its payloads, and returns what was found, in words."""
    if "ort" not in variant.executor_info and variant.executor_info:
        return "is for another runtime"
    model = variant.model_file()
    if variant.ep == CPU:
        choice = selection.by_name(CPU, {})
        assert choice is not None
        selected = SelectedVariant(variant, choice, VariantSelection(None, ()))
        InferenceSession(selected.merged_with(SessionOptions()))
        return "loads"
    payloads = verify_compiled_model(model)
    needs = get_compatibility_info_from_model(model, variant.ep or "")
    if needs and variant.compatibility_string not in ("", needs):
        raise UnusableVariant(
            f"{model} needs {needs!r}, but the package selects it by {variant.compatibility_string!r}"
        )
    return "has sound payloads" if payloads else "has a readable model"
