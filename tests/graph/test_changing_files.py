"""Whatever happens to a model's files, a session keeps its results, or loading fails with a clear error."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from gpurt.graph import source_file, weight_overrides
from gpurt.graph.source_file import SourceFile
from tests.compiled.support import compiler_for
from tests.support import CPU, CUDA, assert_same, parse_model, session

TABLE = np.arange(40_000, dtype=np.float32).reshape(-1, 4)


def save(folder, table=TABLE, external=True):
    model = parse_model("g (int64[n] i) => (float[n, 4] y) { y = Gather(table, i) }")
    model.graph.initializer.append(numpy_helper.from_array(table, "table"))
    (folder / "weights.bin").unlink(missing_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights.bin")
    return folder / "model.onnx"


def compiled(source, mode):
    compiler = compiler_for(source)
    compiler.set_weightless_mode(mode)
    compiler.compile_to_file()
    return source.with_name("model_ctx.onnx")


def packaged(source):
    gpurt.build_package(source, source.with_name("package"))
    return source.with_name("package")


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\x7f" * path.stat().st_size)


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").replace(path)


CHANGES = [overwrite, lambda path: os.truncate(path, 1), replace, os.unlink]
CHANGE_NAMES = ["overwritten", "truncated", "replaced", "deleted"]
FORMS = {
    "one file": (CPU, lambda folder: save(folder, external=False)),
    "external data": (CPU, save),
    "external data on CUDA": (CUDA, save),
    "package": (CPU, lambda folder: packaged(save(folder))),
    "payload": (CUDA, lambda folder: compiled(save(folder), "none")),
    "weightless": (CUDA, lambda folder: compiled(save(folder), "external_only")),
    "weightless, in one file": (CUDA, lambda folder: compiled(save(folder, external=False), "all")),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_session_keeps_its_results(tmp_path, form):
    provider, write = FORMS[form]
    path = write(tmp_path)
    sessions = [session(path, provider) for _ in CHANGES]
    for count, change in enumerate(CHANGES):
        for file in [each for each in tmp_path.rglob("*") if each.is_file()]:
            change(file)
        rows = np.arange(4**count)  # a new plan for the sessions that have run, and a first run for one
        for each in sessions[: count + 1]:
            assert_same(each.run(None, {"i": rows}), [TABLE[rows]])


@pytest.mark.parametrize("change", CHANGES, ids=CHANGE_NAMES)
@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_a_change_while_loading_is_an_error(tmp_path, monkeypatch, name, change):
    path, read = save(tmp_path, external=name == "weights.bin"), SourceFile.read
    os.utime(tmp_path / name, (0, 0))  # some file systems have a coarse clock
    monkeypatch.setattr(SourceFile, "read", lambda *arguments: change(tmp_path / name) or read(*arguments))
    with pytest.raises(gpurt.Fail, match=f"{name} changed while the model was being read"):
        session(path, CPU)


def test_an_old_graph_never_meets_new_weights(tmp_path, monkeypatch):
    path = save(tmp_path)
    os.utime(path, (0, 0))
    monkeypatch.setattr(weight_overrides, "replace_weights", lambda *_: save(tmp_path, TABLE + 1))
    with pytest.raises(gpurt.Fail, match=r"model\.onnx changed"):
        session(path, CPU)


@pytest.mark.parametrize(("mode", "external"), [("external_only", True), ("all", True), ("all", False)])
def test_a_weightless_model_refuses_a_source_that_differs_in_one_element(tmp_path, mode, external):
    path, table = compiled(save(tmp_path, external=external), mode), TABLE.copy()
    table[5, 1] += 1
    save(tmp_path, table, external)
    with pytest.raises(gpurt.Fail, match="the weight 'table' is not the one"):
        session(path, CUDA)


def test_chunks_read_by_several_threads_land_in_their_places(tmp_path, monkeypatch):
    monkeypatch.setattr(source_file, "_CHUNK_BYTES", 1001)
    rows = np.arange(len(TABLE))
    assert_same(session(save(tmp_path), CPU).run(None, {"i": rows}), [TABLE])


@pytest.mark.parametrize(("config", "copies"), [({}, 1), ({"session.map_weight_files": "1"}, 0)])
def test_two_tensors_over_the_same_bytes_are_copied_at_most_once(tmp_path, config, copies):
    table = np.ones((1 << 19, 4), np.float32)
    model = onnx.load(save(tmp_path, table), load_external_data=False)
    model.graph.initializer.append(model.graph.initializer[0])
    model.graph.initializer[1].name = "tied"
    model.graph.node.append(helper.make_node("Gather", ["tied", "i"], ["z"]))
    model.graph.output.append(helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None))
    onnx.save(model, tmp_path / "tied.onnx")
    tracemalloc.start()
    try:
        results = session(tmp_path / "tied.onnx", CPU, config).run(None, {"i": np.array([7])})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(results, [table[:1], table[:1]])
    assert round(peak / table.nbytes) == copies
