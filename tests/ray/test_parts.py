"""All of a job but Ray: a worker is called directly."""

import contextlib
import functools
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpurt.ray import BadRow, BatchError, Predictor, columns, job, map_parquet
from gpurt.ray.shards import ShardWorker, split_into_shards
from tests.ray.support import TABLE, random_ids, write_embedder, write_rows
from tests.support import CPU, CUDA, parse_model


@pytest.fixture
def model(tmp_path):
    return write_embedder(tmp_path / "m.onnx")


@pytest.fixture
def run(model, monkeypatch):
    """`map_parquet` on one worker, which takes the shards out of order and each of them twice."""

    def results(work, workers, resources, *arguments):
        worker = ShardWorker(*arguments)
        for shard in work[1::2] + work[::2]:
            batch = {name: np.array([value]) for name, value in shard._asdict().items()}
            yield {name: values[0] for name, values in [worker(batch), worker(batch)][1].items()}

    monkeypatch.setattr(job, "_run_shards", results)
    monkeypatch.setattr(job, "_worker_resources", lambda *_, **__: (2, {}))
    monkeypatch.setattr(job.cluster, "connected", contextlib.nullcontext)
    return functools.partial(map_parquet, model, providers=[CPU], batch_size=7)


def predictor_for(declarations, body):
    return Predictor(parse_model(f"g {declarations} {{ {body} }}").SerializeToString(), providers=[CPU])


@pytest.mark.parametrize("target", ["out.parquet", "out"])
@pytest.mark.parametrize("lengths", [(4,), (1, 2, 5)])
def test_every_row_comes_out_once_and_in_order(run, tmp_path, target, lengths):
    ids = random_ids(300, lengths)
    (tmp_path / "in").mkdir()
    write_rows(tmp_path / "in/a.parquet", ids[:250], row_group_size=110)
    write_rows(tmp_path / "in/b.parquet", ids[250:])
    (tmp_path / "in/_SUCCESS.parquet").touch()
    assert run(tmp_path / "in", tmp_path / target) == {CPU: 300}
    table = pq.read_table(tmp_path / target)
    assert table.column_names == ["number", "ids", "tokens", "pooled"] and table["ids"].to_pylist() == ids
    assert table["tokens"].to_pylist() == [TABLE[row].tolist() for row in ids]
    assert table["pooled"].to_pylist() == [TABLE[row].max(0).tolist() for row in ids]
    assert {path.name for path in tmp_path.iterdir()} == {"in", "m.onnx", target}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [([1, 2, 3, 50], "Gather"), (None, "null"), ([1, None, 2, 3], "null"), ([2**40] * 4, "does not fit")],
)
def test_a_bad_row_fails_with_its_place(run, tmp_path, bad, cause):
    ids = random_ids(300)
    ids[234] = bad
    source = write_rows(tmp_path / "in.parquet", ids, row_group_size=100)
    with pytest.raises(BatchError, match=rf"in\.parquet, row 234 .*{cause}"):
        run(source, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"in.parquet", "m.onnx"}


