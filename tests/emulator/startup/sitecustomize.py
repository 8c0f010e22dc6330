"""Installs the emulator in each process under `python -m tests.emulator`, which puts this on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

STARTUP = os.path.dirname(__file__)
CHECKOUT = os.path.normpath(os.path.join(STARTUP, "../../.."))


def install_emulator():
    sys.path.insert(0, CHECKOUT)
    from tests import emulator

    # The checkout's gpurt serves only where none is installed, and the program may have its own `tests`.
    sys.path.append(sys.path.pop(0))
    del sys.modules["tests"]
    emulator.when_imported("tests", lambda tests: setattr(tests, "emulator", emulator))
    emulator.install(
        os.environ["GPURT_EMULATOR_ARCH"],
        gpus=int(os.environ["GPURT_EMULATOR_GPUS"]),
        driver=os.environ["GPURT_EMULATOR_DRIVER"],
    )


def run_hidden_sitecustomize():
    elsewhere = [folder for folder in sys.path if folder != STARTUP]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "GPURT_EMULATOR_ARCH" in os.environ:
    install_emulator()
run_hidden_sitecustomize()
