"""A folder of the files that users mistake for a model, beside a few sound models."""

import json
import shutil
import struct
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gpurt
from gpurt.providers import registry, selection
from tests.cli.conftest import gpurt_says  # noqa: F401 (a fixture)

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 1234567\n"
IMAGE = "(float[batch, 3, 8, 8] pixels) => (float[batch, 4, 6, 6] logits) { logits = Conv(pixels, w) }"
TEXT = """(int64[batch, seq] input_ids, int64[batch, seq] mask) => (float[batch, seq, 4] hidden)
    <int64[1] zero = {0}, int64[1] two = {2}> {
    words = Gather(table, input_ids)
    length = Shape<start=1>(input_ids)
    places = Slice(positions, zero, length, zero)
    sum = Add(words, places)
    kept = Cast<to=1>(mask)
    column = Unsqueeze(kept, two)
    hidden = Mul(sum, column)
}"""
UNARY = "(float[n] x) => (float[n] y) {{ y = {}(x) }}"


def model(body, opset=21, **shapes):
    imports = f'["": {opset}, "com.example": 1]'
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {body}")
    weights = (numpy_helper.from_array(np.ones(shape, np.float32), name) for name, shape in shapes.items())
    parsed.graph.initializer.extend(weights)
    return parsed


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    for name in ("repo/onnx", "checkpoint", "empty"):
        (folder / name).mkdir(parents=True)
    text = model(TEXT, table=(100, 4), positions=(16, 4))
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    contents = {
        "image.onnx": model(IMAGE, w=(4, 3, 3, 3)),
        "text.onnx": text,
        "repo/onnx/model.onnx": text,
        "custom.onnx": model(UNARY.format("com.example.Softsign")),
        "future.onnx": model(UNARY.format("Relu"), opset=99),
        "gelu13.onnx": model(UNARY.format("Gelu"), opset=13),
        "gelu20.onnx": model(UNARY.format("Gelu"), opset=20),
        "mixed.onnx": model("(float[n] x, float16[n] h) => (float[n] y) { y = Add(x, h) }"),
        "cut.onnx": text.SerializeToString()[:500],
        "lfs.onnx": LFS_POINTER.encode(),
        "page.onnx": b"\n<!DOCTYPE html>\n<html></html>",
        "nothing.onnx": b"",
        "model.safetensors": struct.pack("<Q", len(header)) + header + bytes(4),
        "model.gguf": b"GGUF\3" + bytes(40),
        "model.ort": b"\x14\0\0\0ORTM" + bytes(40),
        "checkpoint/config.json": b'{"model_type": "bert"}',
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with zipfile.ZipFile(folder / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    for name in ("split", "alone", "unpulled"):
        copy = onnx.ModelProto.FromString(text.SerializeToString())
        onnx.save(copy, folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    (folder / "alone.data").unlink()
    (folder / "unpulled.data").write_text(LFS_POINTER)
    np.save(folder / "nhwc.npy", np.ones((1, 8, 8, 3), np.float32))
    np.save(folder / "ids.npy", [[1, 500]])
    return folder


@pytest.fixture(autouse=True)
def among_the_files(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(selection, "available_names", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(gpurt, "get_hardware_devices", list)
    monkeypatch.setattr(gpurt, "get_ep_devices", lambda: registry.find("CPUExecutionProvider").devices)
