"""Atomic writes of several files at once, which survive the writer failing or being killed.

A draft is a hidden folder beside its targets, whose writer holds a lock on it. The system frees that lock
when the process dies, which tells the next writer in the same folder to finish the job and clear it away.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_MARK = "-gpurt-draft-"
_LOCKS = f".*{_MARK}{'[0-9a-f]' * 32}.lock"


class FileDraft:
    """A hidden staging folder whose files replace their targets all together, or not at all."""

    def __init__(self, root: Path) -> None:
        self.root = root  # scratch files may go here
        self.new = root / "new"  # what `publish` puts in place
        self._old, self._ready = root / "old", root / "ready"
        self._lock = FileLock(f"{root}.lock")

    def publish(self, *, replaces_folders: bool = False) -> None:
        """Moves the staged files into place, so that the folder never holds a mix of old and new."""
        for path in self.new.rglob("*"):
            sync(path)
        targets = [self.root.parent / name for name in os.listdir(self.new)]
        folders = [path for path in targets if path.is_dir()]
        for path in targets:
            if path.exists() and not (path.is_file() or replaces_folders):
                raise FileExistsError(f"{path} is a {'folder' if path.is_dir() else 'device or a pipe'}")
        if len(targets) == 1 and not folders and (self.new / targets[0].name).is_file():
            (self.new / targets[0].name).replace(targets[0])
            return
        self._old.mkdir()
        for path in filter(os.path.lexists, targets):
            path.rename(self._old / path.name)
        self.new.rename(self._ready)  # the one step that decides between the old files and the new
        self._complete_or_roll_back()

    def _complete_or_roll_back(self) -> None:
        """Finishes an interrupted `publish`, or undoes it. It overwrites nothing."""
        source = self._ready if self._ready.exists() else self._old
        if source.is_dir() and not (source.is_symlink() or self.root.is_symlink()):
            for name in os.listdir(source):
                if not os.path.lexists(self.root.parent / name):
                    (source / name).rename(self.root.parent / name)

    def _clear(self) -> None:
        """Settles any interrupted `publish`, and deletes the staging folder and its lock."""
        self._complete_or_roll_back()
        if self._old.exists():  # first, or a kill from here on could bring back a part of it
            shutil.rmtree(self._old)
        if self.root.exists():
            shutil.rmtree(self.root)
        os.unlink(self._lock.lock_file)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[FileDraft]:
    """Opens a staging folder for `target` and its siblings. Anything unpublished is deleted at the end."""
    folder = target.absolute().parent
    sweep(folder)
    draft = FileDraft(folder / f".{target.name[:40]}{_MARK}{uuid.uuid4().hex}")
    try:
        Path(draft._lock.lock_file).touch()  # the lock would make a missing folder, or keep on trying
    except OSError as error:
        cure = "choose a folder that exists and can be written"
        raise type(error)(f"cannot write {target} ({error.strerror}); {cure}") from None
    writer = os.getpid()
    with draft._lock:
        try:
            draft.root.mkdir(0o700)
            draft.new.mkdir()
            yield draft
        finally:
            if os.getpid() == writer:  # a forked child that exits passes here too
                with contextlib.suppress(OSError):  # the next writer will try again
                    draft._clear()


def sweep(folder: Path) -> None:
    """Deletes the staging folders of writers that have died."""
    for lock in folder.glob(_LOCKS):
        draft = FileDraft(lock.with_suffix(""))
        with contextlib.suppress(OSError, Timeout), draft._lock.acquire(blocking=False):
            draft._clear()


def sync(path: Path) -> None:
    """Flushes a file or folder to disk, so that a power cut leaves no finished name on partial data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
