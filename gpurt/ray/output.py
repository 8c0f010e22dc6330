"""A job's output appears whole or not at all, and replaces nothing unasked."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from gpurt.drafts import drafting
from gpurt.ray.errors import BatchError
from gpurt.ray.shards import part_name

_PART = re.compile(r"part-\d{8}\.parquet")


def check(output: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    """Raises if writing `output` would replace the input, or anything else without consent."""
    if any(output.resolve() in (each.resolve(), *each.resolve().parents) for each in inputs):
        raise BatchError(f"{output} is, or holds, the input")
    if not os.path.lexists(output):
        return
    if not overwrite:
        raise BatchError(f"{output} exists; pass --overwrite, or overwrite=True, to replace it")
    if output.is_dir() and not all(_PART.fullmatch(path.name) for path in output.iterdir()):
        raise BatchError(f"{output} holds files that a job did not write, so it is not replaced")


@contextlib.contextmanager
def writing(output: Path, parts: int, inputs: Sequence[Path], overwrite: bool) -> Iterator[Path]:
    """Yields a staging folder for the parts, which become `output` if the block succeeds."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with drafting(output) as draft:
        (folder := draft.root / "parts").mkdir()
        yield folder
        paths, finished = [folder / part_name(number) for number in range(parts)], draft.new / output.name
        if output.suffix == ".parquet":
            _concatenate_parts(paths, finished)
        else:  # by name, since a worker that was killed leaves a draft among them
            finished.mkdir()
            for path in paths:
                path.rename(finished / path.name)
        check(output, inputs, overwrite)  # much time has passed
        draft.publish(replaces_folders=True)


def _concatenate_parts(parts: Sequence[Path], path: Path) -> None:
    with pq.ParquetWriter(path, pq.read_schema(parts[0])) as writer:
        for part in parts:
            writer.write_table(pq.ParquetFile(part).read())
