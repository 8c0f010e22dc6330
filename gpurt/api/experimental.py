"""Functions that are not stable yet, fetched by a name that says which signature the caller expects.

Adding one takes the current API version. Changing a signature takes a new name at the current version. A name
that is removed, or promoted to the stable API, goes into `RETIRED` and is never used again.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from gpurt.ep.versioning import API_VERSION

Function = TypeVar("Function", bound=Callable[..., Any])

RETIRED: frozenset[str] = frozenset()
_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def experimental(target: str, *, since: int) -> Callable[[Function], Function]:
    """Publishes `some_function` as `<target>_SomeFunction_SinceV<since>`."""

    def publish(function: Function) -> Function:
        name = f"{target}_{function.__name__.title().replace('_', '')}_SinceV{since}"
        if name in _FUNCTIONS or name in RETIRED or since > API_VERSION:
            raise ValueError(f"{name} is taken, retired, or of a version that does not exist yet")
        _FUNCTIONS[name] = function
        return function

    return publish


def get_experimental_function(name: str | None) -> Callable[..., Any] | None:
    """Returns the experimental function of exactly this name, or None."""
    return _FUNCTIONS.get(name or "")


def get_experimental_function_names() -> list[str]:
    return sorted(_FUNCTIONS)
