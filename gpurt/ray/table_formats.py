"""Recognises table formats, in which a log says which Parquet files and rows are current."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpurt.ray.errors import BatchError

# What lies in a table's root folder, or for Hudi also in each partition's.
_MARKERS = {
    "a Delta table": ["_delta_log"],
    "a Hudi table": [".hoodie", ".hoodie_partition_metadata", ".hoodie_partition_metadata.parquet"],
    "a Paimon table": ["schema/schema-0"],
    "the sink of a Spark stream": ["_spark_metadata"],
}
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-.*|[\da-f-]{36})(\.gz)?\.metadata\.json(\.gz)?|snap-\d.*\.avro")
_DUCKLAKE_FILE = re.compile(r"ducklake-[\da-f-]{36}(-delete)?\.parquet")  # its log is a database elsewhere


def refuse_tables(files: Sequence[Path]) -> None:
    """Raises if any file lies in a Delta, Iceberg or similar table, at any depth or through a link."""
    paths = [path for file in files for path in (Path(os.path.abspath(file)), Path(os.path.realpath(file)))]
    parents = {path.parent for path in paths}
    for folder in sorted({above for parent in parents for above in (parent, *parent.parents)}):
        if kind := _table_format_at(folder):
            raise _table_error(folder, kind)
    for path in paths:
        if _DUCKLAKE_FILE.fullmatch(path.name):
            raise _table_error(path.parent, "a DuckLake table")


def refuse_table_file(file: Path, footer: Mapping[bytes, bytes]) -> None:
    """Raises if a Parquet footer has Iceberg's mark. Such files may lie far from their table's log."""
    if b"iceberg.schema" in footer:
        raise _table_error(file.parent, "an Iceberg table")


def _table_format_at(folder: Path) -> str | None:
    for kind, names in _MARKERS.items():
        if any(os.path.exists(folder / name) for name in names):
            return kind
    metadata = folder / "metadata"
    if os.path.isdir(metadata) and any(_ICEBERG_METADATA.fullmatch(path.name) for path in metadata.glob("*")):
        return "an Iceberg table"
    return None


def _table_error(folder: Path, kind: str) -> BatchError:
    return BatchError(
        f"the input has files of {folder}, which is {kind}, so they may hold deleted, replaced or "
        "uncommitted rows; export the current rows to plain Parquet with a reader of that format"
    )
