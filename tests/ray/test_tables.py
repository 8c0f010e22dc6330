"""Table formats keep stale rows in their files, so no part of one is read as plain Parquet."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpurt.ray import BatchError
from gpurt.ray.shards import split_into_shards
from gpurt.ray.source import parquet_files

MARKERS = {
    "_delta_log/00000000000000000000.json": "Delta",
    ".hoodie/hoodie.properties": "Hudi",
    "data/day=1/.hoodie_partition_metadata": "Hudi",
    "metadata/v2.metadata.json": "Iceberg",
    "metadata/00001-5f2f8166-244c-4eae-ac36-384ecdec81fc.gz.metadata.json": "Iceberg",
    "schema/schema-0": "Paimon",
    "_spark_metadata/0": "Spark",
    "data/day=1/ducklake-5f2f8166-244c-4eae-ac36-384ecdec81fc.parquet": "DuckLake",
}


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


@pytest.mark.parametrize(("marker", "kind"), MARKERS.items())
def test_no_way_into_a_table_is_taken(tmp_path, marker, kind):
    table = tmp_path / "lake/table"
    marker = touch(table / marker)
    file = marker if kind == "DuckLake" else touch(table / "data/day=1/a.parquet")
    (tmp_path / "folder-link").symlink_to(file.parent)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.parquet").symlink_to(file)
    for source in (table.parent, table, file.parent, file, tmp_path / "folder-link", tmp_path / "links"):
        with pytest.raises(BatchError, match=f"{kind}.*export the current rows"):
            parquet_files(source)


def test_an_iceberg_data_file_away_from_its_log_is_refused(tmp_path):
    rows, files = pa.table({"x": [1, 2]}), [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    pq.write_table(rows, files[0], store_schema=False)
    with pq.ParquetWriter(files[1], rows.schema, store_schema=False) as writer:
        writer.write_table(rows)
        writer.add_key_value_metadata({"iceberg.schema": '{"type": "struct"}'})
    assert split_into_shards(files[:1], batch_size=1, workers=1)[1] == 2
    with pytest.raises(BatchError, match=r"Iceberg.*export the current rows"):
        split_into_shards(files, batch_size=1, workers=1)


def test_other_metadata_and_a_table_next_door_are_no_obstacle(tmp_path):
    touch(tmp_path / "table/_delta_log/0.json")
    touch(tmp_path / "rows/metadata/images.metadata.json")
    file = touch(tmp_path / "rows/a.parquet")
    assert parquet_files(tmp_path / "rows") == [file]


def test_parquet_under_another_name_is_not_left_out_in_silence(tmp_path):
    file = touch(tmp_path / "a.parquet")
    (tmp_path / "000000_0").write_bytes(b"PAR1...")
    with pytest.warns(UserWarning, match="000000_0 holds Parquet"):
        assert parquet_files(tmp_path) == [file]
