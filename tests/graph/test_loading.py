import gc
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from gpurt import errors
from tests.support import CPU, assert_same, make_model, parse_model, run, session

TABLE = np.arange(40_000, dtype=np.float32).reshape(-1, 4)
FEEDS = {"i": np.array([1, -1])}


def lookup(table=TABLE):
    return make_model([helper.make_node("Gather", ["table", "i"], ["y"])], FEEDS, ["y"], {"table": table})


def with_external_table(folder, location="weights.bin", offset=0, shape=TABLE.shape):
    """Writes the model alone."""
    model = lookup()
    table = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(table, str(location), offset, 4 * int(np.prod(shape)))
    table.ClearField("raw_data")
    table.dims[:] = shape
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_looks_up(source, provider=CPU, config=None):
    assert_same(session(source, provider, config).run(None, FEEDS), [TABLE[[1, -1]]])


def test_a_path_a_string_and_bytes(tmp_path, provider):
    path = tmp_path / "modèle 1.onnx"
    onnx.save(lookup(), path)
    for source in (path, str(path), path.read_bytes()):
        assert_looks_up(source, provider)


def test_a_session_outlives_its_model_file(tmp_path):
    onnx.save(lookup(), tmp_path / "model.onnx")
    ours = session(tmp_path / "model.onnx", CPU)
    (tmp_path / "model.onnx").write_bytes(b"")
    assert_same(ours.run(None, FEEDS), [TABLE[[1, -1]]])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_are_freed_with_the_session_without_the_collector(provider, dtype):
    feeds, weights = {"x": np.ones((1, 2048), dtype)}, {"w": np.ones((2048, 1024), dtype)}
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], feeds, ["y"], weights)
    run(model, feeds, provider)
    gc.disable()
    tracemalloc.start()
    try:
        run(model, feeds, provider)
        assert tracemalloc.get_traced_memory()[0] < weights["w"].nbytes / 4
    finally:
        tracemalloc.stop()
        gc.enable()


def test_embedded_weights_are_held_once(tmp_path):
    onnx.save(lookup(np.ones((1 << 20, 4), np.float32)), tmp_path / "model.onnx")
    tracemalloc.start()
    run(tmp_path / "model.onnx", FEEDS, CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * (16 << 20)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.bool_])
def test_large_weights_of_narrow_types(dtype):
    table = (np.arange(200_001) % 7).astype(dtype)
    assert_same(run(lookup(table), FEEDS, CPU), [table[[1, -1]]])


@pytest.mark.parametrize("offset", [0, 3, 2**31 + 64])
def test_external_weights(tmp_path, provider, offset):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek(offset)
        file.write(TABLE.tobytes())
    assert_looks_up(with_external_table(tmp_path, offset=offset), provider)


def test_one_weight_past_two_gigabytes(tmp_path):
    shape = (2**27 + 8, 4)
    table = np.memmap(tmp_path / "weights.bin", np.float32, "w+", shape=shape)
    table[[1, -1]] = TABLE[[1, -1]]
    table.flush()
    assert_looks_up(with_external_table(tmp_path, shape=shape))


