"""Turns an exception from a plugin's code into one of gpurt's errors, which names the plugin."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpurt import errors

_OWN_ERRORS = tuple(kind for kind in vars(errors).values() if isinstance(kind, type))


def blamed(error: Exception, culprit: str) -> Exception:
    """Returns a plugin's exception as a gpurt error whose message names `culprit`.

    gpurt's own classes are kept, so that a plugin can raise `InvalidArgument`. The rest become `Fail`.
    """
    kind = next((kind for kind in _OWN_ERRORS if isinstance(error, kind)), None)
    if kind is None:
        return errors.Fail(f"{culprit} raised {type(error).__name__}: {error}")
    return kind(f"{culprit}: {error}")  # type: ignore[no-any-return]


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Re-raises any exception from the body as a gpurt error that names `culprit`."""
    try:
        yield
    except Exception as error:
        raise blamed(error, culprit) from error
