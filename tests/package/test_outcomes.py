"""What becomes of each kind of package, in gpurt and in onnxruntime.

An outcome is the number that the loaded model adds, or the stage that fails, or the session's exception.
"""

import codecs
import shutil

import numpy as np
import pytest

import gpurt
from tests.support import CUDA
from tests.support.packages import (
    WEIGHTS_FOLDER,
    X,
    addend_of,
    cpu_options,
    make_asset,
    variant,
    write_json,
    write_model,
    write_package,
    write_package_with_asset,
)

OPEN, SELECT = "open", "select"
ZEROS = "sha256:" + "0" * 64


def outcome(runtime, root, component="m", options=None, **consent):
    try:
        context = runtime.ModelPackageContext(str(root), **(consent if runtime is gpurt else {}))
    except RuntimeError as error:
        assert runtime is not gpurt or root.name in str(error)
        return OPEN
    try:
        selected = context.select_component(component, runtime.ModelPackageOptions(cpu_options(runtime)))
    except RuntimeError:
        return SELECT
    state = runtime.capi.onnxruntime_pybind11_state
    try:
        return addend_of(selected.create_session(options))
    except Exception as error:
        kinds = ("Fail", "NoSuchFile", "InvalidProtobuf", "InvalidArgument", "NotImplemented")
        return next((kind for kind in kinds if isinstance(error, getattr(state, kind))), error)


def differing(runtime, *, ours, theirs):
    return ours if runtime is gpurt else theirs


def without(key):
    return {name: value for name, value in variant().items() if name != key}


def options(**entries):
    return {"a": variant({"session_options": {key.replace("__", "."): v for key, v in entries.items()}})}


VARIANTS = {
    "the first of equals": ({"z": variant(), "a": variant(), "m": variant()}, 1),
    "a device earns nothing": ({"z": variant(), "a": variant(device="cpu")}, 1),
    "nor does a string": ({"z": variant(), "a": variant(compatibility_string="fast")}, 1),
    "CUDA and then CPU": ({"g": variant(ep=CUDA), "c": variant()}, 2),
    "only CUDA": ({"g": variant(ep=CUDA)}, SELECT),
    "no variants": ({}, SELECT),
    "no ep": ({"a": without("ep")}, SELECT),
    **{f"ep {ep!r}": ({"a": variant(ep=ep)}, SELECT) for ep in ("", "CPU", "cpuexecutionprovider")},
    **{f"ep {ep!r}": ({"a": variant(ep=ep)}, OPEN) for ep in (3, None)},
    **{f"device {device!r}": ({"a": variant(device=device)}, 1) for device in ("CPU", "")},
    **{f"device {device!r}": ({"a": variant(device=device)}, SELECT) for device in ("gpu", "tpu")},
    "a name with spaces and accents": ({"très rapide 模型": variant()}, 1),
    "an unknown key": ({"a": variant(colour="red")}, OPEN),
    "an unknown key for ort": ({"a": variant({"colour": "red"})}, 1),
    "a model_file that climbs but stays inside": ({"a": variant({"model_file": "../a/model.onnx"})}, OPEN),
    "an empty model_file": ({"a": variant({"model_file": ""})}, OPEN),
    "a path key that climbs": ({"a": variant({"session_options": {WEIGHTS_FOLDER: "../x"}})}, OPEN),
    "another's declared directory is missing": ({"a": variant(), "b": variant(variant_directory="no")}, OPEN),
    "another's model is missing": ({"a": variant(), "b": variant({"model_file": "no.onnx"})}, 1),
    "the model is missing": ({"a": variant({"model_file": "no.onnx"})}, "NoSuchFile"),
    "the first has no payload": ({"a": without("executor_info"), "b": variant()}, "Fail"),
    "another consumer's file is missing": ({"a": variant(executor_info={"x": "x.json"})}, OPEN),
    "an unknown asset": ({"a": variant({"session_options": {WEIGHTS_FOLDER: ZEROS}})}, OPEN),
    "an option that is no string": (options(session__intra_op_num_threads=1), OPEN),
    "a forbidden option": (options(session__enable_profiling="0"), OPEN),
    "an option that writes the model": (options(session__optimized_model_filepath="x.onnx"), OPEN),
    "a signed number": (options(session__intra_op_num_threads="+1"), 1),
    "a bad number": (options(session__intra_op_num_threads="many"), "InvalidArgument"),
    "a number past 32 bits": (options(session__intra_op_num_threads=str(2**31)), "InvalidArgument"),
    "a bad level": (options(session__graph_optimization_level="99"), "InvalidArgument"),
    "options for the CPU provider": ({"a": variant({"provider_options": {"x": "1"}})}, "NotImplemented"),
}


@pytest.mark.parametrize(("variants", "expected"), VARIANTS.values(), ids=VARIANTS)
def test_variants(runtime, root, variants, expected):
    assert outcome(runtime, write_package(root, variants)) == expected


def test_an_unknown_component(runtime, root):
    assert outcome(runtime, write_package(root), component="other") == SELECT


