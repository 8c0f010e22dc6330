"""Lowers token sampling and random bits: the host's side of `kernels/sampling/`."""

import numpy as np

from gpurt import dims, dtypes, errors
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.prims import Node
from gpurt.prims.random import RANDOM_BITS
from gpurt.prims.token_sampling import BAD_LOGITS, BAD_SETTINGS, SAMPLE_TOKENS

_WARPS = 32  # of a block that samples tokens
_TILE = 256  # logits for one warp
_RANDOM_THREADS = 256
_PHILOX_WORDS = 4  # that one thread generates


@lowers(SAMPLE_TOKENS)
def lower_sample_tokens(builder: StepBuilder, node: Node) -> None:
    logits, settings = map(builder.view, node.operands)
    batch, vocabulary = logits.shape
    rows, tiles = dims.upper_bound(batch), dims.ceil_div(dims.upper_bound(vocabulary), _TILE)
    ranks, masses = (builder.scratch(dtype, (rows, tiles)) for dtype in (dtypes.UINT64, dtypes.FLOAT32))
    builder.launch(
        CudaKernel.of(
            "sampling/token_sampling.cu", "sample_tokens", T=logits.dtype, WARPS=_WARPS, TILE=_TILE
        ),
        rows * dims.ceil_div(tiles, _WARPS),
        _WARPS * WARP,
        *((reads(view), *view.strides) for view in (logits, settings)),
        *(writes(builder.result(node.outputs[0])), batch, vocabulary),
        *(writes(ranks), writes(masses), writes(builder.counters(rows))),
        *(builder.check(BAD_SETTINGS), builder.check(BAD_LOGITS, error=errors.NonFiniteLogits)),
    )


@lowers(RANDOM_BITS)
def lower_random_bits(builder: StepBuilder, node: Node) -> None:
    number, result = builder.view(node.operands[0]), builder.result(node.outputs[0])
    builder.launch(
        CudaKernel.of("sampling/philox.cu", "random_bits", THREADS=_RANDOM_THREADS, WORDS=_PHILOX_WORDS),
        builder.grid_for(result.size, _RANDOM_THREADS * _PHILOX_WORDS),
        _RANDOM_THREADS,
        *(reads(number), writes(result), result.size, np.uint64(node.attributes["key"])),
    )