def test_workers_that_load_different_models_end_the_job(run, model, tmp_path, monkeypatch):
    one_worker = job._run_shards

    def results(work, *arguments):
        yield from one_worker(work[:1], *arguments)
        retrained = onnx.load(model)
        retrained.graph.initializer[0].raw_data = (2 * TABLE).tobytes()
        onnx.save(retrained, model)
        yield from one_worker(work[1:], *arguments)

    monkeypatch.setattr(job, "_run_shards", results)
    with pytest.raises(BatchError, match="changed during the job"):
        run(write_rows(tmp_path / "in.parquet", random_ids(30)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", ["out.parquet", "out"])
def test_an_output_is_replaced_only_when_asked_and_whole(run, tmp_path, target):
    good, bad = write_rows(tmp_path / "good.pq", random_ids(9)), write_rows(tmp_path / "bad.pq", [[99]])
    run(good, tmp_path / target, outputs=["pooled"], keep=[])
    for source, options, cause in [(good, {}, "exists"), (bad, {"overwrite": True}, "row 0")]:
        with pytest.raises(BatchError, match=cause):
            run(source, tmp_path / target, **options)
        assert pq.read_table(tmp_path / target).column_names == ["pooled"]
    run(good, tmp_path / target, overwrite=True, outputs=["tokens"], keep=["number"])
    assert pq.read_table(tmp_path / target).column_names == ["number", "tokens"]


def test_mistakes_are_named(run, tmp_path):
    source = write_rows(tmp_path / "in.parquet", random_ids(9))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    for arguments, options, cause in [
        ((source, source), {"overwrite": True}, "is, or holds, the input"),
        ((source, tmp_path / "notes"), {"overwrite": True}, "did not write"),
        ((tmp_path / "m.onnx", tmp_path / "o"), {}, "not a Parquet file"),
        ((tmp_path / "notes", tmp_path / "o"), {}, "neither"),
        ((source, "s3://bucket/scored"), {}, "URL"),
        ((Path("s3://bucket/rows"), tmp_path / "o"), {}, "URL"),
        ((source, tmp_path / "o"), {"columns": {"ids": "words"}}, "no column 'words'"),
        ((source, tmp_path / "o"), {"outputs": ["logits"]}, "no output 'logits'"),
        ((source, tmp_path / "o"), {"keep": ["label"]}, "no column 'label'"),
    ]:
        with pytest.raises(BatchError, match=cause):
            run(*arguments, **options)


@pytest.mark.parametrize("keep", [None, ["_place", "number", "_place"]])
def test_columns_in_the_names_of_folders_are_kept(run, tmp_path, keep):
    places = ["a/b c", None, "x=y"] * 10
    table = pa.table({"number": range(30), "ids": random_ids(30), "_place": places})
    pq.write_to_dataset(table, tmp_path / "run=1/in", partition_cols=["_place"])
    run(tmp_path / "run=1/in", tmp_path / "out.parquet", keep=keep, outputs=["pooled"])
    result = pq.read_table(tmp_path / "out.parquet").sort_by("number")
    assert result["_place"].to_pylist() == places
    assert result.column_names == [*(["_place", "number"] if keep else table.column_names), "pooled"]


def test_linked_folders_are_read(run, tmp_path):
    for name in ("in", "elsewhere"):
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "a.parquet", random_ids(9))
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    assert run(tmp_path / "in", tmp_path / "out") == {CPU: 18}


@pytest.mark.parametrize(
    ("name", "link", "cause"),
    [
        ("latest", "day=1", "twice"),
        ("day=1/up", "..", "twice"),
        ("day=1/b.parquet", "gone", "cannot be read"),
        ("b.parquet", "day=1/a.parquet", "different columns"),
        ("_delta_log", "day=1", "Delta table"),
    ],
)
def test_a_folder_that_would_lose_or_repeat_rows_is_refused(run, tmp_path, name, link, cause):
    (tmp_path / "in/day=1").mkdir(parents=True)
    write_rows(tmp_path / "in/day=1/a.parquet", random_ids(9))
    (tmp_path / "in" / name).symlink_to(link)
    with pytest.raises(BatchError, match=cause):
        run(tmp_path / "in", tmp_path / "out")


def test_an_input_that_shrinks_under_the_job_leaves_no_output(run, tmp_path, monkeypatch):
    source, results = write_rows(tmp_path / "in.parquet", random_ids(7)), job._run_shards
    monkeypatch.setattr(job, "_run_shards", lambda *all: write_rows(source, random_ids(5)) and results(*all))
    with pytest.raises(BatchError, match="has 7 rows, but the workers read 5"):
        run(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_workers_take_gpus_where_they_are_wanted_and_present(monkeypatch):
    nodes = [
        {"Alive": True, "Resources": {"CPU": 5.0, "GPU": 2.0}},
        {"Alive": False, "Resources": {"GPU": 8.0}},
    ]
    monkeypatch.setitem(sys.modules, "ray", types.SimpleNamespace(nodes=lambda: nodes))
    assert (
        job._worker_resources(2, [])
        == job._worker_resources(2, [CUDA])
        == (2, {"num_gpus": 1, "num_cpus": 0})
    )
    assert job._worker_resources(1, [CPU]) == (5, {"num_cpus": 1})
    del nodes[0]["Resources"]["GPU"]
    assert job._worker_resources(2, [CUDA, CPU]) == (2, {"num_cpus": 2})
    with pytest.raises(BatchError, match="no GPU"):
        job._worker_resources(1, [CUDA])


def test_a_shard_that_keeps_killing_workers_ends_the_job(tmp_path):
    (shard,), _ = split_into_shards([write_rows(tmp_path / "in.parquet", random_ids(3))], 8, 1)
    for _ in range(4):
        with pytest.raises(SystemExit):
            ShardWorker(functools.partial(sys.exit, 1), tmp_path, tmp_path, 8, None).write_part(shard)
    with pytest.raises(BatchError, match="keep dying"):
        ShardWorker(pytest.fail, tmp_path, tmp_path, 8, None).write_part(shard)


def test_flat_lists_scalars_and_a_fixed_batch():
    predictor = predictor_for("(float[1, 2, 2] x, float[1, 1] k) => (float[1, 2, 2] y)", "y = Mul(x, k)")
    x = np.arange(12.0).reshape(3, 4)
    result = predictor({"x": columns.to_numpy(pa.array(x.tolist())), "k": np.full(3, 2)})
    assert result["y"].dtype == np.float32 and np.array_equal(result["y"], 2 * x.reshape(3, 2, 2))


def test_strings_and_arrow_tensors():
    predictor = predictor_for("(string[n] s) => (string[n] t)", "t = StringConcat(s, s)")
    joined = predictor({"s": columns.to_numpy(pa.array(["a", "né"]))})["t"]
    assert columns.to_arrow(joined, ["n"]).to_pylist() == ["aa", "néné"]
    images = np.arange(24.0).reshape(2, 3, 4)
    assert np.array_equal(columns.to_numpy(pa.FixedShapeTensorArray.from_numpy_ndarray(images)), images)


def test_rays_own_form_of_nested_lists():
    """It gives each level as an object array."""
    column = pa.array([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [7.0, 8.0]]]).to_numpy(zero_copy_only=False)
    predictor = predictor_for("(float[n, a, 2] x) => (float[n, a, 2] y)", "y = Neg(x)")
    assert np.array_equal(predictor({"x": column})["y"], -np.arange(1, 9).reshape(2, 2, 2))


def test_what_would_lose_data_is_refused():
    with pytest.raises(BadRow, match=r"row 1 .*does not fit"):
        predictor_for("(int64[n] x) => (int64[n] y)", "y = Neg(x)")({"x": np.array([1.0, 1.5])})
    halves = predictor_for("(float16[n] x) => (float16[n] y)", "y = Neg(x)")
    with pytest.raises(BadRow, match=r"row 2 .*does not fit"):
        halves({"x": np.array([0.1, np.inf, 1e6])})
    with pytest.raises(BatchError, match="would replace"):
        halves({"x": np.ones(2), "y": np.ones(2)})
    with pytest.raises(BatchError, match="for 2 rows"):
        predictor_for("(float[n] x) => (float[1] y)", "y = ReduceSum(x)")({"x": np.ones(2)})


TENSORS = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)