@pytest.mark.parametrize(("version", "expected"), [("1.0", OPEN), ("1.1", 1)])
@pytest.mark.parametrize(
    "keys", [{"colour": 1}, {"component": {"colour": 1}}, {"variants": {"a": variant(colour=1)}}], ids=str
)
def test_only_a_newer_minor_may_have_unknown_keys(runtime, root, keys, version, expected):
    assert outcome(runtime, write_package(root, **keys, schema_version=version)) == expected


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        *((version, 1) for version in ("1", 1, "01.0", "1.7")),
        *(
            (version, OPEN)
            for version in ("2.0", 2, "0.9", 1.0, "1.0.0", "1.", "1.x", "v1.0", " 1.0", "-1.0")
        ),
        *((version, OPEN) for version in (None, True, "1.0\n")),
    ],
    ids=repr,
)
def test_schema_versions(runtime, root, version, expected):
    assert outcome(runtime, write_package(root, schema_version=version)) == expected


@pytest.mark.parametrize(
    ("rewrite", "expected"),
    [
        pytest.param(lambda data: codecs.BOM_UTF8 + data, 1, id="byte order mark"),
        pytest.param(lambda data: data.replace(b"\n", b"\r\n"), 1, id="Windows line ends"),
        pytest.param(lambda data: data.decode().encode("utf-16"), OPEN, id="UTF-16"),
        pytest.param(lambda data: b"// note\n" + data, OPEN, id="comment"),
        pytest.param(lambda data: data[:-1] + b",}", OPEN, id="trailing comma"),
        pytest.param(lambda data: data[:-1] + b',"additional_metadata":NaN}', OPEN, id="NaN"),
        pytest.param(lambda data: data[:-1] + b',"additional_metadata":"\\ud800"}', OPEN, id="surrogate"),
        pytest.param(lambda data: b"[" + data + b"]", OPEN, id="array"),
        pytest.param(lambda data: b"", OPEN, id="empty"),
    ],
)
@pytest.mark.parametrize("name", ["manifest.json", "m/component.json", "m/a/ort.json"])
def test_spellings_of_json(runtime, root, name, rewrite, expected):
    write_package(root, models=False, components={"m": "m"})
    write_json(root / "m/component.json", {"variants": {"a": variant(executor_info={"ort": "ort.json"})}})
    write_json(root / "m/a/ort.json", {"model_file": "model.onnx"})
    write_model(root / "m/a/model.onnx")
    (root / name).write_bytes(rewrite((root / name).read_bytes()))
    assert outcome(runtime, root) == expected


def test_a_component_file_of_any_name_has_its_parent_as_directory(runtime, root):
    write_package(root, components={"m": "deep/any.txt"})
    write_json(root / "deep/any.txt", {"variants": {"a": variant()}})
    write_model(root / "deep/a/model.onnx", 7)
    assert outcome(runtime, root) == 7


def test_another_consumers_file_holds_any_json(runtime, root):
    write_package(root, {"a": variant(executor_info=variant()["executor_info"] | {"x": "x.json"})})
    write_json(root / "a/x.json", [1])
    assert outcome(runtime, root) == 1


def test_what_is_no_package(runtime, root):
    model = write_model(root / "model.onnx")
    assert [outcome(runtime, path) for path in (root, model, root / "missing")] == [OPEN] * 3


def leave_by_model_file(root, out):
    return {"a": variant({"model_file": "../../out/model.onnx"})}


def leave_by_absolute_path(root, out):
    return {"a": variant({"model_file": str(out / "model.onnx")})}


def leave_by_directory(root, out):
    return {"a": variant(variant_directory="../out")}


def leave_by_linked_model(root, out):
    (root / "a/model.onnx").symlink_to(out / "model.onnx")
    return {"a": variant()}


def leave_by_linked_directory(root, out):
    (root / "b").symlink_to(out)
    return {"b": variant()}


@pytest.mark.parametrize("leave", [value for name, value in globals().items() if name.startswith("leave_by")])
def test_only_an_installed_package_may_leave_its_root(runtime, root, leave):
    out = write_model(root.parent / "out/model.onnx", 9).parent
    (root / "a").mkdir(parents=True)
    variants = leave(root, out)
    write_package(root, variants, models=False)
    assert outcome(runtime, root, allow_external_paths=True) == OPEN
    write_package(root, variants, models=False, layout="installed")
    assert outcome(runtime, root, allow_external_paths=True) == 9
    assert outcome(runtime, root) == differing(runtime, ours=OPEN, theirs=9)
    with pytest.raises(RuntimeError, match=r"manifest\.json.*leaves the package.*allow_external_paths"):
        gpurt.ModelPackageContext(root)


def test_a_variant_named_out_of_the_root(runtime, root):
    assert outcome(runtime, write_package(root, {"../out": variant()})) == OPEN


def test_links_inside_the_root_and_to_it(runtime, root):
    write_package(root, models=False)
    write_model(root / "store/real.onnx", 4)
    (root / "a").mkdir()
    (root / "a/model.onnx").symlink_to("../store/real.onnx")
    root.with_name("link").symlink_to(root)
    assert outcome(runtime, root) == outcome(runtime, root.with_name("link")) == 4


