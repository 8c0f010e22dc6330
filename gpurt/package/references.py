"""Turns the path references in a package into real paths, and keeps them inside it."""

import itertools
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath

from gpurt.caches import hub_blob_folders
from gpurt.package.errors import InvalidPackage, NotInPackage
from gpurt.package.schema import JsonLocation

SCHEME = "sha256:"
ASSETS_FOLDER = "shared_assets"
URI = re.compile(r"sha256:[0-9a-f]{64}")


def asset_folder(uri: str) -> str:
    """Returns an asset's folder, relative to the package's root."""
    return f"{ASSETS_FOLDER}/{uri.replace(':', '-')}"


@dataclass(frozen=True)
class PathResolver:
    """Resolves a package's relative paths and `sha256:` references, and refuses escapes from it."""

    root: Path  # a real path
    is_portable: bool = True
    allows_external: bool = False
    follows_links: bool = True
    assets: dict[str, Path] = field(default_factory=dict)

    def resolve(
        self, reference: str, place: JsonLocation, base: Path | None = None, *, must_exist: bool = False
    ) -> Path:
        """Returns the path for a reference, relative to the root or to `base`, a resolved path."""
        if not reference or "\0" in reference:
            raise InvalidPackage(f"{place} is {reference!r}, which is not a path")
        if reference.startswith(SCHEME):
            base, tail = self._split_asset_reference(reference, place)
        elif self.is_portable and _may_escape(reference):
            raise InvalidPackage(
                f"{place} is {reference!r}, but a portable package has no absolute path and no '..'"
            )
        else:
            base, tail = base or self.root, reference
        path = base / tail
        # A large package has thousands of paths, and following one from the top of the disk is slow.
        real = path if self.follows_links and _is_direct(base, tail) else self.follow(path)
        if not (self.allows_external or real.parts[: len(self.root.parts)] == self.root.parts):
            cure = "" if self.is_portable else "; if you trust the package, pass allow_external_paths"
            raise InvalidPackage(f"{place} is {reference!r}, which leaves the package for {real}{cure}")
        if must_exist and not os.path.exists(real):
            raise NotInPackage(f"{place} is {reference!r}, but {real} does not exist")
        return real if self.follows_links else Path(os.path.abspath(path))

    def resolve_for_caller(
        self, reference: str | os.PathLike[str], base: str | os.PathLike[str] | None, must_exist: bool
    ) -> Path:
        """Resolves a reference and a base that came through the public API."""
        place, folder = JsonLocation(f"{self.root}: the reference"), self.follow(Path(base)) if base else None
        return self.resolve(os.fspath(reference), place, folder, must_exist=must_exist)

    def follow(self, path: Path) -> Path:
        """Returns the real path. A file in a Hugging Face cache keeps its name, beside its neighbours."""
        real = Path(os.path.realpath(path))
        return Path(os.path.realpath(path.parent), path.name) if self.is_blob(real) else real

    def is_blob(self, real: Path) -> bool:
        """Returns whether a real path is a file in the blob store of the package's Hugging Face cache."""
        return any(map(real.is_relative_to, self._blob_folders)) and os.path.isfile(real)

    @cached_property
    def _blob_folders(self) -> tuple[Path, ...]:
        return hub_blob_folders(self.root)

    def assets_holding(self, path: Path) -> list[str]:
        return [uri for uri, folder in self.assets.items() if path.is_relative_to(folder)]

    def _split_asset_reference(self, reference: str, place: JsonLocation) -> tuple[Path, str]:
        uri, _, tail = reference.partition("/")
        if not URI.fullmatch(uri):
            raise InvalidPackage(
                f"{place} is {reference!r}, but 64 lower-case hex digits must follow {SCHEME}"
            )
        if _may_escape(tail):
            raise InvalidPackage(f"{place} is {reference!r}, which leaves its asset")
        if uri not in self.assets:
            raise NotInPackage(f"{place} names {uri}, but {self.root / asset_folder(uri)} does not exist")
        return self.assets[uri], tail


def _is_direct(base: Path, tail: str) -> bool:
    """Whether `tail` goes straight down from `base`, through no link."""
    steps = itertools.accumulate(tail.split("/"), os.path.join, initial=str(base))
    return not _may_escape(tail) and not any(map(os.path.islink, itertools.islice(steps, 1, None)))


def _may_escape(reference: str) -> bool:
    """Returns whether a path is absolute or holds `..`."""
    path = PurePath(reference)
    return bool(path.anchor) or ".." in path.parts
