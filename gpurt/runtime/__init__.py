"""Traces, plans and replays a group of nodes on a backend. Both built-in providers are built on it."""

from gpurt.runtime.backend import Backend, Executable, PlanTooLarge
from gpurt.runtime.provider import EngineEp

__all__ = ["Backend", "EngineEp", "Executable", "PlanTooLarge"]
