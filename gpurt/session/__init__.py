"""Shares a model's nodes among providers, and runs the pieces in order."""

from gpurt.session.executor import Executor
from gpurt.session.explanation import Explanation, OrtEpAssignedSubgraph, Placement

__all__ = ["Executor", "Explanation", "OrtEpAssignedSubgraph", "Placement"]
