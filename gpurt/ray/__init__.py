"""Runs a model over many rows, on many GPUs and machines, with Ray Data: `docs/guides/batch-jobs.md`."""

from gpurt.extras import needing

with needing("ray", "batch inference"):
    from gpurt.ray.errors import BadRow, BatchError
    from gpurt.ray.job import map_parquet
    from gpurt.ray.predictor import Predictor

__all__ = ["BadRow", "BatchError", "Predictor", "map_parquet"]
