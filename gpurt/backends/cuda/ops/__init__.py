"""The host's side of the kernels, by family. Importing a module registers its lowerings."""

from gpurt.backends.cuda.ops import (  # noqa: F401
    attention,
    calls,
    codebook,
    conv,
    determinant,
    fourier,
    gemm,
    generic,
    group_norm,
    maps,
    norms,
    pool,
    random,
    reductions,
    sampling,
    scatter,
    softmax,
    sorting,
    stateful,
    suppression,
    tokens,
)
from gpurt.backends.cuda.ops.registry import declines_fused

__all__ = ["declines_fused"]
