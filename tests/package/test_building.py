import os
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from tests.support import CPU, CUDA, assert_same, declare, import_onnxruntime, make_model, oracle_session
from tests.support.packages import X, addend_of, adder, contents, load, select, write_model, write_package

SIZE = 20_000  # so that a float32 weight counts as large when a model is read


def weights_everywhere():
    """In an initializer's raw bytes and typed field, in a Constant node, and in a nested graph."""
    a, b, c, d = np.random.default_rng(0).standard_normal((4, SIZE), np.float32)

    def branch(name, nodes, weights=()):
        return helper.make_graph(nodes, name, [], [declare(name, np.float32, [SIZE])], weights)

    nested = branch("inner", [helper.make_node("Neg", ["d"], ["inner"])], [numpy_helper.from_array(d, "d")])
    other = branch("other", [helper.make_node("Neg", ["x"], ["other"])])
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(c)),
        helper.make_node("If", ["flag"], ["e"], then_branch=nested, else_branch=other),
        helper.make_node("Sum", ["x", "a", "b", "c", "e"], ["sum"]),
        helper.make_node("Reshape", ["sum", "shape"], ["y"]),
    ]
    feeds = {"x": np.ones(SIZE, np.float32), "flag": np.array(True)}
    model = make_model(nodes, feeds, ["y"], {"a": a, "shape": np.array([2, -1])})
    model.graph.initializer.append(helper.make_tensor("b", onnx.TensorProto.FLOAT, [SIZE], b.tolist()))
    helper.set_model_props(model, {"owner": "us"})
    return model, feeds


def described(session):
    values = [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
    return values, session.get_modelmeta().custom_metadata_map["owner"]


@pytest.mark.sweep
@pytest.mark.sample
@pytest.mark.parametrize("is_external", [False, True], ids=["embedded", "external"])
def test_every_weight_is_stored_once(root, tmp_path, is_external):
    (model, feeds), source = weights_everywhere(), tmp_path / "source/model.onnx"
    expected = oracle_session(model).run(None, feeds)
    source.parent.mkdir()
    onnx.save(model, source, save_as_external_data=is_external, size_threshold=0, convert_attribute=True)
    presented = described(gpurt.InferenceSession(source, providers=[CPU]))
    gpurt.build_package(source, root, ["sm_90"])
    shutil.rmtree(source.parent)

    (weights,) = root.glob("shared_assets/*/*")
    assert weights.stat().st_size == 4 * 4 * SIZE
    for variant in ("cpu", "cuda"):
        assert next(root.glob(f"model/{variant}-{'?' * 12}/model.onnx")).stat().st_size < 2000
    for provider in (CPU, CUDA):
        session = gpurt.InferenceSession(root, providers=[provider])
        assert_same(session.run(None, feeds), expected)
        assert described(session) == presented
    assert_same(
        select(root, import_onnxruntime(), component="model").create_session().run(None, feeds), expected
    )
    compiled = b"".join(file.read_bytes() for file in root.glob("model/cuda-sm_90-*/*"))
    assert compiled and not any(
        weights.read_bytes()[at : at + 64] in compiled for at in range(0, 16 * SIZE, SIZE)
    )


def test_weights_are_streamed(root, tmp_path):
    weight = np.zeros(8 << 20, np.float32)
    model = make_model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": weight})
    onnx.save(model, tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        gpurt.build_package(tmp_path / "model.onnx", root)
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 4
    finally:
        tracemalloc.stop()


def test_components_and_sources_for_the_cpu(root, tmp_path):
    one, two = (write_model(tmp_path / f"{addend}.onnx", addend) for addend in (1, 2))
    gpurt.build_package({"a": gpurt.PackageSource(one, cpu=gpurt.PackageSource(two)), "b": one}, root)
    assert (load(root, component="a"), load(root, component="b")) == (2, 1)
    assert addend_of(gpurt.ModelPackageContext(root).select_component("a").create_session()) == 1
    assert len(os.listdir(root / "shared_assets")) == 2


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:.*better compiled again")
def test_the_nearer_architecture_wins_a_tie(root, tmp_path):
    gpurt.build_package(write_model(tmp_path / "model.onnx"), root, ["sm_80", "sm_100", "sm_86", "sm_80"])
    context, options = gpurt.ModelPackageContext(root), gpurt.SessionOptions()
    assert context.get_variant_names("model") == ["cuda-sm_100", "cuda-sm_86", "cuda-sm_80", "cuda", "cpu"]
    options.add_provider_for_devices([gpurt.get_virtual_device("sm_89")], {})
    selected = context.select_component("model", gpurt.ModelPackageOptions(options))
    assert selected.get_selected_variant_name() == "cuda-sm_86"
    with pytest.raises(gpurt.InvalidArgument, match="virtual"):
        selected.create_session()


def renamed(path):
    model = adder(1)
    model.graph.output[0].name = model.graph.node[0].output[0] = "z"
    onnx.save(model, path)
    return gpurt.PackageSource(path)


def truncated(path):
    write_model(path, weights_in=path.parent)
    os.truncate(path.with_name("weights.bin"), 100)
    return path


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        (lambda good, path: path, gpurt.NoSuchFile, "other.onnx"),
        (lambda good, path: __file__, gpurt.InvalidProtobuf, "test_building"),
        (lambda good, path: truncated(path), gpurt.Fail, "weights.bin .* is truncated"),
        (lambda good, path: {"../up": good}, gpurt.InvalidArgument, "cannot name a component"),
        (lambda good, path: gpurt.PackageSource(good, {"../up": good}), gpurt.InvalidArgument, "name a file"),
        (
            lambda good, path: gpurt.PackageSource(good, cpu=renamed(path)),
            gpurt.InvalidArgument,
            "output 'y'",
        ),
    ],
)
def test_a_refused_build_leaves_nothing(root, tmp_path, source, error, cause):
    good = write_model(tmp_path / "sources/good.onnx")
    with pytest.raises(error, match=cause):
        gpurt.build_package(source(good, good.with_name("other.onnx")), root)
    assert os.listdir(tmp_path) == ["sources"]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_no_package_is_never_overwritten(root, tmp_path, name):
    root.mkdir()
    (root / name).write_text('{"name": "a web application"}')
    model = write_model(tmp_path / "model.onnx")
    before = contents(tmp_path)
    for output in (root, model):
        with pytest.raises(gpurt.PackageError, match="is left as it is"):
            gpurt.build_package(model, output)
    assert contents(tmp_path) == before


