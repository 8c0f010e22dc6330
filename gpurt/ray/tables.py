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
    """Looks in every folder above the files, since the input may be a partition, or a link into a table."""
    paths = [path for file in files for path in (Path(os.path.abspath(file)), Path(os.path.realpath(file)))]
    for folder in sorted({above for parent in {path.parent for path in paths} for above in _up_from(parent)}):
        if kind := _table_at(folder):
            raise _refusal(folder, kind)
    for path in paths:
        if _DUCKLAKE_FILE.fullmatch(path.name):
            raise _refusal(path.parent, "a DuckLake table")


def refuse_table_file(file: Path, footer: Mapping[bytes, bytes]) -> None:
    """Iceberg's data files may lie far from its log. Its Java library, as in Spark and Flink, marks them."""
    if b"iceberg.schema" in footer:
        raise _refusal(file.parent, "an Iceberg table")


def _up_from(folder: Path) -> list[Path]:
    return [folder, *folder.parents]


def _table_at(folder: Path) -> str | None:
    for kind, names in _MARKERS.items():
        if any(os.path.exists(folder / name) for name in names):
            return kind
    metadata = folder / "metadata"
    if os.path.isdir(metadata) and any(_ICEBERG_METADATA.fullmatch(path.name) for path in metadata.glob("*")):
        return "an Iceberg table"
    return None


def _refusal(folder: Path, kind: str) -> BatchError:
    return BatchError(
        f"the input has files of {folder}, which is {kind}, so they may hold deleted, replaced or "
        "uncommitted rows; export the current rows to plain Parquet with a reader of that format"
    )
