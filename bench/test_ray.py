"""A Ray worker's throughput, beside a plain loop over arrays that are in memory already."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpurt
from gpurt.ray import map_parquet
from tests.support import CPU, zoo

ROWS, TOKENS, BATCH = 4096, 32, 32


def test_a_worker_keeps_up_with_a_plain_loop(tmp_path, capsys):
    ids = np.random.default_rng(0).integers(30_000, size=(ROWS, TOKENS))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    pq.write_table(pa.table({name: array.tolist() for name, array in feeds.items()}), tmp_path / "in.parquet")
    options = gpurt.SessionOptions()
    options.intra_op_num_threads = 1

    session, ends = gpurt.InferenceSession(zoo.minilm(), options, [CPU]), []
    for start in range(0, ROWS, BATCH):
        session.run(None, {name: array[start : start + BATCH] for name, array in feeds.items()})
        ends.append(time.perf_counter())
    plain = (ROWS - BATCH) / (ends[-1] - ends[0])

    began = time.time()
    job = {"sess_options": options, "providers": [CPU], "batch_size": BATCH, "workers": 1}
    map_parquet(zoo.minilm(), tmp_path / "in.parquet", tmp_path / "out", **job)
    whole = time.time() - began
    # Like the loop's, its rate leaves out the start: the first part holds the loading and the planning.
    parts = sorted(
        (path.stat().st_mtime, pq.read_metadata(path).num_rows) for path in (tmp_path / "out").iterdir()
    )
    worker = (ROWS - parts[0][1]) / (parts[-1][0] - parts[0][0])
    overhead = whole - ROWS / worker
    with capsys.disabled():
        print(f"\nrows/s: plain loop {plain:.0f}, worker {worker:.0f}; the job adds {overhead:.1f} s")
    assert worker >= 0.8 * plain
