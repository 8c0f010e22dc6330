"""Writes small packages by hand. Each model adds its own number, so a result tells which one ran."""

import hashlib
import json

import numpy as np
import onnx
from onnx import helper

import gpurt
from tests.support import CPU, declare, make_model

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
X = np.zeros(512, np.float32)


def adder(addend):
    weights = {"w": np.full(X.shape, addend, np.float32)}
    model = make_model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": X}, ["y"], weights)
    model.graph.output[0].CopyFrom(declare("y", np.float32, X.shape))
    return model


def write_model(path, addend=1, weights_in=None):
    """With `weights_in`, the weights go to `weights.bin` in that folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(adder(addend), path, save_as_external_data=weights_in is not None, location="weights.bin")
    if weights_in is not None:
        weights_in.mkdir(parents=True, exist_ok=True)
        path.with_name("weights.bin").rename(weights_in / "weights.bin")
    return path


def variant(ort=None, **keys):
    return {"ep": CPU, "executor_info": {"ort": {"model_file": "model.onnx"} | (ort or {})}} | keys


def write_package(root, variants=None, *, models=True, component=None, **keys):
    """One component, `m`. Its variants' models add 1, 2 and so on."""
    variants = {"a": variant()} if variants is None else variants
    root.mkdir(parents=True, exist_ok=True)
    for addend, name in enumerate(variants if models else (), start=1):
        write_model(root / name / "model.onnx", addend)
    components = {"m": {"variants": variants} | (component or {})}
    write_json(root / "manifest.json", {"schema_version": "1.0", "components": components} | keys)
    return root


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1), "utf-8")


def make_asset(root, folder):
    """Moves a flat folder into the package, and gives its reference and its new place."""
    files = sorted(folder.iterdir())
    listing = "".join(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files)
    digest = hashlib.sha256(listing.encode()).hexdigest()
    (root / "shared_assets").mkdir(parents=True, exist_ok=True)
    return f"sha256:{digest}", folder.rename(root / "shared_assets" / f"sha256-{digest}")


def write_package_with_asset(root, addend=1, **keys):
    write_model(root / "a/model.onnx", addend, weights_in=root / "w")
    uri, folder = make_asset(root, root / "w")
    write_package(root, {"a": variant({"session_options": {WEIGHTS_FOLDER: uri}})}, models=False, **keys)
    return uri, folder


def cpu_options(runtime=gpurt):
    """onnxruntime selects for the CPU when nothing is named, and gpurt for a GPU."""
    options = runtime.SessionOptions()
    if runtime is gpurt:
        options.add_provider(CPU, {})
    return options


def select(root, runtime=gpurt, options=None, component="m", **consent):
    context = runtime.ModelPackageContext(str(root), **consent)
    return context.select_component(component, runtime.ModelPackageOptions(options or cpu_options(runtime)))


def addend_of(session):
    (y,) = session.run(None, {"x": X})
    (addend,) = np.unique(y)
    return addend


def load(root, runtime=gpurt, **arguments):
    return addend_of(select(root, runtime, **arguments).create_session())


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
    }
