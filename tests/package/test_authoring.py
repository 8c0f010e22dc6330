import json

import pytest

import gpurt
from tests.support import CPU, import_onnxruntime
from tests.support.packages import (
    WEIGHTS_FOLDER,
    contents,
    load,
    variant,
    write_json,
    write_model,
    write_package,
    write_package_with_asset,
)

EMPTY = '{"variants":{}}'


def author(runtime, root, weights):
    """Uses every setter. The component `m` is external, and `n` is inline."""
    with runtime.ModelPackage() as package:
        package.set_metadata("näme", "2", "text")
        package.set_additional_metadata_json("manifest", json='{"b": 1, "a": [null]}')
        package.set_component_inline("n", EMPTY)
        package.set_variant("n", "gone", "{}")
        package.remove_variant("n", "gone")
        uri = package.add_shared_asset(str(weights))
        package.commit(str(root))
        write_model(root / "m/a/model.onnx", 5, weights_in=weights)
        write_json(root / "m/a/tool.json", {"k": 1})
        package.set_component_external("m", "m/component.json")
        package.set_variant("m", "a", json.dumps({"ep": CPU, "device": "cpu"}))
        info = {"model_file": "model.onnx", "session_options": {WEIGHTS_FOLDER: uri}}
        for consumer in ("ort", "gone"):
            package.set_variant_executor_info_inline("m", "a", consumer, json.dumps(info))
        package.remove_variant_executor_info("m", "a", "gone")
        package.set_variant_executor_info_external("m", "a", "tool", "tool.json")
        package.set_additional_metadata_json("component", "m", json="1")
        package.commit()


def test_each_runtime_reads_what_the_other_writes(runtime, root, tmp_path):
    write_model(tmp_path / "model.onnx", 5, weights_in=tmp_path / "weights")
    author(runtime, root, tmp_path / "weights")
    onnxruntime = import_onnxruntime()
    assert load(root, gpurt) == load(root, onnxruntime) == 5
    ours, theirs = (each.ModelPackage.open(str(root)) for each in (gpurt, onnxruntime))
    for info in (infos := [ours.get_info(), theirs.get_info()]):
        texts = info["components"][1]["variants"][0]["executor_info"]
        texts["tool"] = json.loads(texts["tool"])
    assert infos[0] == infos[1]
    assert ours.get_component_json("m") == theirs.get_component_json("m")
    assert ours.get_variant_json("m", "a") == theirs.get_variant_json("m", "a")


def test_both_runtimes_write_the_same_package(tmp_path):
    write_model(tmp_path / "model.onnx", 5, weights_in=tmp_path / "weights")
    written = []
    for runtime in (gpurt, import_onnxruntime()):
        author(runtime, tmp_path / runtime.__name__, tmp_path / "weights")
        files = contents(tmp_path / runtime.__name__).items()
        written.append({name: json.loads(data) if name.endswith(".json") else data for name, data in files})
    assert written[0] == written[1]


MISTAKES = {
    "layout": (ValueError, lambda p, folder: p.set_layout("other")),
    "not JSON": (ValueError, lambda p, folder: p.set_component_inline("n", "{")),
    "no variants": (ValueError, lambda p, folder: p.set_component_inline("n", "{}")),
    "unknown key": (ValueError, lambda p, folder: p.set_variant("m", "b", '{"colour": 1}')),
    "unknown component": (FileNotFoundError, lambda p, folder: p.set_variant("n", "b", "{}")),
    "unknown variant": (FileNotFoundError, lambda p, folder: p.get_variant_json("m", "b")),
    "no directory": (
        FileNotFoundError,
        lambda p, folder: p.set_variant("m", "b", '{"variant_directory": "x"}'),
    ),
    "info": (ValueError, lambda p, folder: p.set_variant_executor_info_inline("m", "a", "ort", "[]")),
    "scope": (ValueError, lambda p, folder: p.set_additional_metadata_json("all", json="1")),
    "climbing": (ValueError, lambda p, folder: p.set_component_external("n", "../n.json")),
    "wrong hash": (RuntimeError, lambda p, folder: p.add_shared_asset(folder, "sha256:" + "0" * 64)),
    "not copied": (RuntimeError, lambda p, folder: p.add_shared_asset(folder, copy_in=False)),
    "unknown asset": (FileNotFoundError, lambda p, folder: p.resolve_asset_uri("sha256:" + "0" * 64)),
    "occupied": (RuntimeError, lambda p, folder: p.commit(folder)),
    "no root": (RuntimeError, lambda p, folder: type(p)().commit()),
    "no package": (OSError, lambda p, folder: p.open(folder + "/missing")),
    "closed": (ValueError, lambda p, folder: (p.close(), p.get_info())),
}


