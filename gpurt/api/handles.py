"""Objects that the experimental functions can release."""

from typing import Generic, TypeVar

Contents = TypeVar("Contents")


class Handle(Generic[Contents]):
    """Holds an object until it is released, after which any use raises."""

    def __init__(self, contents: Contents) -> None:
        self._held: Contents | None = contents

    @property
    def _contents(self) -> Contents:
        if self._held is None:
            raise RuntimeError(f"this {type(self).__name__} has been released")
        return self._held

    def _release(self) -> None:
        self._held = None
