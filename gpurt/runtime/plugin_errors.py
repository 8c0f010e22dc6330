"""Turns an exception from a plugin's code into one of gpurt's errors, which names the plugin."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpurt import errors

_PACKAGE = Path(errors.__file__).parent
OWN_ERRORS = tuple(kind for kind in vars(errors).values() if isinstance(kind, type))


def blamed(error: Exception, culprit: str) -> Exception:
    """Returns a plugin's exception as a gpurt error whose message names `culprit`.

    gpurt's own classes are kept, so that a plugin can raise `InvalidArgument`. The rest become `Fail`.
    """
    kind = next((kind for kind in OWN_ERRORS if isinstance(error, kind)), None)
    if kind is None:
        return errors.Fail(f"{culprit} raised {type(error).__name__}: {error}{_plugin_line(error)}")
    return kind(f"{culprit}: {error}")  # type: ignore[no-any-return]


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Re-raises any exception from the body as a gpurt error that names `culprit`."""
    try:
        yield
    except Exception as error:
        raise blamed(error, culprit) from error


def _plugin_line(error: Exception) -> str:
    """Returns " (ops.py, line 7)" for the last line that ran in the file that gpurt called, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    files = (frame.filename for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE))
    if (file := next(files, None)) is None:
        return ""
    line = [frame.lineno for frame in frames if frame.filename == file][-1]
    return f" ({Path(file).name}, line {line})"
