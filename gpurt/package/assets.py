"""Folders that are named by a hash of their contents."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from gpurt.caches import ASSETS, write_whole
from gpurt.package.errors import InvalidPackage, NotInPackage, UnusableVariant
from gpurt.package.references import SCHEME, Resolver

Advance: TypeAlias = Callable[[int], object]  # is told of each further count of bytes

CHUNK_BYTES = 1 << 20
_CLOCK_TICK = 0.02  # seconds; file times move in steps of up to half this
_found_sound: set[str] = set()  # serves where the cache folder cannot be written


def files_in(folder: Path, package: Resolver | None = None) -> dict[str, Path]:
    """By relative name, in the order of the hash. A link is refused, unless it is a package's cached file."""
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


def verify(folder: Path, uri: str, package: Resolver | None = None, advance: Advance | None = None) -> None:
    """Reads every file, and remembers the folder if it is sound."""
    state = _state(folder, uri, package)
    time.sleep(_CLOCK_TICK)  # so that a write from here on gives a later time than the one in `state`
    with _verifying(uri):
        files = files_in(folder, package)
        actual = hash_files(files, advance)
    if actual != uri:
        names = ", ".join(list(files)[:8]) or "no files"
        raise UnusableVariant(
            f"{folder} is damaged or was edited: its contents ({names}) hash to {actual}, and not to {uri}"
        )
    _found_sound.add(state)
    with contextlib.suppress(OSError):
        ASSETS.trim()
        write_whole(_record(folder), state.encode())


def verify_once(folder: Path, uri: str, package: Resolver | None = None) -> None:
    """Reads nothing if the folder was found sound before, by any process, and is unchanged since."""
    state = _state(folder, uri, package)
    with contextlib.suppress(OSError):
        if state in _found_sound or _record(folder).read_bytes() == state.encode():
            return
    verify(folder, uri, package)


def _state(folder: Path, uri: str, package: Resolver | None) -> str:
    """Changes whenever a file does. Unlike mtime, ctime cannot be set back."""
    with _verifying(uri):
        statuses = {name: path.stat() for name, path in files_in(folder, package).items()}
    files = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()]
    return _digest(folder, uri, files)


@contextlib.contextmanager
def _verifying(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, InvalidPackage) as error:
        raise UnusableVariant(f"cannot verify {uri}: {error}") from error


def _record(folder: Path) -> Path:
    return ASSETS.folder / _digest(folder)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
