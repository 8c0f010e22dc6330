"""gpurt's own operators, which a session adds to a decoder on request (see `graph/decoding.py`)."""

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.graph.decoding import DOMAIN, PLAIN_COLUMNS, WIDE_COLUMNS
from gpurt.ops.registry import operator
from gpurt.prims import Tensor
from gpurt.prims.logit_processing import process_logits, top_logprobs
from gpurt.prims.token_sampling import sample_tokens


@operator("LastPosition", domain=DOMAIN)
def last_position(x: Tensor) -> Tensor:
    """Slices the last token from [batch, length, ...], keeping the axis."""
    p.expect_rank("the output", x, 3)
    p.expect(x.shape[1] > 0, "a sequence of length 0 has no last position")
    return p.narrow(x, 1, x.shape[1] - 1, 1)


@operator("SampleTokens", domain=DOMAIN)
def next_tokens(logits: Tensor, settings: Tensor) -> Tensor:
    """Samples one token for each sequence, from the logits of its last position."""
    last = last_position(logits)
    batch, _, vocabulary = last.shape
    p.expect_shape("the sampling settings", settings, (batch, 4), (1, 4))
    tokens = sample_tokens(p.reshape(last, (batch, vocabulary)), p.broadcast(settings, (batch, 4)))
    return p.reshape(tokens, (batch, 1))


@operator("SampleRows", domain=DOMAIN)
def sample_rows(
    logits: Tensor, rows: Tensor, settings: Tensor, adjustments: Tensor, masks: Tensor
) -> tuple[Tensor, ...]:
    """Samples a token at each position in `rows`, and returns the tokens, logprobs and logprobs' tokens.

    Plain settings are those of `sample_tokens`, and leave the last two outputs empty. Wide ones go on with
    those of `process_logits`, and end with the count for `top_logprobs`.
    """
    p.expect_rank("the sampled rows", rows, 1)
    (count,) = rows.shape
    p.expect_shape("the sampling settings", settings, (count, PLAIN_COLUMNS), (count, WIDE_COLUMNS))
    no_logprobs = [p.literal(np.empty((0, 0), dtype)) for dtype in (dtypes.FLOAT32, dtypes.INT64)]
    if count == 0:  # nothing reads the logits, so the head is dropped
        return p.literal([], dtypes.INT64), *no_logprobs
    raw = _select_rows(logits, rows)
    if settings.shape[1] == PLAIN_COLUMNS:
        return sample_tokens(raw, settings, marks_bad_logits=True), *no_logprobs
    processing = p.narrow(settings, 1, PLAIN_COLUMNS, WIDE_COLUMNS - PLAIN_COLUMNS - 1)
    processed = process_logits(raw, processing, adjustments, masks)
    tokens = sample_tokens(processed, p.narrow(settings, 1, 0, PLAIN_COLUMNS), marks_bad_logits=True)
    return tokens, *top_logprobs(raw, tokens, p.select(settings, 1, WIDE_COLUMNS - 1))


def _select_rows(logits: Tensor, rows: Tensor) -> Tensor:
    """Returns the logits [rows, vocabulary] of the positions `rows`, which ascend."""
    p.expect(logits.rank in (2, 3), f"the logits must have rank 2 or 3, not {logits.rank}")
    p.expect_type("the logits", logits, dtypes.HALVES, dtypes.FLOAT32)
    *leading, vocabulary = logits.shape
    (count,), positions = rows.shape, dims.product(leading)
    p.expect(count <= positions, "there are more sampled rows than positions")
    if count < positions:
        # Last-token slicing can hoist a gather that is applied to the logits as they are.
        axes = [axis for axis, size in enumerate(leading) if size > 1]
        if len(axes) > 1:
            logits = p.reshape(logits, (positions, vocabulary))
        logits = p.gather(logits, rows, axes[0])
    return p.reshape(logits, (count, vocabulary))
