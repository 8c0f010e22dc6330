"""The time from `InferenceSession` to the first logits of float16 SmolLM2, each in a process of its own."""

import json
import subprocess
import sys

import gpurt
from tests import emulator
from tests.support import present_architecture, zoo

PROGRAM = """
import contextlib, json, sys, time
from tests import emulator
if sys.argv[2] == "emulated":
    emulator.install()
import gpurt
from tests.support.decoding import Decoder
gpurt.get_available_providers()  # imports CuPy and starts CUDA, which is the same for all three
with emulator.measure() if emulator.installed() else contextlib.nullcontext() as emulation:
    start = time.perf_counter()
    session = gpurt.InferenceSession(sys.argv[1], providers=["CUDAExecutionProvider"])
    Decoder(session, head_size=64).feed([[1, 4093, 198]])
    seconds = time.perf_counter() - start
print(json.dumps(seconds - (emulation.seconds if emulation else 0)))
"""


def test_the_time_to_the_first_result(record_property, tmp_path, monkeypatch):
    source, compiled = zoo.builder_folder("fp16", "cuda") / "model.onnx", tmp_path / "compiled.onnx"
    options = gpurt.SessionOptions()
    options.add_provider_for_devices([gpurt.get_virtual_device(present_architecture())], {})
    gpurt.ModelCompiler(options, source).compile_to_file(compiled)

    def seconds(model, cache):
        monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path / cache))
        monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # NVRTC's own
        command = [sys.executable, "-c", PROGRAM, model, "emulated" if emulator.installed() else "real"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    cold, warm, ready = seconds(source, "cache"), seconds(source, "cache"), seconds(compiled, "empty")
    for name, value in (("cold, s", cold), ("warm, s", warm), ("compiled, s", ready)):
        record_property(name, value)
    record_property("compiled over cold", ready / cold)
