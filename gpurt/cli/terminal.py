"""Errors, tables and JSON for the subcommands, and safe display of text that came from a model."""

import argparse
import contextlib
import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import TextIO

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PRECISIONS = ("float32", "float16", "bfloat16", "int4")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_reserved_streams: list[TextIO] = []


class CommandError(Exception):
    """A failure that the user can mend, shown as one line."""


def print_status(text: str) -> None:
    print(text, file=sys.stderr)


def without_controls(text: str) -> str:
    """`text` without the characters that a terminal would obey rather than show."""
    return _CONTROLS.sub("", text)


def one_line(text: str) -> str:
    return without_controls(" ".join(text.split()))


def printable(text: str) -> str:
    """Returns `text` on one line, with each unprintable character escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show_warnings_plainly() -> None:
    """Prints each warning as one line, with no source location."""
    warnings.showwarning = lambda message, *_, **__: print_status(f"gpurt: warning: {one_line(str(message))}")
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(logging.Formatter("gpurt: warning: %(message)s"))


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


@contextlib.contextmanager
def reserving_stdout() -> Iterator[None]:
    """Keeps standard output for `print_json`. What plugins and libraries print goes to standard error."""
    _reserved_streams.append(sys.stdout)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _reserved_streams.pop()


def print_json(report: object) -> None:
    stream = _reserved_streams[0] if _reserved_streams else sys.stdout
    print(json.dumps(report, indent=2, allow_nan=False), file=stream, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