def test_the_manifest_may_be_a_link_out(runtime, root):
    manifest = write_package(root) / "manifest.json"
    manifest.symlink_to(manifest.rename(root.with_name("elsewhere.json")))
    assert outcome(runtime, root) == 1


def test_another_components_missing_file(runtime, root):
    write_package(root, components={"m": {"variants": {"a": variant()}}, "n": "missing.json"})
    assert outcome(runtime, root) == OPEN


def test_a_missing_default_directory(runtime, root):
    write_package(root, {"a": variant(), "b": variant()})
    shutil.rmtree(root / "b")
    assert outcome(runtime, root) == 1
    shutil.rmtree(root / "a")
    write_model(root / "model.onnx", 8)
    assert outcome(runtime, root) == differing(runtime, ours="NoSuchFile", theirs=8)


def test_a_corrupt_model(runtime, root):
    (write_package(root) / "a/model.onnx").write_bytes(b"not a model")
    assert outcome(runtime, root) == "InvalidProtobuf"


def test_weights_in_an_asset(runtime, root):
    write_package_with_asset(root, 5)
    assert outcome(runtime, root) == outcome(runtime, root, options=runtime.SessionOptions()) == 5
    write_package(root, models=False)  # without the key that locates them
    assert outcome(runtime, root) == "Fail"


def test_a_model_in_an_asset(runtime, root):
    write_model(root / "w/model.onnx", 6, weights_in=root / "w")
    uri, folder = make_asset(root, root / "w")
    write_package(root, {"a": variant({"model_file": f"{uri}/model.onnx"})}, models=False)
    assert outcome(runtime, root) == 6
    (folder / "model.onnx").symlink_to((folder / "model.onnx").rename(root.with_name("model.onnx")))
    assert outcome(runtime, root) == OPEN


def test_a_mapped_asset(runtime, root):
    uri, folder = write_package_with_asset(root, 5)
    folder.rename(root / "moved")
    variants = {"a": variant({"session_options": {WEIGHTS_FOLDER: uri}})}

    def mapping(assets):
        return outcome(runtime, write_package(root, variants, models=False, shared_assets=assets))

    assert mapping({uri: "moved"}) == 5
    assert mapping({uri: "../pkg/moved"}) == mapping({uri: "moved", "sha256:abc": "moved"}) == OPEN


def test_an_asset_reference_in_capitals(runtime, root):
    uri, _ = write_package_with_asset(root)
    shouted = "sha256:" + uri[7:].upper()
    write_package(root, {"a": variant({"session_options": {WEIGHTS_FOLDER: shouted}})}, models=False)
    assert outcome(runtime, root) == differing(runtime, ours=OPEN, theirs="Fail")


def test_edited_weights(runtime, root):
    _, folder = write_package_with_asset(root, 5)
    (folder / "weights.bin").write_bytes(np.full_like(X, 6).tobytes())
    assert outcome(runtime, root) == differing(runtime, ours="Fail", theirs=6)


def test_an_asset_under_a_false_hash(runtime, root):
    _, folder = write_package_with_asset(root, 5)
    folder.rename(folder.with_name(ZEROS.replace(":", "-")))
    write_package(root, {"a": variant({"session_options": {WEIGHTS_FOLDER: ZEROS}})}, models=False)
    assert outcome(runtime, root) == differing(runtime, ours="Fail", theirs=5)


@pytest.mark.parametrize(("name", "expected"), [(".", OPEN), ("weights.bin", "Fail")])
def test_an_asset_or_its_file_linked_out(runtime, root, name, expected):
    _, folder = write_package_with_asset(root)
    (folder / name).symlink_to((folder / name).rename(root.with_name("out")))
    assert outcome(runtime, root) == expected


@pytest.mark.parametrize("key", ["ep.context_enable", "session.compile_only"])
@pytest.mark.parametrize("kind", ["session_options", "provider_options"])
def test_a_package_cannot_make_loading_write(root, kind, key):
    with pytest.raises(RuntimeError, match=f"manifest.json.*{key}.*forbidden"):
        gpurt.ModelPackageContext(write_package(root, {"a": variant({kind: {key: "1"}})}))


def test_queries(runtime, root):
    write_package(root, {"z": variant(), "a": without("ep")}, schema_version="1.3")
    context = runtime.ModelPackageContext(str(root))
    assert (context.get_schema_version(), context.get_component_count()) == (1, 1)
    assert (context.get_component_names(), context.get_variant_names("m")) == (["m"], ["z", "a"])
    assert context.get_variant_count("m") == 2
    assert [context.get_variant_ep_name("m", name) for name in "za"] == ["CPUExecutionProvider", None]
    for query in (lambda: context.get_variant_names("n"), lambda: context.get_variant_ep_name("m", "b")):
        with pytest.raises(RuntimeError):
            query()
    selected = context.select_component("m", runtime.ModelPackageOptions(runtime.SessionOptions()))
    assert selected.get_selected_variant_name() == "z"
    assert selected.get_selected_variant_folder_path() == str(root / "z")