@pytest.mark.parametrize(("error", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_change_nothing(runtime, root, tmp_path, error, mistake):
    folder = write_model(tmp_path / "other/model.onnx").parent
    package = runtime.ModelPackage.open(str(write_package(root)))
    before = contents(tmp_path)
    with pytest.raises(error):
        mistake(package, str(folder))
    assert contents(tmp_path) == before


def test_a_variants_metadata(root):
    package = gpurt.ModelPackage.open(write_package(root))
    package.set_additional_metadata_json("variant", "m", "a", "[1, 2]")
    package.commit()
    (component,) = import_onnxruntime().ModelPackage.open(str(root)).get_info()["components"]
    assert component["variants"][0]["additional_metadata_json"] == "[1,2]"
    package.set_additional_metadata_json("variant", "m", "a")
    assert json.loads(package.get_variant_json("m", "a")) == variant()


def test_opening_leniently(runtime, root):
    write_package(root, {"a": variant(colour=1)})
    with pytest.raises(ValueError):
        runtime.ModelPackage.open(str(root))
    runtime.ModelPackage.open(str(root), strict_unknown_fields=False).commit()
    write_package(root, {"a": variant(variant_directory="..")})
    package = runtime.ModelPackage.open(str(root), allow_external_paths=True)
    assert package.resolve_string_ref("../x") == str(root.with_name("x"))


def test_removing_and_pruning(runtime, root):
    uri, folder = write_package_with_asset(root)
    write_package(root, {"a": variant(), "b": variant(), "c": variant(variant_directory="b")})
    package = runtime.ModelPackage.open(str(root))
    for name in ("a", "c", "absent"):
        package.remove_variant("m", name)
    package.commit()
    package.prune()
    assert (load(root), (root / "a").exists(), folder.exists()) == (2, False, True)
    package.remove_shared_asset(uri)
    package.commit()
    assert not folder.exists()


def test_pruning_spares_the_root_and_what_is_outside(root, tmp_path):
    write_model(tmp_path / "out/model.onnx")
    variants = {"a": variant(variant_directory="."), "b": variant(variant_directory="../out")}
    write_package(root, variants, layout="installed")
    before = contents(tmp_path)
    package = gpurt.ModelPackage.open(root, allow_external_paths=True)
    package.remove_component("m")
    package.prune()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", gpurt.ModelPackageWriteMode)
@pytest.mark.parametrize("destination", [None, "copy", "pkg/inside"])
def test_a_commit_takes_the_models_along(root, tmp_path, mode, destination):
    write_model(tmp_path / "model.onnx", 5, weights_in=tmp_path / "weights")
    author(gpurt, root, tmp_path / "weights")
    package = gpurt.ModelPackage.open(root)
    package.commit(destination and tmp_path / destination, mode)
    package.set_metadata(name="again")
    package.commit()
    saved = (tmp_path / (destination or "pkg")).rename(tmp_path / "moved")
    assert load(saved) == load(saved, import_onnxruntime()) == 5
    manifest = json.loads((saved / "manifest.json").read_bytes())
    assert manifest["package_name"] == "again"
    assert isinstance(manifest["components"]["m"], dict) == (mode == gpurt.ModelPackageWriteMode.DENSE)


def test_a_copy_follows_only_links_that_stay_inside(root, tmp_path):
    write_package(root)
    (root / "a").symlink_to((root / "a").rename(root / "real"))
    gpurt.ModelPackage.open(root).commit(tmp_path / "copy")
    assert load(tmp_path / "copy") == 1
    (root / "a/secret").symlink_to(write_model(tmp_path / "secret.onnx"))
    with pytest.raises(ValueError, match="leaves the package"):
        gpurt.ModelPackage.open(root).commit(tmp_path / "leak")
    assert not (tmp_path / "leak").exists()


def test_an_installed_package_may_leave_an_asset_where_it_is(runtime, root, tmp_path):
    write_model(tmp_path / "model.onnx", 5, weights_in=tmp_path / "weights")
    package = runtime.ModelPackage()
    package.set_layout("installed")
    package.commit(str(root))
    uri = package.add_shared_asset(str(tmp_path / "weights"), copy_in=False)
    package.commit()
    context = gpurt.ModelPackageContext(root, allow_external_paths=True)
    assert context.resolve_string_ref(uri) == package.resolve_asset_uri(uri) == str(tmp_path / "weights")
    package.commit(str(tmp_path / "copy"))
    assert gpurt.ModelPackageContext(tmp_path / "copy").resolve_string_ref(uri, verify=True)


def test_an_asset_that_changes_before_the_commit_is_refused(root, tmp_path):
    model = write_model(tmp_path / "asset/model.onnx")
    package = gpurt.ModelPackage()
    package.add_shared_asset(model.parent)
    model.write_bytes(b"changed")
    with pytest.raises(RuntimeError, match="no longer hashes"):
        package.commit(root)
    assert list(tmp_path.iterdir()) == [model.parent]
