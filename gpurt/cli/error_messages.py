"""Puts errors in the command line's terms: flags for Python's names, and close matches for mistyped words."""

import argparse
import errno
import re
from pathlib import Path
from typing import Any, NoReturn

from gpurt.cli.terminal import one_line
from gpurt.wording import closest, did_you_mean
from gpurt.wrong_files import explain_missing

# The library's next steps that a flag stands for.
_AS_FLAGS = {
    "`gpurt.load_plugin(FILE)`": "`--plugin FILE`",
    "Feed other sizes": "Give other sizes with --dim, --shape or -i",
    "choose with ModelPackageContext.select_component": (
        "a command runs a package of one, so choose in Python, with ModelPackageContext.select_component"
    ),
}
_TRTEXEC_FLAGS = {"--fp16": "--option use_float16=1"}


class CommandParser(argparse.ArgumentParser):
    """A parser whose errors are one line, which names the closest command, choice or flag."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"gpurt: error: {one_line(message)} (see `{self.prog} --help`)\n")

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        """Refuses unknown arguments in the subcommand's own parser, which knows the flags that it takes."""
        arguments, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            flag = unknown[0].partition("=")[0]
            known = [each for action in self._actions for each in action.option_strings]
            match = ("--option" in known and _TRTEXEC_FLAGS.get(flag)) or closest(flag, known)
            hint = f"; did you mean {match}?" if match else ""
            if not flag.startswith("-"):
                hint = "; quote text that has spaces, and repeat a flag for each of its values"
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        return arguments, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            choices = list(map(str, action.choices))
            hint = f"{did_you_mean(value, choices)}; choose from {', '.join(choices)}"
            raise argparse.ArgumentError(action, f"invalid choice: {value!r}{hint}")


def describe(error: Exception) -> str:
    """Returns an expected error as one line."""
    text = _describe_os_error(error) if isinstance(error, OSError) else str(error) or type(error).__name__
    return in_flag_terms(f"{text}; try smaller sizes" if isinstance(error, MemoryError) else text)


def in_flag_terms(text: str) -> str:
    """Returns a library's message as one line, with flags for the Python calls that it suggests."""
    for in_python, as_flags in _AS_FLAGS.items():
        text = text.replace(in_python, as_flags)
    return one_line(text)


def with_flags(error: Exception, arguments: argparse.Namespace) -> str:
    """Returns the error's text with each keyword that a flag sets, such as `top_p`, written as that flag."""

    def as_flag(word: re.Match[str]) -> str:
        return f"--{word[0].replace('_', '-')}" if word[0] in vars(arguments) else word[0]

    return re.sub(r"^[a-z]+(?= must )|(?<![^\s(])[a-z]+(_[a-z]+)+(?![^\s,;)])", as_flag, str(error))


def _describe_os_error(error: OSError) -> str:
    if not isinstance(error.filename, str):
        return str(error)
    text = f"{error.filename}: {error.strerror}"
    return f"{text}. {explain_missing(Path(error.filename))}" if error.errno == errno.ENOENT else text
