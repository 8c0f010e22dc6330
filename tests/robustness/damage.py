"""The ways in which a cache's file may be found."""

import os


def _folder(path):
    path.unlink()
    (path / "inside").mkdir(parents=True)


def _loop(path):
    """Unlike a mode of 0, this stops root too."""
    path.unlink()
    path.symlink_to(path.name)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "garbage": lambda path: path.write_bytes(b"\xfe" * path.stat().st_size),
    "other JSON": lambda path: path.write_text("[[1], 2, 3]"),
    "a folder": _folder,
    "unreadable": _loop,
}


def damage_all(folder, kind):
    """Lock files too."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    for path in files:
        DAMAGE[kind](path)
