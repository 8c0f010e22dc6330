"""One package, built with no GPU and then moved, on each kind of machine."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import gpurt
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.convert import convert
from tests.emulator.processes import run_on
from tests.llm.checkpoints import CONFIG, write_checkpoint, write_tokenizer
from tests.package.machine import logits_of
from tests.support import CPU, CUDA, import_onnxruntime, oracle_session, zoo
from tests.support.packages import select

NO_CUPY = ["cupy", "cupy_backends"]
MACHINES = {  # the emulator's options, arguments of `report`, the variant, and part of the one warning
    "sm_90": ("--arch sm_90", {}, "cuda-sm_90", None),
    "sm_80": ("--arch sm_80", {}, "cuda-sm_80", None),
    "sm_86": ("--arch sm_86", {}, "cuda-sm_80", "sm_86"),
    "sm_75": ("--arch sm_75", {}, "cuda", None),
    "sm_120": ("--arch sm_120", {}, "cuda", None),
    "newer format": ("--arch sm_90", {}, "cuda", None),
    "first of two": ("--arch sm_80,sm_90", {"device_id": "0"}, "cuda-sm_80", None),
    "second of two": ("--arch sm_80,sm_90", {"device_id": "1"}, "cuda-sm_90", None),
    "old GPU": ("--arch sm_70", {}, "cpu", "sm_70"),
    "old driver": ("--driver old", {}, "cpu", "driver"),
    "no GPU": ("--gpus 0", {}, "cpu", None),
    "no CuPy": ("--arch sm_90", {"without": NO_CUPY}, "cpu", "CuPy"),
}


class Built(NamedTuple):
    root: Path
    weight_bytes: int
    head_size: int
    logits: np.ndarray
    tolerance: float


def build(source, folder, head_size, tolerance):
    arguments = ["package", "build", str(source), "--arch", "sm_80", "--arch", "sm_90", "-o", f"{folder}/pkg"]
    result = run_on("--gpus 0 --driver missing", f"from gpurt.cli import main; exit(main({arguments}))")
    assert result.returncode == 0, result.stderr
    expected = logits_of(oracle_session(str(source / "model.onnx")), head_size)
    weight_bytes = (source / "model.onnx.data").stat().st_size
    return Built((folder / "pkg").rename(folder / "moved"), weight_bytes, head_size, expected, tolerance)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPURT_CACHE_DIR", str(folder))
        source = convert(
            ModelFiles(write_checkpoint(folder / "checkpoint", num_hidden_layers=1)), "float16", "cuda"
        )
    write_tokenizer(source)
    return build(source, folder, CONFIG["head_dim"], tolerance=0.03)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    yield build(zoo.builder_folder("fp16", "cuda"), folder, head_size=64, tolerance=0.25)
    shutil.rmtree(folder)  # pytest would keep it for several runs


def cases(machines):
    for name in machines:
        yield pytest.param("tiny", name, marks=pytest.mark.sweep)
    for name in machines:
        yield pytest.param(
            "smollm2", name, marks=[pytest.mark.models, *[pytest.mark.sample] * (name == "sm_90")]
        )


def with_a_newer_format(root, copy):
    shutil.copytree(root, copy, copy_function=os.link)
    manifest = json.loads((copy / "manifest.json").read_bytes())
    variant = manifest["components"]["model"]["variants"]["cuda-sm_90"]
    variant["compatibility_string"] = variant["compatibility_string"].replace("format=1;", "format=2;")
    (copy / "manifest.json").unlink()
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


@pytest.mark.parametrize(("model", "machine"), list(cases(MACHINES)))
def test_the_hardware_picks_the_variant(request, tmp_path, model, machine):
    built, (emulated, arguments, variant, warning) = request.getfixturevalue(model), MACHINES[machine]
    root = with_a_newer_format(built.root, tmp_path / "newer") if machine == "newer format" else built.root
    is_compiled = variant.startswith("cuda-")
    cache = {"GPURT_CACHE_DIR": str(tmp_path / "empty")} if is_compiled else {}
    code = (
        f"from tests.package.machine import report; report({str(root)!r}, {built.head_size}, **{arguments})"
    )
    result = run_on(emulated, code, PYTHONPATH=".", **cache)
    assert result.returncode == 0, result.stderr
    facts = json.loads(result.stdout)
    assert (facts["variant"], facts["is_compiled"]) == (variant, is_compiled)
    assert facts["provider"] == (CPU if variant == "cpu" else CUDA)
    assert [warning in text for text in facts["warnings"] if warning] == [True] * bool(warning)
    assert warning or facts["warnings"] == []
    if variant != "cpu":
        assert (facts["nvrtc_calls"] == 0) == is_compiled
    np.testing.assert_allclose(facts["logits"], built.logits, rtol=0, atol=built.tolerance)


@pytest.mark.parametrize(("model", "runtime"), list(cases(["onnxruntime"])))
def test_onnxruntime_takes_the_cpu_variant(request, model, runtime):
    built = request.getfixturevalue(model)
    selected = select(built.root, import_onnxruntime(), component="model")
    assert selected.get_selected_variant_name() == "cpu"
    logits = logits_of(selected.create_session(), built.head_size)
    np.testing.assert_allclose(logits, built.logits, rtol=0, atol=built.tolerance)


@pytest.mark.models
@pytest.mark.sample
def test_the_package_is_little_more_than_its_weights(smollm2, record_property):
    size = sum(path.stat().st_size for path in smollm2.root.rglob("*") if path.is_file())
    record_property("times the weights", size / smollm2.weight_bytes)
    assert size <= 1.08 * smollm2.weight_bytes
    assert gpurt.verify_package(smollm2.root)
