"""Errors that say how to install an optional part of gpurt."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """A feature needs packages that one of gpurt's extras installs."""


def install_command(extra: str) -> str:
    """Returns the pip command for an extra. gpurt is not on PyPI, so it names a path."""
    return f'`pip install ".[{extra}]"` in gpurt\'s checkout'


@contextmanager
def needing(extra: str, feature: str) -> Iterator[None]:
    """Turns an ImportError in the block into one that says which extra to install."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        message = f"{feature} needs the {extra} extra ({error}): run {install_command(extra)}"
        raise MissingExtraError(message, name=error.name) from error
