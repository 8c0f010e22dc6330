"""`python -m tests.emulator`."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ..accounting import TOTALS

CHECKOUT = Path(__file__).parents[3]
WIDE_MOVE = """extern "C" __global__ void run(long* x) {
    asm volatile("{ .reg .b64 r<4>; ld.global.v4.b64 {r0,r1,r2,r3}, [%0];"
                 "st.global.v4.b64 [%0], {r3,r2,r1,r0}; }" :: "l"(x));
}"""
WORKER = """
import multiprocessing, os, subprocess, sys

def work(threads):
    import cupy
    run = cupy.RawKernel('extern "C" __global__ void run(int* x) { x[threadIdx.x] = 1; }', "run")
    run((1,), (threads,), (cupy.empty(4, "i4"),))
    return cupy.cuda.Device()

def work_and_vanish(threads):
    try:
        work(threads).synchronize()
    finally:
        os._exit(0)
"""


@pytest.fixture
def emulate(tmp_path):
    def run(program: str, *arguments: str, options: tuple[str, ...] = ()) -> subprocess.CompletedProcess:
        (tmp_path / "worker.py").write_text(WORKER)
        (script := tmp_path / "program.py").write_text(textwrap.dedent(program))
        return command(*options, str(script), *arguments)

    return run


def command(*arguments: str) -> subprocess.CompletedProcess:
    words = [sys.executable, "-m", "tests.emulator", *arguments]
    return subprocess.run(words, cwd=CHECKOUT, capture_output=True, text=True, check=False)


def test_arguments_and_the_exit_status_pass_through_and_nothing_loads(emulate, tmp_path):
    program = "import sys; print(sys.argv[1:], {'numpy', 'cupy'} & set(sys.modules)); sys.exit(7)"
    result = emulate(program, "--arch", "x", "-m", options=("--stats", str(tmp_path / "stats.json")))
    assert (result.returncode, result.stdout) == (7, "['--arch', 'x', '-m'] set()\n")
    assert json.loads((tmp_path / "stats.json").read_text()) == dict.fromkeys(TOTALS, 0)


def test_a_module_runs():
    result = command("--arch=sm_80", "-m", "calendar", "2000", "2")
    assert result.returncode == 0
    assert "February 2000" in result.stdout


@pytest.mark.parametrize("arguments", [(), ("-m",), ("--arch", "sm_1", "program.py")])
def test_misuse_is_explained(arguments):
    result = command(*arguments)
    assert result.returncode == 2
    assert "usage:" in result.stderr


def test_the_program_may_have_its_own_tests_package(emulate, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "__init__.py").write_text("whose = 'mine'")
    assert emulate("import tests; print(tests.whose)").stdout == "mine\n"


def test_the_architecture_is_played(emulate):
    program = f"""if True:
        import cupy, numpy
        x = cupy.asarray(numpy.arange(4))
        cupy.RawKernel({WIDE_MOVE!r}, "run")((1,), (1,), (x,))
        device = cupy.cuda.Device()
        print(device.compute_capability, device.attributes["MultiProcessorCount"], x)
    """
    result = emulate(program, options=("--arch", "sm_100"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "100 148 [3 2 1 0]\n", "")


def test_totals_include_child_processes(emulate, tmp_path):
    program = """
        from worker import *
        if __name__ == "__main__":
            spawned = multiprocessing.get_context("spawn").Process(target=work_and_vanish, args=(4,))
            spawned.start()
            subprocess.check_call([sys.executable, "-c", "import worker; worker.work(2)"], cwd=sys.path[0])
            spawned.join()
    """
    result = emulate(program, options=("--stats", str(tmp_path / "stats.json")))
    totals = json.loads((tmp_path / "stats.json").read_text())
    assert result.returncode == 0, result.stderr
    assert (totals["kernel_launches"], totals["module_loads"], totals["bytes_written"]) == (2, 2, 24)


@pytest.mark.parametrize(
    "program",
    [
        "import worker; worker.work(5)",
        "from worker import *; multiprocessing.Process(target=work_and_vanish, args=(5,)).start()",
    ],
    ids=["never waited for", "swallowed in a child"],
)
def test_any_fault_fails_the_command(emulate, program):
    result = emulate(program)
    assert result.returncode == 1
    assert "emulated GPU: out-of-bounds write" in result.stderr


def test_unclaimed_faults_can_be_taken(emulate):
    program = """
        import worker
        from tests import emulator
        emulator.install("sm_75")  # too late: the command has chosen
        print(worker.work(5).compute_capability, len(emulator.take_faults()), len(emulator.take_faults()))
    """
    assert emulate(program).stdout == "90 1 0\n"
