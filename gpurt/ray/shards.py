"""Splits Parquet files into shards, and turns each shard into a part of the output.

A part's name and content depend on its shard alone, so doing a shard twice does no harm.
"""

import itertools
import json
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpurt.dims import ceil_div
from gpurt.ray import columns
from gpurt.ray.errors import BadRow, BatchError
from gpurt.ray.predictor import Predictor
from gpurt.ray.source import hive_partition_columns
from gpurt.ray.table_formats import refuse_table_file

_SHARDS_PER_WORKER = 8  # so that they finish together
_MOST_SHARD_BYTES = 64 << 20
_MOST_ATTEMPTS = 4  # Ray would go on restarting the workers that a shard kills
# Their readers would trust these over the file's own schema, and see no outputs.
_WHOLE_ROW_SCHEMAS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")


class Shard(NamedTuple):
    """A run of consecutive batches within one Parquet row group."""

    number: int
    file: str
    row_group: int
    group_start: int  # the row of the file at which the group starts
    first_batch: int  # within the group
    batches: int


def split_into_shards(files: Sequence[Path], batch_size: int, workers: int) -> tuple[list[Shard], int]:
    """Returns the shards and the total rows. The batches are the same for any number of workers."""
    groups, schema = [], None
    for file in files:
        try:
            metadata = pq.read_metadata(file)
        except pa.ArrowException as error:
            raise BatchError(f"{file} is not a Parquet file: {error}") from None
        except OSError as error:
            raise BatchError(f"{file} cannot be read: {error}") from None
        refuse_table_file(file, metadata.metadata or {})
        own_schema = metadata.schema.to_arrow_schema()
        schema = schema or own_schema
        if not schema.equals(own_schema):
            raise BatchError(f"the columns of {file} differ from those of {files[0]}")
        start = 0
        for index, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
            groups.append((str(file), index, start, group.num_rows, group.total_byte_size))
            start += group.num_rows
    total = sum(rows for *_, rows, _ in groups)
    shards: list[Shard] = []
    for name, index, start, rows, nbytes in groups:
        most_rows = min(total // (workers * _SHARDS_PER_WORKER), rows * _MOST_SHARD_BYTES // max(nbytes, 1))
        size, batches = max(most_rows // batch_size, 1), ceil_div(rows, batch_size)
        for first in range(0, batches, size):
            shards.append(Shard(len(shards), name, index, start, first, min(size, batches - first)))
    return shards, total


def part_name(number: int) -> str:
    return f"part-{number:08}.parquet"


class ShardWorker:
    """A Ray actor that runs shards. It returns errors as results, to avoid Ray's retries."""

    def __init__(
        self,
        make_predictor: Callable[[], Predictor],
        source: Path,
        folder: Path,
        batch_size: int,
        keep: Sequence[str] | None,
    ) -> None:
        self._make_predictor, self._source, self._folder = make_predictor, source, folder
        self._batch_size = batch_size
        self._keep = None if keep is None else list(dict.fromkeys(keep))
        self._predictor: Predictor | None = None
        # Parquet cannot seek within a row group, so the next shard of one reads on from the last.
        self._position: tuple[str, int, int] = ("", 0, 0)
        self._reader: Iterator[pa.RecordBatch] = iter(())

    def __call__(self, shard: Mapping[str, Any]) -> dict[str, list[Any]]:
        try:
            rows = self.write_part(Shard(*(shard[field].tolist()[0] for field in Shard._fields)))
            assert self._predictor is not None
            session = self._predictor.session
            model = json.dumps(session.fingerprint())
        except Exception as error:
            return {"rows": [0], "provider": [""], "model": [""], "error": [str(error) or repr(error)]}
        return {"rows": [rows], "provider": session.get_providers()[:1], "model": [model], "error": [""]}

    def write_part(self, shard: Shard) -> int:
        """Runs the model on a shard, writes its Parquet part, and returns the number of rows."""
        start = shard.group_start + shard.first_batch * self._batch_size
        with (self._folder / f".attempts-{shard.number}").open("ab") as attempts:
            if attempts.tell() >= _MOST_ATTEMPTS:
                raise BatchError(f"workers keep dying on {shard.file} from row {start}; try a smaller batch")
            attempts.write(b".")
        predictor = self._predictor = self._predictor or self._make_predictor()
        done = []
        try:
            for batch in self._read_batches(shard, predictor):
                done.append(self._append_outputs(batch, predictor))
                start += len(batch)
        except BadRow as error:
            raise BatchError(f"{shard.file}, row {start + error.row} (from 0): {error.cause}") from None
        except (pa.ArrowException, OSError) as error:
            raise BatchError(f"{shard.file} cannot be read from row {start}: {error}") from None
        table, draft = pa.Table.from_batches(done), self._folder / f".{uuid.uuid4().hex}"
        outputs = [each.name for each in predictor.outputs]
        table = table.replace_schema_metadata(_output_metadata(table.schema.metadata or {}, outputs))
        # Floats seldom repeat, and a dictionary of them costs more than a small model does.
        words = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
        pq.write_table(table, draft, use_dictionary=words, write_statistics=words)
        draft.replace(self._folder / part_name(shard.number))
        return len(table)

    def _read_batches(self, shard: Shard, predictor: Predictor) -> Iterator[pa.RecordBatch]:
        file, group, position = self._position
        if (file, group) != (shard.file, shard.row_group) or position > shard.first_batch:
            self._reader, position = self._read_row_group(shard, predictor), 0
        skipped, self._position = shard.first_batch - position, ("", 0, 0)
        yield from itertools.islice(self._reader, skipped, skipped + shard.batches)
        self._position = (shard.file, shard.row_group, shard.first_batch + shard.batches)

    def _read_row_group(self, shard: Shard, predictor: Predictor) -> Iterator[pa.RecordBatch]:
        parquet = pq.ParquetFile(shard.file)
        stored, constants = parquet.schema_arrow.names, hive_partition_columns(Path(shard.file), self._source)
        constants = {name: value for name, value in constants.items() if name not in stored}
        present = [*stored, *constants]
        if missing := [name for name in self._keep or () if name not in present]:
            raise BatchError(f"no column {missing[0]!r} to keep; the columns are {present}")
        kept = present if self._keep is None else self._keep
        predictor.check_columns(present, kept)
        needed = [name for name in stored if name in kept or name in predictor.columns.values()]
        for batch in parquet.iter_batches(self._batch_size, [shard.row_group], needed, use_threads=False):
            for name, value in constants.items():
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            yield batch

    def _append_outputs(self, batch: pa.RecordBatch, predictor: Predictor) -> pa.RecordBatch:
        results = predictor.predict(
            {name: columns.to_numpy(batch[name]) for name in predictor.columns.values()}
        )
        batch = batch if self._keep is None else batch.select(self._keep)
        added = [columns.to_arrow(results[each.name], each.shape) for each in predictor.outputs]
        for name, column in zip(results, added, strict=True):
            batch = batch.append_column(name, column)
        return batch


def _output_metadata(metadata: Mapping[bytes, bytes], outputs: Collection[str]) -> dict[bytes, bytes]:
    """Returns the input's schema metadata, such as pandas' index, without what the outputs outdate."""
    kept = {key: value for key, value in metadata.items() if key not in _WHOLE_ROW_SCHEMAS}
    if b"pandas" in kept:  # an output may have the name of a column that is not kept
        frame = json.loads(kept[b"pandas"])
        frame["columns"] = [each for each in frame["columns"] if each["name"] not in outputs]
        kept[b"pandas"] = json.dumps(frame).encode()
    return kept
