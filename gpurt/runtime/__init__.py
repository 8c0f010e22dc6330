"""Traces, plans and replays a group of nodes on a backend. Both built-in providers are built on it."""

from gpurt.runtime.backend import Backend, Executable, PlanTooLarge
from gpurt.runtime.provider import BuiltInEp

__all__ = ["Backend", "BuiltInEp", "Executable", "PlanTooLarge"]