def test_a_rebuild_deletes_only_what_the_last_build_wrote(root, tmp_path):
    gpurt.build_package({"model": write_model(tmp_path / "1.onnx", 1), "gone": tmp_path / "1.onnx"}, root)
    (old_variant,) = root.glob("model/cpu-*")
    mine = [root / "README.md", root / "model/notes.txt", old_variant / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    with pytest.warns(
        UserWarning, match=rf"holds README.md, model/{old_variant.name}/notes.txt, model/notes.txt, which"
    ):
        gpurt.build_package(write_model(tmp_path / "2.onnx", 2), root)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert load(root, component="model") == 2
    assert len(os.listdir(root / "shared_assets")) == 1 and not (root / "gone").exists()


def test_a_rebuild_keeps_an_old_folder_that_was_edited(root, tmp_path):
    gpurt.build_package(write_model(tmp_path / "1.onnx", 1), root)
    (weights,) = root.glob("shared_assets/*/*")
    weights.write_text("mine")
    with pytest.warns(UserWarning, match=weights.parent.name):
        gpurt.build_package(write_model(tmp_path / "2.onnx", 2), root)
    assert weights.read_text() == "mine"


def test_a_rebuild_that_could_not_load_is_refused(root, tmp_path):
    gpurt.build_package(model := write_model(tmp_path / "1.onnx", 1), root)
    (stranger := next(root.glob("shared_assets/*")) / ".DS_Store").write_text("mine")
    with pytest.raises(gpurt.PackageError, match="DS_Store would spoil"):
        gpurt.build_package(model, root)
    assert stranger.read_text() == "mine"


def test_a_rebuild_keeps_the_files_of_a_package_made_by_hand(root, tmp_path):
    write_package(root)
    with pytest.warns(UserWarning, match="also holds a, "):
        gpurt.build_package(root / "a/model.onnx", root)
    assert (root / "a/model.onnx").exists() and load(root, component="model") == 1


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("pattern", ["shared_assets/*/*", "model/cuda-sm_90-*/*.bin", "model/cpu-*/*"])
@pytest.mark.parametrize("damage", [flip_a_byte, os.unlink])
def test_verify_finds_damage_and_a_rebuild_mends_it(root, tmp_path, pattern, damage):
    model = write_model(tmp_path / "model.onnx")
    gpurt.build_package(model, root, ["sm_90"])
    (file,) = root.glob(pattern)
    damage(file)
    with pytest.raises((gpurt.Fail, gpurt.NoSuchFile, gpurt.InvalidGraph, gpurt.InvalidProtobuf)) as caught:
        gpurt.verify_package(root)
    assert file.parent.name in str(caught.value)
    gpurt.build_package(model, root, ["sm_90"])
    assert len(gpurt.verify_package(root)) == 7


def test_verify_finds_a_string_that_is_not_the_payloads(root, tmp_path):
    gpurt.build_package(write_model(tmp_path / "model.onnx"), root, ["sm_90"])
    manifest = root / "manifest.json"
    manifest.write_text(manifest.read_text().replace("arch=sm_90", "arch=sm_80"))
    with pytest.raises(gpurt.PackageError, match=r"needs .*sm_90.* selects it by .*sm_80"):
        gpurt.verify_package(root)
