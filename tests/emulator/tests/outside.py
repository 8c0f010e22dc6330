"""Runs CuTe on the host, and Triton's compiler offline."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import cupy
import numpy as np

from .support import load


def run_cute(prelude: str, calls, folder: Path) -> dict[str, list[int]]:
    """Each call prints a line of JSON: a name and its numbers."""
    (folder / "show.cpp").write_text(f"{prelude} int main() {{ {' '.join(calls)} }}")
    cutlass = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    cccl = Path(cupy.__file__).parent / "_core/include/cupy/_cccl/libcudacxx"
    # Unlike the runtime's wheel, Triton's has the headers that a host compiler needs.
    toolkit = importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/include")
    includes = [f"-I{path}" for path in (cutlass, cccl, toolkit)]
    subprocess.run(["c++", "-std=c++17", "-w", *includes, "show.cpp", "-o", "show"], cwd=folder, check=True)
    lines = subprocess.check_output([folder / "show"], text=True).splitlines()
    return dict(json.loads(line) for line in lines if line.startswith("["))


def run_triton(program: str, argument, folder: Path):
    """The program takes its argument as JSON, and prints its result so."""
    (path := folder / "matmul.py").write_text(program)
    variables = os.environ | {"TRITON_CACHE_DIR": str(folder)}
    return json.loads(subprocess.check_output([sys.executable, path, json.dumps(argument)], env=variables))


def launch_triton(ptx: str, shared_bytes: int, threads: int, *arrays) -> None:
    function = load(ptx.encode()).get_function("matmul")
    driver = cupy.cuda.driver
    driver.funcSetAttribute(
        function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
    )
    scratch = [np.uint64(0)] * (ptx.count(".param .u64") - len(arrays))
    function((1,), (threads,), (*arrays, *scratch), shared_mem=shared_bytes)
