"""Saves an edited package, in place or as a copy."""

import copy
import os
from pathlib import Path

from gpurt.package import assets, atomic_write, schema
from gpurt.package.edit_state import EditablePackage
from gpurt.package.errors import PackageError
from gpurt.package.references import ASSETS_FOLDER, SCHEME, asset_folder
from gpurt.package.schema import Json, JsonLocation


def commit_in_place(state: EditablePackage, dense: bool) -> Json:
    """Saves the edits atomically into the package's own folder, and returns the manifest written."""
    root = state.resolver.root
    manifest, files = _manifest_and_component_files(state, dense)
    changed = {
        name: path for name, path in files.items() if not _file_holds_json(path, state.components[name].body)
    }
    # Several files cannot be replaced in one step, so the manifest first switches to stand-ins for them.
    stand_ins = {
        name: path.with_name(f".{os.urandom(4).hex()}.{path.name}") for name, path in changed.items()
    }
    references = {name: _path_reference(path, root) for name, path in stand_ins.items()}
    interim = manifest | {"components": manifest["components"] | references}
    with atomic_write.drafting(root) as draft:
        for uri in state.new_assets:
            _copy_asset(state, uri, draft.tree)
        try:
            for name, path in stand_ins.items():
                atomic_write.replace_file(path, schema.encode(state.components[name].body))
            draft.publish(interim, _asset_folders(state.new_assets), _asset_folders(state.removed_assets))
            if changed:
                for name, path in changed.items():
                    atomic_write.replace_file(path, schema.encode(state.components[name].body))
                atomic_write.replace_file(root / schema.MANIFEST_FILE, schema.encode(manifest))
        finally:
            if stand_ins and not _file_holds_json(root / schema.MANIFEST_FILE, interim):
                for path in stand_ins.values():
                    path.unlink(missing_ok=True)
    return manifest


def commit_as(state: EditablePackage, destination: Path, dense: bool) -> Json:
    """Saves a copy with the assets and the variants inside the root, and returns its manifest."""
    root, resolver = state.resolver.root, state.resolver
    manifest, files = _manifest_and_component_files(state, dense)
    copies: dict[Path, Path] = {}
    for names in state.variant_names():
        directory = state.existing_directory_of(*names)
        if directory and directory.is_relative_to(root) and not resolver.assets_holding(directory):
            copies |= _files_under(_variant_directory_paths(state, *names), state, destination)
    with atomic_write.drafting(destination) as draft:
        if not atomic_write.is_vacant(destination):
            raise PackageError(f"{destination} is not empty, and is left as it is")
        for path, source in copies.items():
            target = draft.tree / path.relative_to(root)
            if source.is_dir():
                target.mkdir(parents=True, exist_ok=True)
            else:
                atomic_write.copy_file(source, target)
        for uri, folder in resolver.assets.items():
            if uri in state.new_assets or folder.is_dir():
                _copy_asset(state, uri, draft.tree)
                manifest.get("shared_assets", {}).pop(uri, None)
            else:
                manifest.setdefault("shared_assets", {})[uri] = _path_reference(folder, root)
        for name, path in files.items():
            if path.is_relative_to(root):
                target = draft.tree / path.relative_to(root)
                atomic_write.replace_file(target, schema.encode(state.components[name].body))
            manifest["components"][name] = _path_reference(path, root)
        draft.publish(manifest, [name for name in os.listdir(draft.tree) if name != schema.MANIFEST_FILE])
    return manifest


def _manifest_and_component_files(state: EditablePackage, dense: bool) -> tuple[Json, dict[str, Path]]:
    """Returns the manifest to write, and the file of each component that stays outside it."""
    manifest, files = copy.deepcopy(state.manifest), {}
    root = state.resolver.root
    for owner, component in state.components.items():
        if component.file and not dense:
            files[owner] = component.file
            continue
        manifest["components"][owner] = body = copy.deepcopy(component.body)
        for name, variant in body["variants"].items():
            directory = state.existing_directory_of(owner, name)
            moves_base = component.directory != root
            if directory and (moves_base or not directory.is_relative_to(root)):
                if not str(variant.get("variant_directory")).startswith(SCHEME):
                    variant["variant_directory"] = _path_reference(directory, root)
            elif moves_base and os.path.lexists(root / name):
                raise PackageError(
                    f"inlining {owner!r} would give its variant {name!r} the folder {root / name}"
                )
    return manifest, files


def _variant_directory_paths(state: EditablePackage, component: str, name: str) -> set[Path]:
    """Returns a variant's directory by its real path, and by any link through which it is named."""
    named = state.variant(component, name).get("variant_directory", name)
    written = state.component(component).directory / named
    paths = {Path(os.path.abspath(written)), state.directory_of(component, name)}
    return {path for path in paths if path.is_relative_to(state.resolver.root)}


def _files_under(folders: set[Path], state: EditablePackage, destination: Path) -> dict[Path, Path]:
    """Maps each file and folder below these to its real path, following links as a reader would."""
    resolver = state.resolver
    skipped = {destination, resolver.root / atomic_write.DRAFT, resolver.root / ASSETS_FOLDER}
    found: dict[Path, Path] = {}
    unlisted = list(folders)
    while unlisted:
        path = unlisted.pop()
        reference = str(path.relative_to(resolver.root))
        real = resolver.resolve(reference, JsonLocation(f"{resolver.root}: a file"))
        if real.is_file():
            found[path] = real
        elif real.is_dir() and path not in skipped:
            if any(found.get(parent) == real for parent in path.parents):
                raise PackageError(f"{path} is a link to a folder that holds it")
            found[path] = real
            unlisted += path.iterdir()
    return found


def _copy_asset(state: EditablePackage, uri: str, tree: Path) -> None:
    source, target = state.resolver.assets[uri], tree / asset_folder(uri)
    target.mkdir(parents=True)
    for name, path in assets.files_in(source, state.resolver).items():
        atomic_write.copy_file(path, target / name)
    if assets.hash_files(assets.files_in(target)) != uri:
        raise PackageError(f"{source} is damaged or was edited: it no longer hashes to {uri}")


def _asset_folders(uris: set[str]) -> list[str]:
    return sorted(map(asset_folder, uris))


def _file_holds_json(path: Path, body: Json) -> bool:
    return path.is_file() and path.read_bytes() == schema.encode(body)


def _path_reference(path: Path, root: Path) -> str:
    """Returns the path as a manifest writes it: relative if it is inside the root."""
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
