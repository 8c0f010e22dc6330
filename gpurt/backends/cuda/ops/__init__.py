"""Lowers each primitive to kernel launches, by family. Importing a module registers its lowerings."""

from gpurt.backends.cuda.ops import (  # noqa: F401
    attention,
    calls,
    codebook,
    concat,
    conv,
    gemm,
    grid_sample,
    group_norm,
    indexing,
    iota,
    linalg,
    maps,
    norms,
    pool,
    recurrent,
    reductions,
    rnn,
    sampling,
    softmax,
    sorting,
    views,
)
from gpurt.backends.cuda.ops.registry import declines_fused

__all__ = ["declines_fused"]
