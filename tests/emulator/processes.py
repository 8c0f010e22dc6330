"""Runs Python in a child process, on an emulated machine of its own."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

_CHECKOUT = Path(__file__).parents[2]


def run_on(machine: str, code: str, **variables: str) -> subprocess.CompletedProcess:
    """Runs `code`. `machine` holds options of `python -m tests.emulator`, as in `--gpus 2 --driver old`."""
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return subprocess.run(
        [sys.executable, "-m", "tests.emulator", *shlex.split(machine), "/dev/stdin"],
        input=code,
        cwd=_CHECKOUT,
        env=inherited | variables,
        capture_output=True,
        text=True,
        check=False,
    )
