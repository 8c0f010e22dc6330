"""The manifest's record of the folders that `build_package` wrote.

The manifest lists each with its hash, so that it can be verified, and so that the next build deletes only
what is provably the last one's.
"""

import os
from pathlib import Path

from gpurt.package import assets, atomic_write, progress, schema
from gpurt.package.errors import PackageError
from gpurt.package.references import PathResolver
from gpurt.package.schema import Json, JsonLocation

CONSUMER = "gpurt"  # the key of what gpurt adds to additional_metadata and to executor_info


def metadata_for(folders: dict[str, str]) -> Json:
    """Returns the `additional_metadata` that records these folders and their hashes."""
    return {CONSUMER: {"folders": folders}}


def recorded_folders(manifest: Json) -> dict[str, str]:
    """Returns the recorded folders, from each path relative to the root to its hash."""
    found = manifest.get("additional_metadata")
    for key in (CONSUMER, "folders"):
        found = found.get(key) if isinstance(found, dict) else None
    return {name: str(uri) for name, uri in found.items()} if isinstance(found, dict) else {}


def manifest_to_replace(root: Path) -> Json:
    """Returns the manifest at `root`, or {} if it is empty. Raises if it is not a package at all."""
    if atomic_write.is_vacant(root):
        return {}
    try:
        path = root / schema.MANIFEST_FILE
        return schema.MANIFEST.check(schema.read(path), JsonLocation(path), strict=False)
    except PackageError as error:
        raise PackageError(
            f"{root} is neither empty nor a package, and is left as it is: {error}. Name a new folder"
        ) from None


def is_intact(root: Path, name: str, uri: str) -> bool:
    """Returns whether a recorded folder still matches its hash."""
    try:
        assets.verify_once(PathResolver(root, follows_links=False).resolve(name, JsonLocation(root)), uri)
    except PackageError:
        return False
    return True


def unrelated_files(root: Path, written: list[Path]) -> list[str]:
    """Lists what `root` holds besides its manifest and these files and folders."""
    parents = {path.parent for path in written}
    found = (parent / name for parent in parents for name in os.listdir(root / parent))
    known = {*written, Path(schema.MANIFEST_FILE), Path(atomic_write.DRAFT)}
    return sorted(path.as_posix() for path in found if path not in known)


def require_no_additions(root: Path, tree: Path, name: str) -> None:
    """Raises if an asset that is being rewritten has an extra file, which would spoil its hash."""
    if (root / name).is_dir():
        for path in sorted((root / name).iterdir()):
            if not (tree / name / path.name).exists():
                raise PackageError(f"{path} would spoil the hash of its asset; move it, and build again")


def hash_folder(folder: Path, title: str, shown: bool) -> str:
    files = assets.files_in(folder)
    with progress.counting_bytes(title, assets.size_of(files), shown) as advance:
        return assets.hash_files(files, advance)
