"""The cache of constants in a backend's own form, which all the plans of a session share."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from gpurt.forking import fork_safe_lock

Key = TypeVar("Key", bound=Hashable)
Source = TypeVar("Source")
Stored = TypeVar("Stored")


class WeightStore(Generic[Key, Stored]):
    """Holds each weight once, for as long as any plan refers to it."""

    def __init__(self) -> None:
        self._stored: weakref.WeakValueDictionary[Key, Stored] = weakref.WeakValueDictionary()
        self._lock = fork_safe_lock()

    def get_or_create(
        self, sources: Mapping[Key, Source], create: Callable[[dict[Key, Source]], Mapping[Key, Stored]]
    ) -> dict[Key, Stored]:
        """Returns a weight for each key. One call of `create` makes all that are missing."""
        with self._lock:
            weights = {key: weight for key in sources if (weight := self._stored.get(key)) is not None}
            weights.update(create({key: source for key, source in sources.items() if key not in weights}))
            self._stored.update(weights)
            return weights
