"""gpurt's disk caches (kernels, converted models, tuning results), and the Hugging Face cache's layout."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from gpurt import drafts

_HEX = "[0-9a-f]"


class CacheEntry(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


@dataclass(frozen=True)
class DiskCache:
    """A size-limited cache folder. An entry is a file, or a folder written under `lock_for` it.

    Nothing that does not match `pattern` is ever removed.
    """

    name: str
    holds: str
    pattern: str  # of an entry's path
    limit: int  # in bytes

    @property
    def folder(self) -> Path:
        return cache_dir() / self.name

    def entries(self) -> list[CacheEntry]:
        """Lists the entries, the most recently used first."""
        entries = []
        for path in self.folder.glob(self.pattern):
            with contextlib.suppress(OSError):  # another process is removing it
                files = [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]
                entries.append(
                    CacheEntry(path.stat().st_mtime, sum(each.stat().st_size for each in files), path)
                )
        return sorted(entries, reverse=True)

    def trim(self) -> None:
        """Evicts the least recently used entries, down to the limit."""
        drafts.sweep(self.folder)
        total = 0
        for entry in self.entries():
            total += entry.nbytes
            if total > self.limit:
                with contextlib.suppress(OSError):
                    _remove_entry(entry.path)

    def clear(self) -> None:
        drafts.sweep(self.folder)
        for entry in self.entries():
            _remove_entry(entry.path)


KERNELS = DiskCache("kernels", "compiled kernels", f"sm_*/{_HEX * 64}", 2 * 10**9)
LLM = DiskCache("llm", "converted checkpoints", f"{_HEX * 20}-*[0-9]", 100 * 10**9)
ASSETS = DiskCache("assets", "verified package assets", _HEX * 64, 10**6)
TUNING = DiskCache("tuning", "tuning and self-test results", "sm_*.json", 10**7)
CACHES = (KERNELS, LLM, ASSETS, TUNING)


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def write_whole(path: Path, data: bytes) -> None:
    """Writes a file atomically, replacing whatever has that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafts.drafting(path) as draft:
        (draft.new / path.name).write_bytes(data)
        draft.publish(replaces_folders=True)


def lock_for(entry: Path) -> FileLock:
    """Returns the inter-process lock of a cache entry, first removing an unusable lock file."""
    path = Path(f"{entry}.lock")
    if os.path.lexists(path) and not (os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)):
        discard(path)
    return FileLock(path)


def discard(path: Path) -> None:
    """Removes a file or a folder, as far as it can."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_entry(entry: Path) -> None:
    if not entry.is_dir():
        entry.unlink(missing_ok=True)
        return
    # One that is being written stays. Moving it first means that nobody sees a part of it.
    with (
        contextlib.suppress(Timeout, FileNotFoundError),
        lock_for(entry).acquire(blocking=False),
        drafts.drafting(entry) as trash,
    ):
        entry.rename(trash.root / entry.name)


def cache_dir() -> Path:
    """The root of every gpurt cache. It may not exist yet, and it may not be writable."""
    named = os.environ.get("GPURT_CACHE_DIR")  # no shell expands a `~` in a Dockerfile or a unit file
    return Path(os.path.expanduser(named)) if named else user_cache_dir() / "gpurt"


def user_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def hub_blob_folders(folder: Path) -> tuple[Path, ...]:
    """Returns the blob folders that the files of a Hugging Face snapshot link into, or () elsewhere."""
    for parent in folder.parents:
        repository = parent.parent  # named like models--owner--name
        if parent.name == "snapshots" and "--" in repository.name:
            return repository / "blobs", repository.parent / "blobs"  # large files are shared by all
    return ()
