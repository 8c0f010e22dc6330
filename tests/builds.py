"""Compiles a run's kernels for other GPUs than the one at hand."""

import functools
import re
from unittest import mock

import pytest

from gpurt.backends.cuda import lowering as cuda_lowering
from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.kernel import kernels_folder
from gpurt.backends.cuda.steps import Launch
from gpurt.backends.cuda.target import CudaTarget
from tests import emulator
from tests.support import CUDA, session


class Lowered(BaseException):
    """Ends a run as soon as its kernels are known."""


def target_of(architecture):
    hardware = emulator.ARCHITECTURES[f"sm_{architecture}"]
    return CudaTarget(hardware.name, architecture, hardware.multiprocessors, hardware.shared_bytes_per_block)


@functools.cache
def kernel_names():
    """The name of every `__global__` function, so that a test cannot look for one that does not exist."""
    text = "".join(path.read_text("utf-8") for path in kernels_folder().rglob("*.cu*"))
    return set(re.findall(r"__global__ void\s+(?:__\w+__\(.*?\)\s+)*(\w+)\(", text))


def build(model, feeds, architecture, files="gemm/"):
    """Compiles the kernels whose file names hold `files`, and checks their resources."""
    lower, device = cuda_lowering.lower, target_of(architecture)

    def stop(plan, _):
        raise Lowered(lower(plan, device).steps)

    with mock.patch.object(cuda_lowering, "lower", stop), pytest.raises(Lowered) as lowered:
        session(model, CUDA).run(None, feeds)
    steps = lowered.value.args[0]
    launches = [step for step in steps if isinstance(step, Launch) and files in step.kernel.source]
    assert launches
    for launch in launches:
        compiled = compiler.compile_source(launch.kernel.source, architecture)
        log = compiled.log
        assert b"__cuda_syscall" not in compiled.cubin  # a call into the driver, which reserves much memory
        static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        # sm_86 runs the cubins of sm_80, with less shared memory.
        assert static + launch.shared_bytes <= (99 * 1024 if architecture == 80 else device.max_shared_bytes)
        assert "warning" not in log
        if architecture in (80, 90):
            assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}
            assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}
