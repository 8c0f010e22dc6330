"""`gpurt exec`: runs a Python program in which `import onnxruntime` imports gpurt."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpurt import standin
from gpurt.cli.plugins import add_plugin_argument, load_plugins
from gpurt.cli.terminal import CommandError
from gpurt.standin.finder import PLUGINS_VARIABLE

_STARTUP = Path(standin.__file__).resolve().with_name("startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--plugin FILE|MODULE] SCRIPT|-m MODULE [ARG...]"
    parser.description = (
        "Run a Python program in which `import onnxruntime` gives gpurt, as it does in the "
        "Python processes that the program starts."
    )
    parser.set_defaults(parser=parser)
    add_plugin_argument(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARG...]",
        help="a Python file, an executable or a command on PATH, and its arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    words = arguments.program[arguments.program[:1] == ["--"] :]
    if not words:
        arguments.parser.error("name a script, or a module with -m")
    command = _resolve_command(words, arguments.is_module)
    search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    plugins = os.pathsep.join(plugin.source for plugin in load_plugins(arguments))
    environment = os.environ | {"PYTHONPATH": search_path, PLUGINS_VARIABLE: plugins}
    if os.name == "nt":  # whose exec does not wait for the program
        return subprocess.call(command, env=environment)
    # The program takes over this process, and so its signals and its exit status.
    os.execve(command[0], command, environment)


def _resolve_command(words: list[str], is_module: bool) -> list[str]:
    """Returns the argv that runs a module, a script or an executable."""
    name = words[0]
    if is_module:
        return [sys.executable, "-m", *words]
    if Path(name).suffix not in (".py", ".pyw", ".pyz") and os.path.isfile(name) and os.access(name, os.X_OK):
        return words
    if os.path.exists(name) and (not os.path.isdir(name) or os.path.exists(Path(name, "__main__.py"))):
        return [sys.executable, "--", *words]
    if installed := shutil.which(name):
        return [installed, *words[1:]]
    raise CommandError(f"there is no script or command {name!r}")
