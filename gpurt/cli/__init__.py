"""The `gpurt` command. A subcommand is a module with `add_arguments` and `run`, which may return a status."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from gpurt import PackageError, errors
from gpurt.cli import (
    batch,
    bench,
    cache,
    check,
    compile,
    doctor,
    exec,
    generate,
    inspect,
    package,
    run,
    serve,
    tune,
)
from gpurt.cli.error_messages import CommandParser, describe
from gpurt.cli.plugins import load_plugins, resolve_provider
from gpurt.cli.terminal import CommandError, one_line, reserving_stdout, show_warnings_plainly
from gpurt.extras import MissingExtraError
from gpurt.version import __version__

_SUBCOMMANDS = {
    run: "run a model on files or on random inputs",
    bench: "time a model, beside onnxruntime",
    tune: "find the fastest kernels for a model on this GPU",
    inspect: "show where a model's nodes run, its fusions and its plan",
    check: "compare a model's results with onnxruntime's, or CUDA's with numpy's",
    exec: "run a Python program with gpurt as its onnxruntime",
    batch: "run a model over Parquet files, on many GPUs or machines",
    generate: "answer a prompt with a language model",
    serve: "serve a language model over OpenAI's HTTP API",
    package: "build, show or verify a folder that holds a model for several kinds of hardware",
    compile: "compile a model for one GPU architecture",
    cache: "show or clear the caches",
    doctor: "check this machine's GPUs, driver and libraries",
}
_RUNTIME_ERRORS = [
    kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)
]
_EXPECTED_ERRORS: tuple[type[Exception], ...] = (
    CommandError,
    MissingExtraError,
    PackageError,
    OSError,
    MemoryError,
    *_RUNTIME_ERRORS,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = CommandParser(
        prog="gpurt", description="Run ONNX models on an NVIDIA GPU, or on numpy without one."
    )
    parser.add_argument("--version", action="version", version=f"gpurt {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module, summary in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(module.__name__.rpartition(".")[2], help=summary)
        subparser.set_defaults(run=getattr(module, "run", None))  # `package` has one for each action
        module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can hold or write what the locale cannot encode
    try:
        with (
            warnings.catch_warnings(),
            _unwinding_on_sigterm(),
            reserving_stdout() if getattr(arguments, "json", False) else contextlib.nullcontext(),
        ):
            show_warnings_plainly()
            load_plugins(arguments)
            if getattr(arguments, "provider", None) is not None:
                arguments.provider = resolve_provider(arguments.provider)
            return int(arguments.run(arguments) or 0)
    except argparse.ArgumentTypeError as error:
        parser.exit(2, f"gpurt: error: {one_line(str(error))}\n")
    except BrokenPipeError:  # the reader has gone, as `head` does; spare Python's last flush the same fate
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except _EXPECTED_ERRORS as error:
        print(f"gpurt: error: {describe(error)}", file=sys.stderr)
        return 1


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, so that staged files and child processes are cleaned up."""
    if threading.current_thread() is not threading.main_thread():  # which alone may set a handler
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
