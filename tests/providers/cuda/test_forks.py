import pytest

from tests.emulator.processes import run_on

pytestmark = [pytest.mark.emulated, pytest.mark.sweep]

PRELUDE = """
import os, numpy as np, gpurt
from tests.support import CPU, CUDA, parse_model, session

model = parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
feeds = {"x": np.float32([1, 2])}

def in_child(*actions):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    for action in actions:
        try:
            print(action(), flush=True)
        except Exception as error:
            print(type(error).__name__, error, flush=True)
    os._exit(0)
"""


@pytest.mark.sample
def test_a_child_has_cuda_unless_its_parent_had_started_it():
    result = run_on(
        "",
        PRELUDE
        + """
on_cpu = session(model, CPU)
on_cpu.run(None, {"x": gpurt.OrtValue.from_dlpack(feeds["x"])})
in_child(lambda: session(model, CUDA).run(None, feeds)[0])

on_gpu, value = session(model, CUDA), gpurt.OrtValue.ortvalue_from_numpy(feeds["x"], "cuda")
on_gpu.run(None, feeds)
in_child(
    lambda: on_cpu.run(None, feeds)[0],
    lambda: session(model, CPU).run(None, feeds)[0],
    lambda: on_gpu.run(None, feeds),
    lambda: on_gpu.run(None, {"x": np.float32([1])}),
    lambda: gpurt.InferenceSession(model.SerializeToString()),
    lambda: gpurt.OrtValue.ortvalue_from_numpy(feeds["x"], "cuda"),
    value.numpy,
)
print(on_gpu.run(None, feeds)[0])
""",
    )
    lines = result.stdout.splitlines()
    assert len(lines) == 9 and [*lines[:3], lines[-1]] == ["[-1. -2.]"] * 4, result
    assert all(line.startswith("Fail") and "forked" in line and "'spawn'" in line for line in lines[3:-1]), (
        lines
    )


def test_a_child_of_a_parent_that_was_planning_fails_and_does_not_hang():
    program = """
import signal, sys, threading
on_gpu, arrived = session(model, CUDA), threading.Event()

def pause(frame, *_):
    if frame.f_code.co_name == "_make_tuner":
        arrived.set()
        threading.Event().wait()

threading.Thread(target=lambda: sys.setprofile(pause) or on_gpu.run(None, feeds), daemon=True).start()
arrived.wait()
in_child(lambda: signal.alarm(60), lambda: on_gpu.run(None, feeds))
"""
    assert "Fail CUDA cannot be used here" in run_on("", PRELUDE + program).stdout


def test_a_parent_in_which_another_library_had_started_cuda():
    program = "import cupy; cupy.cuda.runtime.getDeviceCount(); in_child(gpurt.get_available_providers)"
    result = run_on("", PRELUDE + program)
    assert result.stdout == "['CPUExecutionProvider']\n"
    assert "forked" in result.stderr and "'spawn'" in result.stderr
