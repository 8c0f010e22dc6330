"""Partitions a model among providers and compiles it, and saves and restores compiled models."""

from gpurt.session.executor import SessionExecutor
from gpurt.session.explanation import Explanation, OrtEpAssignedSubgraph, Placement

__all__ = ["Explanation", "OrtEpAssignedSubgraph", "Placement", "SessionExecutor"]
