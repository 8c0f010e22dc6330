"""Lowers logit processing, token sampling, log-probabilities and random bits (`kernels/sampling/`)."""

import numpy as np

from gpurt import dims, dtypes, errors
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP, CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import Argument, reads, writes
from gpurt.plan.views import StridedView
from gpurt.prims import Node
from gpurt.prims.logit_processing import (
    BAD_COUNT,
    BAD_INDICES,
    MAX_TOP_LOGPROBS,
    PROCESS_LOGITS,
    TOP_LOGPROBS,
)
from gpurt.prims.random import RANDOM_BITS
from gpurt.prims.token_sampling import BAD_LOGITS, BAD_SETTINGS, SAMPLE_TOKENS

_WARPS = 32  # of a block that samples tokens
_TILE = 256  # logits for one warp
_PROCESSING_THREADS = 1024  # large blocks, since each reads all of its row's adjustments
_PROCESSED_PER_THREAD = 8
_RANDOM_THREADS = 256
_PHILOX_WORDS = 4  # that one thread generates


@lowers(PROCESS_LOGITS)
def lower_process_logits(builder: StepBuilder, node: Node) -> None:
    logits, settings = map(builder.view, node.operands[:2])
    adjustments, masks = map(builder.dense, node.operands[2:])
    rows, vocabulary = map(dims.upper_bound, logits.shape)
    builder.launch(
        CudaKernel.of(
            "sampling/logit_processing.cu",
            "process_logits",
            T=logits.dtype,
            THREADS=_PROCESSING_THREADS,
            PER_THREAD=_PROCESSED_PER_THREAD,
        ),
        rows * dims.ceil_div(vocabulary, _PROCESSING_THREADS * _PROCESSED_PER_THREAD),
        _PROCESSING_THREADS,
        *((reads(view), *view.strides) for view in (logits, settings)),
        *(reads(adjustments), adjustments.shape[0], reads(masks), *masks.shape),
        *(writes(builder.result(node.outputs[0])), *logits.shape, builder.check(BAD_INDICES)),
    )


@lowers(SAMPLE_TOKENS)
def lower_sample_tokens(builder: StepBuilder, node: Node) -> None:
    logits, settings = map(builder.view, node.operands)
    _launch_over_tiles(
        builder,
        CudaKernel.of(
            "sampling/token_sampling.cu", "sample_tokens", T=logits.dtype, WARPS=_WARPS, TILE=_TILE
        ),
        logits,
        (reads(settings), *settings.strides),
        writes(builder.result(node.outputs[0])),
        *(builder.check(BAD_SETTINGS), builder.check(BAD_LOGITS, error=errors.NonFiniteLogits)),
        *(np.int32(settings.shape[1] > 4), np.int32(node.attributes["marks_bad_logits"])),
    )


@lowers(TOP_LOGPROBS)
def lower_top_logprobs(builder: StepBuilder, node: Node) -> None:
    logits, chosen, counts = map(builder.view, node.operands)
    constants = {"WARPS": _WARPS, "TILE": _TILE, "MAX_COUNT": MAX_TOP_LOGPROBS}
    _launch_over_tiles(
        builder,
        CudaKernel.of("sampling/top_logprobs.cu", "top_logprobs", T=logits.dtype, **constants),
        logits,
        *((reads(view), *view.strides) for view in (chosen, counts)),
        *(writes(builder.result(output)) for output in node.outputs),
        builder.check(BAD_COUNT),
    )


def _launch_over_tiles(
    builder: StepBuilder, kernel: CudaKernel, logits: StridedView, *arguments: Argument
) -> None:
    """Launches a kernel whose first argument is a `LogitRows`, with a warp for each tile of the logits."""
    batch, vocabulary = logits.shape
    rows, tiles = dims.upper_bound(batch), dims.ceil_div(dims.upper_bound(vocabulary), _TILE)
    ranks, masses = (builder.scratch(dtype, (rows, tiles)) for dtype in (dtypes.UINT64, dtypes.FLOAT32))
    scratch = writes(ranks), writes(masses), writes(builder.counters(rows))
    logit_rows = reads(logits), *logits.strides, batch, vocabulary, *scratch
    builder.launch(kernel, rows * dims.ceil_div(tiles, _WARPS), _WARPS * WARP, logit_rows, *arguments)


@lowers(RANDOM_BITS)
def lower_random_bits(builder: StepBuilder, node: Node) -> None:
    number, result = builder.view(node.operands[0]), builder.result(node.outputs[0])
    builder.launch(
        CudaKernel.of("sampling/philox.cu", "random_bits", THREADS=_RANDOM_THREADS, WORDS=_PHILOX_WORDS),
        builder.grid_for(result.size, _RANDOM_THREADS * _PHILOX_WORDS),
        _RANDOM_THREADS,
        *(reads(number), writes(result), result.size, np.uint64(node.attributes["key"])),
    )
