"""Shared assets: a package's folders that are named by a hash of their contents."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from gpurt.caches import ASSETS, write_whole
from gpurt.package.errors import InvalidPackage, NotInPackage, UnusableVariant
from gpurt.package.references import SCHEME, PathResolver

Advance: TypeAlias = Callable[[int], object]  # is told of each further count of bytes

CHUNK_BYTES = 1 << 20
_CLOCK_TICK = 0.02  # seconds; file times move in steps of up to half this
_verified: set[str] = set()  # serves where the cache folder cannot be written


def files_in(folder: Path, package: PathResolver | None = None) -> dict[str, Path]:
    """Lists a folder's files by relative name, in hash order. Only links to Hub blobs are allowed."""
    if not os.path.isdir(folder):
        raise NotInPackage(f"{folder} is not a folder")
    found, unlisted = {}, [folder]
    while unlisted:
        for path in unlisted.pop().iterdir():
            if path.is_symlink() and not (package and package.is_blob(Path(os.path.realpath(path)))):
                raise InvalidPackage(f"{path} is a symbolic link, which an asset may not hold")
            if path.is_file():
                found[path.relative_to(folder).as_posix()] = path
            elif path.is_dir() and not path.is_symlink():
                unlisted.append(path)
            else:
                raise InvalidPackage(f"{path} is not a regular file")
    return {name: found[name] for name in sorted(found, key=os.fsencode)}


def size_of(files: dict[str, Path]) -> int:
    return sum(path.stat().st_size for path in files.values())


def hash_files(files: dict[str, Path], advance: Advance | None = None) -> str:
    """Returns the `sha256:` URI of an asset that holds these files."""
    listing = hashlib.sha256()
    for name, path in files.items():
        contents = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                contents.update(chunk)
                if advance:
                    advance(len(chunk))
        listing.update(os.fsencode(f"{contents.hexdigest()}  {name}\n"))
    return SCHEME + listing.hexdigest()


def verify(
    folder: Path, uri: str, package: PathResolver | None = None, advance: Advance | None = None
) -> None:
    """Hashes a folder, raises unless it matches `uri`, and caches the success."""
    state = _version_stamp(folder, uri, package)
    time.sleep(_CLOCK_TICK)  # so that a write from here on gives a later time than the one in `state`
    with _reporting_as_unverifiable(uri):
        files = files_in(folder, package)
        actual = hash_files(files, advance)
    if actual != uri:
        names = ", ".join(list(files)[:8]) or "no files"
        raise UnusableVariant(
            f"{folder} is damaged or was edited: its contents ({names}) hash to {actual}, and not to {uri}"
        )
    _verified.add(state)
    with contextlib.suppress(OSError):
        ASSETS.trim()
        write_whole(_cache_entry_for(folder), state.encode())


def verify_once(folder: Path, uri: str, package: PathResolver | None = None) -> None:
    """Verifies a folder, unless any process has done so and it is unchanged since."""
    state = _version_stamp(folder, uri, package)
    with contextlib.suppress(OSError):
        if state in _verified or _cache_entry_for(folder).read_bytes() == state.encode():
            return
    verify(folder, uri, package)


def _version_stamp(folder: Path, uri: str, package: PathResolver | None) -> str:
    """Returns a digest that changes whenever a file does. Unlike mtime, ctime cannot be set back."""
    with _reporting_as_unverifiable(uri):
        statuses = {name: path.stat() for name, path in files_in(folder, package).items()}
    files = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()]
    return _digest(folder, uri, files)


@contextlib.contextmanager
def _reporting_as_unverifiable(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, InvalidPackage) as error:
        raise UnusableVariant(f"cannot verify {uri}: {error}") from error


def _cache_entry_for(folder: Path) -> Path:
    return ASSETS.folder / _digest(folder)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
