"""The version handshake, by which a plugin says how much of the interface it knows."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

API_VERSION = 32  # that of onnxruntime 1.32
OLDEST_EP_VERSION = 22

Member = TypeVar("Member", bound=Callable[..., Any])


def since(version: int) -> Callable[[Member], Member]:
    """Marks a hook with the API version that added it. A plugin of an older version gets the default."""

    def mark(member: Member) -> Member:
        member.__dict__["since"] = version
        return member

    return mark


class Versioned(Protocol):
    ort_version_supported: int = API_VERSION
