"""Finds a job's input. Whatever would lose or repeat rows without a word is refused."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

from gpurt.ray.errors import BatchError
from gpurt.ray.table_formats import refuse_tables

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def parquet_files(source: Path) -> list[Path]:
    if source.is_file():
        refuse_tables([source])
        return [source]
    found = list(_files_below(source)) if source.is_dir() else []
    files = sorted(path for path in found if path.suffix.lower() in (".parquet", ".pq"))
    if missed := next(filter(_starts_as_parquet, sorted({*found} - {*files})), None):
        warnings.warn(
            f"{missed} holds Parquet, and is left out; name it *.parquet to have it read", stacklevel=1
        )
    if not files:
        raise BatchError(f"{source} is neither a Parquet file nor a folder that holds some")
    refuse_tables(files)
    for file in files:
        if list(hive_partition_columns(file, source)) != list(hive_partition_columns(files[0], source)):
            raise BatchError(f"{file} and {files[0]} are partitioned by different columns")
    return files


def hive_partition_columns(file: Path, source: Path) -> dict[str, str | None]:
    """Returns the columns that are stored only in folders' names, such as `year=2024`."""
    pairs = (name.split("=", 1) for name in file.relative_to(source).parent.parts if "=" in name)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def _files_below(source: Path) -> Iterator[Path]:
    """Yields the files in a tree, without other tools' `.` and `_` bookkeeping."""
    seen: dict[Path, str] = {}
    for folder, folders, names in os.walk(source, onerror=_raise_listing_error, followlinks=True):
        if (first := seen.setdefault(Path(folder).resolve(), folder)) != folder:
            raise BatchError(f"{folder} and {first} are one folder, whose rows would come out twice")
        folders[:] = [name for name in folders if name[0] not in "._" or (name[0] == "_" and "=" in name)]
        yield from (Path(folder, name) for name in names if name[0] not in "._")


def _starts_as_parquet(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _raise_listing_error(error: OSError) -> NoReturn:
    raise BatchError(f"the input cannot be listed: {error}")
