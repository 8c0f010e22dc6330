"""Atomic updates of a package: it holds the old contents or the new, even if the writer is killed.

New files are written into a draft folder. A new package is then renamed into place whole. In an existing one,
new folders move in beside the old under names of their own, and replacing the manifest is the one step that
changes what a reader sees. A journal in the draft lists the folders to delete if that step does or does not
happen, so that the next writer can finish the cleanup.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from gpurt.drafts import sync
from gpurt.package import assets, schema
from gpurt.package.errors import PackageError
from gpurt.package.references import PathResolver
from gpurt.package.schema import Json, JsonLocation

DRAFT = ".gpurt-draft"
_JOURNAL = schema.ObjectSchema({"added": list, "retired": list}, required=("added", "retired"))


class PackageDraft:
    """A staging folder for a package's new files, with a journal for crash recovery."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.root = root
        self.tree = folder / "new"  # laid out like the root
        self._discarded = folder / "old"
        self._journal = folder / "journal.json"
        self._manifest = self.tree / schema.MANIFEST_FILE

    def publish(self, manifest: Json, added: Sequence[str] = (), retired: Sequence[str] = ()) -> None:
        """Moves the `added` folders in from `tree`, and replaces the manifest. `retired` ones go later.

        An added folder that the root has already must be meant to have the same contents.
        """
        self._manifest.write_bytes(schema.encode(manifest))
        for path in (*self.tree.rglob("*"), self.tree):
            sync(path)
        if not self.root.exists():
            self.tree.rename(self.root)
            return sync(self.root.parent)
        targets = {name: self._in_root(name) for name in added}
        fresh = [name for name, target in targets.items() if not target.exists()]
        replace_file(self._journal, schema.encode({"added": fresh, "retired": list(retired)}))
        for name, target in targets.items():
            if name in fresh:
                _move(self.tree / name, target)
            else:  # which mends it, if it was damaged
                for relative, file in assets.files_in(self.tree / name).items():
                    _move(file, self._in_root(f"{name}/{relative}"))
        _move(self._manifest, self.root / schema.MANIFEST_FILE)

    def clear(self) -> None:
        """Removes this draft's files, or those of a killed writer."""
        if self._journal.exists():
            journal = _JOURNAL.check(schema.read(self._journal), JsonLocation(self._journal), strict=True)
            for name in journal["added" if self._manifest.exists() else "retired"]:
                self._discard(self._in_root(str(name)))
            self._journal.unlink()
        for folder in (self.tree, self._discarded):
            if folder.exists():
                shutil.rmtree(folder)
        _temporary_path(self._journal).unlink(missing_ok=True)

    def _discard(self, path: Path) -> None:
        """Removes a folder by one rename, so that no half of an asset is ever in the package."""
        if path.exists():
            if self._discarded.exists():
                shutil.rmtree(self._discarded)
            self._discarded.mkdir()
            path.rename(self._discarded / path.name)
        for parent in path.relative_to(self.root).parents[:-1]:
            if (self.root / parent).is_dir() and not any((self.root / parent).iterdir()):
                (self.root / parent).rmdir()

    def _in_root(self, name: str) -> Path:
        resolver = PathResolver(self.root, follows_links=False)
        return resolver.resolve(name, JsonLocation(f"{self.root}: a folder"))


@contextlib.contextmanager
def drafting(root: Path) -> Iterator[PackageDraft]:
    """Locks a package and opens its draft: inside an existing folder, which may be a mount point."""
    beside = root.parent / f".{root.name}{DRAFT}"
    folder = root / DRAFT if root.exists() else beside
    if folder != beside and beside.is_dir() and not beside.is_symlink():  # from before there was a root
        with contextlib.suppress(OSError, Timeout), FileLock(beside / "lock").acquire(blocking=False):
            shutil.rmtree(beside)
    if root.exists() and not root.is_dir():
        raise PackageError(f"{root} is a file, and is left as it is; name a new folder")
    if folder.is_symlink():
        raise PackageError(f"{folder} is a symbolic link; remove it")
    folder.mkdir(parents=True, exist_ok=True)
    draft, lock, writer = PackageDraft(root, folder), FileLock(folder / "lock"), os.getpid()
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PackageError(f"another process is writing {root}") from None
    try:
        draft.clear()
        draft.tree.mkdir()
        yield draft
    finally:
        if os.getpid() == writer:  # a forked child that exits passes here too
            # The outcome is settled by now, and the next writer clears whatever this one cannot.
            with contextlib.suppress(OSError):
                draft.clear()
            lock.release()
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink(missing_ok=True)
                folder.rmdir()


def is_vacant(root: Path) -> bool:
    """Returns whether the folder is absent, or empty but for a draft."""
    return not root.exists() or all(name == DRAFT for name in os.listdir(root))


def replace_file(path: Path, data: bytes) -> None:
    """Writes a file atomically and durably."""
    partial = _temporary_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.unlink(missing_ok=True)  # it could be a link
        partial.write_bytes(data)
        sync(partial)
        _move(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    sync(target.parent)
