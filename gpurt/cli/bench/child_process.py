"""Runs a measurement in a new process, so that no earlier one has warmed or filled anything."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from gpurt.cli.terminal import CommandError, show_warnings_plainly


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_child) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise CommandError(
                "the process that ran the model died, perhaps for lack of memory; try smaller sizes"
            ) from None


def _start_child() -> None:
    os.dup2(2, 1)  # what a plugin or a library prints is no part of the report
    show_warnings_plainly()