def test_links_into_a_hub_cache(tmp_path):
    blob = with_external_table(tmp_path / "blobs")
    (blob.parent / "0123").write_bytes(TABLE.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/model.onnx")
    (tmp_path / "snapshot/weights.bin").symlink_to("../blobs/0123")
    assert_looks_up(tmp_path / "snapshot/model.onnx")


def test_bytes_need_the_folder_of_their_weights(tmp_path):
    model = with_external_table(tmp_path).read_bytes()
    (tmp_path / "weights.bin").write_bytes(TABLE.tobytes())
    key = "session.model_external_initializers_file_folder_path"
    with pytest.raises(errors.Fail, match=key):
        session(model, CPU)
    assert_looks_up(model, config={key: str(tmp_path)})


@pytest.mark.parametrize("location", ["../outside.bin", "{root}/outside.bin", "link.bin"])
def test_weights_stay_inside_the_models_folder(tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(TABLE.tobytes())
    path = with_external_table(tmp_path / "model", location.format(root=tmp_path))
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(errors.Fail, match=r"outside the model's folder|not a relative path"):
        session(path, CPU)


def test_missing_and_truncated_weights(tmp_path):
    path = with_external_table(tmp_path)
    with pytest.raises(errors.NoSuchFile, match=r"weights\.bin"):
        session(path, CPU)
    (tmp_path / "weights.bin").write_bytes(TABLE.tobytes()[:-1])
    with pytest.raises(errors.Fail, match=r"weights\.bin .*truncated"):
        session(path, CPU)


def test_a_missing_model(tmp_path):
    with pytest.raises(errors.NoSuchFile, match=r"absent\.onnx"):
        session(tmp_path / "absent.onnx", CPU)
    with pytest.raises(errors.InvalidProtobuf, match="folder"):
        session(tmp_path, CPU)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1\n",
        b"PK\x03\x04" + bytes(99),
        b"\x80\x02pickle",
        b"<html>",
    ],
)
def test_a_foreign_file(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(errors.InvalidProtobuf, match=r"model\.onnx is not an ONNX model"):
        session(tmp_path / "model.onnx", CPU)


def test_a_model_cut_anywhere_is_refused():
    data = lookup().SerializeToString()
    graph_end = data.rindex(b"\x42\x04\x0a\x00")  # the opset imports follow the graph
    for length in (*range(200), len(data) // 2, *range(graph_end - 80, graph_end + 1)):
        with pytest.raises((errors.InvalidProtobuf, errors.InvalidGraph)):
            session(data[:length], CPU)


def test_a_damaged_model_raises_only_gpurts_errors():
    model = parse_model("""g (float[2, 4] x) => (float[4, 2] y) <float[4] w = {1, 2, 3, 4}> {
        a = Mul(x, w)  b = Softmax<axis=1>(a)  y = Transpose<perm=[1, 0]>(b)
    }""")
    known = tuple(each for each in vars(errors).values() if isinstance(each, type))
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        data = bytearray(model.SerializeToString())
        data[rng.integers(len(data))] = rng.integers(256)
        try:
            session(bytes(data), CPU).run(None, {"x": TABLE[:2]})
        except known:
            refused += 1
    assert refused > 750


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("y = Frobnicate(x)", errors.InvalidGraph, "Frobnicate is not a known operator"),
        ("y = some.domain.Thing(x)", errors.Fail, "some.domain::Thing"),
        (
            "y = com.microsoft.SimplifiedLayerNormalization(x, x)",
            errors.NotImplemented,
            "com.microsoft::Simplified",
        ),
        (
            "y = com.microsoft.SampleOp(x)",
            errors.NotImplemented,
            "does not implement com.microsoft::SampleOp",
        ),
        ("y = Relu<alpha=1.0>(x)", errors.InvalidGraph, "no attribute 'alpha'"),
        ("y = Softmax<axis=1.5>(x)", errors.InvalidGraph, "'axis' must be"),
        ("y = ReduceSum<keepdims=2>(x)", errors.InvalidGraph, "'keepdims' must be 0 or 1"),
        ("y = Concat(x, x)", errors.InvalidGraph, "'axis' is required"),
        ("y = Add(x)", errors.InvalidGraph, "input 1"),
        ("y = Add(x, ghost)", errors.InvalidGraph, "'ghost'"),
        ("a = Add(x, y)  y = Relu(a)", errors.InvalidGraph, "cycle"),
    ],
)
def test_bad_graphs_are_refused_on_loading(provider, body, error, cause):
    with pytest.raises(error, match=cause):
        session(parse_model(f"g (float[2, 2] x) => (float[2, 2] y) {{ {body} }}"), provider)


def test_unused_imports_unsorted_nodes_and_functions(provider):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "local": 1, "never.used": 9]>
        g (float[2] x) => (float[2] y) { y = local.Twice(a)  a = local.Twice(x) }
        <domain: "local", opset_import: ["": 21]>
        Twice (p) => (q) { two = Constant<value_float=2.0>()  q = Mul(p, two) }""")
    assert_same(run(model, {"x": np.float32([1, 2])}, provider), [np.float32([4, 8])])


def test_sparse_constants(provider):
    values, indices = (
        numpy_helper.from_array(np.float32([5, 7]), "w"),
        numpy_helper.from_array(np.array([1, 2])),
    )
    sparse = helper.make_sparse_tensor(values, indices, [2, 2])
    nodes = [
        helper.make_node("Constant", [], ["c"], sparse_value=sparse),
        helper.make_node("Add", ["c", "w"], ["y"]),
    ]
    model = make_model(nodes, {}, ["y"])
    model.graph.sparse_initializer.append(sparse)
    assert_same(run(model, {}, provider), [np.float32([[0, 10], [14, 0]])])


def test_names_never_become_code(provider):
    name = '*/ {0} }; "\n#error %s'
    nodes = [helper.make_node("Div", [name, name + "2"], [name + "3"], name=name)]
    feeds = {name: np.array([6]), name + "2": np.array([3])}
    ours = session(make_model(nodes, feeds, [name + "3"]), provider)
    assert_same(ours.run(None, feeds), [np.array([2])])
    with pytest.raises(gpurt.InvalidArgument, match="divided by zero"):
        ours.run(None, feeds | {name + "2": np.array([0])})
