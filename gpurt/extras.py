"""Errors that say how to install an optional part of gpurt."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A feature needs packages that one of gpurt's extras installs."""


def install_command(extra: str) -> str:
    """gpurt is not on PyPI, so the command names a path."""
    return f'`pip install ".[{extra}]"` in gpurt\'s checkout'


@contextmanager
def needing(extra: str, feature: str) -> Iterator[None]:
    """Explains an import in the block that fails because a package is absent or too old."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        message = f"{feature} needs the {extra} extra ({error}): run {install_command(extra)}"
        raise MissingExtraError(message, name=error.name) from error