def through_parquet(column, tmp_path):
    pq.write_table(pa.table({"x": column}), tmp_path / "x.parquet")
    return columns.to_numpy(pq.read_table(tmp_path / "x.parquet")["x"].chunk(0))


@pytest.mark.parametrize("axes", [(1, 2, 3), (1, 3, 2), (3, 2, 1)])
def test_an_arrow_tensor_is_read_by_its_permutation(tmp_path, axes):
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=[axis - 1 for axis in axes])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(TENSORS.ravel(), 24))
    np.testing.assert_array_equal(through_parquet(column, tmp_path), TENSORS.transpose(0, *axes), strict=True)


def test_a_permutation_on_which_pyarrow_and_the_format_differ_is_refused(tmp_path):
    with pytest.raises(BatchError, match="ambiguous"):
        through_parquet(pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS.transpose(0, 2, 3, 1)), tmp_path)


@pytest.mark.parametrize("rows", [list(TENSORS), [TENSORS[0], TENSORS[1, :1]]], ids=["fixed", "ragged"])
def test_rays_own_tensors_keep_their_shapes(tmp_path, rows):
    from ray.data.extensions import ArrowTensorArray

    found = through_parquet(ArrowTensorArray.from_numpy(rows), tmp_path)
    assert [each.tolist() for each in found] == [each.tolist() for each in rows]


@pytest.mark.parametrize("target", ["out.parquet", "out"])
def test_pandas_finds_its_index_and_its_types_again(run, tmp_path, target):
    import pandas as pd

    large = pd.array([2**60 + 1, None] * 10, "Int64")
    frame = pd.DataFrame({"ids": random_ids(20), "large": large, "pooled": large})
    frame.index = pd.RangeIndex(100, 120, name="id")
    frame.to_parquet(tmp_path / "in.parquet")
    run(tmp_path / "in.parquet", tmp_path / target, keep=["large"])
    found = pd.read_parquet(tmp_path / target)
    pd.testing.assert_series_equal(found["large"], frame["large"])
    assert found["pooled"][100].tolist() == TABLE[frame["ids"][100]].max(0).tolist()
