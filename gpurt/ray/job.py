"""`map_parquet`: runs a model over Parquet files on a Ray cluster."""

import contextlib
import functools
import json
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

import gpurt
from gpurt.ray import cluster, output, shards
from gpurt.ray.errors import BatchError
from gpurt.ray.predictor import Predictor
from gpurt.ray.source import parquet_files
from gpurt.wrong_files import explain_missing

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def map_parquet(
    model: str | os.PathLike[str],
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    sess_options: gpurt.SessionOptions | None = None,
    providers: Sequence[Any] | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    columns: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    batch_size: int = 256,
    workers: int | None = None,
    address: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, int]:
    """Writes each row of `source` with the model's outputs, in order. Returns rows by provider."""
    if batch_size < 1 or (workers is not None and workers < 1):
        raise BatchError("the batch size and the number of workers must be at least 1")
    if not os.path.exists(model):
        raise gpurt.NoSuchFile(f"there is no model at {os.fspath(model)!r}. {explain_missing(Path(model))}")
    source, target = _local_path(source), _local_path(target)
    files = parquet_files(source)
    output.check(target, files, overwrite)
    _, total = shards.split_into_shards(files, batch_size, 1)  # so that a mistake shows before Ray starts
    if not total:
        raise BatchError(f"{source} has no rows")
    options = sess_options or gpurt.SessionOptions()
    sources = [gpurt.load_plugin(each).source for each in plugins]
    make_predictor = functools.partial(
        _make_predictor,
        None if os.getcwd() in map(os.path.abspath, sys.path) else os.getcwd(),
        Path(model).absolute(),
        options,
        providers,
        plugins=sources,
        columns=columns,
        outputs=outputs,
    )
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    counts: Counter[str] = Counter()
    loaded: dict[str, list[str]] = {}  # each worker loads the model for itself, and one may start much later
    with cluster.connected(address):
        most, resources = _worker_resources(options.intra_op_num_threads or 1, names)
        work, total = shards.split_into_shards(files, batch_size, workers or most)
        workers = min(workers or most, most, len(work))
        with (
            output.writing(target, len(work), files, overwrite) as folder,
            tqdm(total=total, unit=" rows", disable=None if progress else True) as bar,
            contextlib.closing(
                _run_shards(work, workers, resources, make_predictor, source, folder, batch_size, keep)
            ) as results,
        ):
            for result in results:
                if result["error"]:
                    raise BatchError(result["error"])
                fingerprint = json.loads(result["model"])
                if any(loaded.setdefault(part, found) != found for part, found in fingerprint.items()):
                    raise BatchError(f"{os.fspath(model)} changed during the job, or differs between nodes")
                counts[result["provider"]] += result["rows"]
                bar.update(result["rows"])
            if counts.total() != total:
                raise BatchError(f"{source} has {total:,} rows, but the workers read {counts.total():,}")
    return dict(counts)


def _make_predictor(unwanted_folder: str | None, *arguments: Any, **keywords: Any) -> Predictor:
    """Makes a worker's predictor. Ray puts the driver's folder on its path, where it could hide a plugin."""
    sys.path[:] = (each for each in sys.path if each != unwanted_folder)
    return Predictor(*arguments, **keywords)


def _local_path(given: str | os.PathLike[str]) -> Path:
    if re.match(r"\w{2,}:/", os.fspath(given)):  # a Path has dropped the second slash
        raise BatchError(f"{given} looks like a URL; a job takes only paths, so mount the storage first")
    return Path(given).absolute()


def _worker_resources(threads: int, providers: Sequence[str]) -> tuple[int, dict[str, int]]:
    """Returns how many workers fit in the cluster, and what each needs: a GPU if there are any."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus and providers != [_CPU]:
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    if providers == [_CUDA]:
        raise BatchError("CUDA alone was asked for, and the cluster has no GPU")
    if not (most := sum(int(node.get("CPU", 0)) // threads for node in nodes)):
        raise BatchError(f"no node of the cluster has {threads} CPUs")
    return most, {"num_cpus": threads}


def _run_shards(
    work: Sequence[shards.Shard], workers: int, resources: Mapping[str, int], *arguments: Any
) -> Generator[dict[str, Any], None, None]:
    """Runs the shards on a pool of Ray actors, and yields each shard's result."""
    import ray.data

    dataset = ray.data.from_items([shard._asdict() for shard in work], override_num_blocks=len(work))
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    dataset = dataset.map_batches(
        shards.ShardWorker,
        fn_constructor_args=arguments,
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=workers),
        **resources,
    )
    logger = logging.getLogger("ray.data")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield from dataset.iter_rows()
    except ray.exceptions.RayError as error:
        raise BatchError(f"a worker failed for good: {error}") from None
    finally:
        logger.setLevel(level)
