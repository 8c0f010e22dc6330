"""Telemetry events for custom operator registration. They go only to listeners in this process."""

import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_SESSION_ID = uuid.uuid4().hex


@dataclass(frozen=True)
class TelemetryEvent:
    name: str
    fields: Mapping[str, int | str]
    schema_version: int = 1
    session_id: str = _SESSION_ID  # one for the process, since a registry belongs to no inference session


_listeners: list[Callable[[TelemetryEvent], object]] = []
_is_enabled = True


def add_telemetry_listener(listener: Callable[[TelemetryEvent], object]) -> None:
    _listeners.append(listener)


def remove_telemetry_listener(listener: Callable[[TelemetryEvent], object]) -> None:
    _listeners.remove(listener)


def enable_telemetry_events() -> None:
    global _is_enabled
    _is_enabled = True


def disable_telemetry_events() -> None:
    global _is_enabled
    _is_enabled = False


def emit(event: str, /, **fields: int | str) -> None:
    """Sends an event to every listener, and turns a listener's exception into a warning."""
    for listener in list(_listeners) if _is_enabled else ():
        try:
            listener(TelemetryEvent(event, dict(fields)))
        except Exception as error:
            warnings.warn(f"the telemetry listener {listener!r} raised {error!r}", stacklevel=3)
