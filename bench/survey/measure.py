"""Measures one exported model: times on the CPU beside onnxruntime's, and counts of its CUDA plans."""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import gpurt
from tests.support import CPU, CUDA, oracle_session, run

_TURNS = 3
_SECONDS_A_TURN = 0.05
_ONNXRUNTIME_PROGRAM = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
onnxruntime.InferenceSession(sys.argv[1], options).run(None, dict(numpy.load(sys.argv[2])))
"""


def load_feeds(folder: Path) -> list[dict[str, np.ndarray]]:
    """Returns the saved inputs, from the small one to the large one."""
    return [dict(np.load(path)) for path in sorted(folder.glob("input*.npz"))]


def _least_seconds(call) -> float:
    times = []
    while sum(times) < _SECONDS_A_TURN:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def _ratio(ours, theirs) -> float:
    """The ratio of two least times, taken in turns so that drift affects both."""
    mine, other = zip(*((_least_seconds(ours), _least_seconds(theirs)) for _ in range(_TURNS)), strict=True)
    return min(mine) / min(other)


def _bound_run(session, feeds, outputs):
    """Returns a call that runs the session into arrays which it keeps, like `outputs`."""
    binding, arrays = session.io_binding(), [np.empty_like(each) for each in outputs]
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for declared, array in zip(session.get_outputs(), arrays, strict=True):
        binding.bind_output(declared.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), arrays)


def _relative_error(actual, expected) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(float(np.abs(x.astype(float) - y).max() / np.abs(y).max()) for x, y in pairs)


def _process_seconds(*arguments) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cpu_times(folder: Path) -> dict[str, str]:
    """Returns the error, and gpurt's CPU time over onnxruntime's, with one thread each."""
    path, options = str(folder / "model.onnx"), gpurt.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = gpurt.InferenceSession(path, options, [CPU]), oracle_session(path)
    small, *_, large = load_feeds(folder)
    errors, plain, bound = [], [], []
    for feeds in small, large:
        expected = theirs.run(None, feeds)
        errors.append(_relative_error(ours.run(None, feeds), expected))
        plain.append(
            _ratio(*(lambda each=each, feeds=feeds: each.run(None, feeds) for each in (ours, theirs)))
        )
        bound.append(_ratio(*(_bound_run(each, feeds, expected) for each in (ours, theirs))))
    first_input = min(folder.glob("input*.npz"))
    command = _process_seconds("-m", "gpurt", "run", path, "--provider=cpu", "--threads=1", "-i", first_input)
    program = _process_seconds("-c", _ONNXRUNTIME_PROGRAM, path, first_input)
    return {
        "Error": f"{max(errors):.0e}",
        "`run()`": "{:.1f}, {:.1f}".format(*plain),
        "Binding": "{:.1f}, {:.1f}".format(*bound),
        "Command": f"{command / program:.1f}",
    }


def cuda_plans(folder: Path, architecture: str = "sm_90") -> dict[str, str]:
    """Plans the model at each size with no GPU, and counts the work of the large input's plans."""
    options = gpurt.SessionOptions()
    options.add_session_config_entry("session.dry_run", "1")
    options.add_provider_for_devices([gpurt.get_virtual_device(architecture)], {})
    session = gpurt.InferenceSession(str(folder / "model.onnx"), options)
    small, *between, large = load_feeds(folder)

    def new_plans(*runs):
        before = session.explain().plans
        for feeds in runs:
            session.run(None, feeds)
        return [plan for plan in session.explain().plans if plan not in before]

    _, plans, later = new_plans(small), new_plans(large), new_plans(*between)
    costs = [step.cost for plan in plans for step in plan.steps]
    return {
        "Nodes on the CPU": str(sum(node.provider != CUDA for node in session.explain().placements)),
        "Launches": str(len(plans)),
        "Kernels": str(len(costs)),
        "MB": f"{sum(cost.bytes for cost in costs) / 1e6:,.0f}",
        "Plans for 5 more sizes": str(len(later)),
    }


def cuda_error(folder: Path) -> dict[str, str]:
    """Runs the small input on a GPU, or under `python -m tests.emulator`."""
    path, feeds = str(folder / "model.onnx"), load_feeds(folder)[0]
    error = _relative_error(run(path, feeds, CUDA), oracle_session(path).run(None, feeds))
    return {"Error on CUDA": f"{error:.0e}"}
