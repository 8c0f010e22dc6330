"""What surrounds token sampling in a server: penalties, biases and masks before it, logprobs after it."""

import numpy as np

from gpurt.dtypes import FLOAT32, INT32, INT64, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims.checks import expect, expect_rank, expect_type
from gpurt.prims.tape import apply, record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.token_sampling import top_k_indices

MAX_TOP_LOGPROBS = 20
BAD_INDICES = "a row of the sampling settings names token adjustments or a token mask that do not exist"
BAD_COUNT = f"a row of the sampling settings must ask for -1 to {MAX_TOP_LOGPROBS} top log-probabilities"

_MAX_VOCABULARY = 2**24  # an adjustment holds its token as a float32


def _process_logits_reference(
    logits: NDArray, settings: NDArray, adjustments: NDArray, masks: NDArray
) -> NDArray:
    result = logits.astype(FLOAT32)
    for row, (repetition, presence, frequency, start, end, mask) in enumerate(settings.tolist()):
        if not (0 <= start <= end <= len(adjustments) and -1 <= mask < len(masks)):
            raise InvalidArgument(f"{BAD_INDICES} (found {row})")
        x, own = result[row], adjustments[int(start) : int(end)]
        if len(own):
            tokens, counts, biases = own[(own[:, 0] >= 0) & (own[:, 0] < len(x))].T
            tokens = tokens.astype(INT64)
            y = x[tokens] + biases
            y = np.where(counts < 0, y, np.where(y > 0, y / repetition, y * repetition))
            x[tokens] = np.where(counts > 0, y - (frequency * counts + presence), y)
        if mask >= 0:
            words = np.ascontiguousarray(masks[int(mask)])
            is_allowed = np.unpackbits(words.view(np.uint8), count=len(x), bitorder="little")
            np.putmask(x, is_allowed == 0, -np.inf)
    return result


def _top_logprobs_reference(logits: NDArray, chosen: NDArray, counts: NDArray) -> tuple[NDArray, NDArray]:
    tokens = np.full((len(logits), 1 + MAX_TOP_LOGPROBS), -1, INT64)
    logprobs = np.full(tokens.shape, -np.inf, FLOAT32)
    for row, (token, count) in enumerate(zip(chosen.tolist(), counts.tolist(), strict=True)):
        if not -1 <= count <= MAX_TOP_LOGPROBS:
            raise InvalidArgument(f"{BAD_COUNT} (found {row})")
        if count < 0 or token < 0:
            continue
        x = logits[row].astype(FLOAT32, copy=False)
        if np.isfinite(best := x.max()):
            top = top_k_indices(x, int(count))
            listed = np.concatenate([[token], top[np.argsort(-x[top], kind="stable")]])
            tokens[row, : len(listed)] = listed
            logprobs[row, : len(listed)] = x[listed] - best - np.log(np.exp(x - best).sum())
    return logprobs, tokens


PROCESS_LOGITS = Primitive("process_logits", _process_logits_reference)
TOP_LOGPROBS = Primitive("top_logprobs", _top_logprobs_reference)


def process_logits(logits: Tensor, settings: Tensor, adjustments: Tensor, masks: Tensor) -> Tensor:
    """Applies biases, then penalties, then masks to logits [rows, vocabulary], in float32.

    Args:
        settings: float64 [rows, 6]: the repetition, presence and frequency penalties, the start and end of
            the row's adjustments, and the index of its mask or -1.
        adjustments: float32 [n, 3]: a token, its count, and its bias. The count is of the reply alone: 0
            means that only the prompt has the token, and -1 that neither has. A row lists a token once.
        masks: int32 [m, words]: bit `t % 32` of word `t // 32` allows token t.
    """
    expect_type("the token adjustments", adjustments, FLOAT32)
    expect_type("the token masks", masks, INT32)
    expect_rank("the token masks", masks, 2)
    expect(adjustments.shape[1:] == (3,), "the token adjustments must have shape [n, 3]")
    expect(logits.shape[1] <= _MAX_VOCABULARY, f"token adjustments reach only {_MAX_VOCABULARY} tokens")
    return apply(PROCESS_LOGITS, [logits, settings, adjustments, masks], (FLOAT32, logits.shape))


def top_logprobs(logits: Tensor, chosen: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    """Returns log-probabilities and their tokens: a row's `chosen` token, then its `counts` likeliest.

    What is left of a row's `1 + MAX_TOP_LOGPROBS` columns holds -inf and -1. That is all of them if its
    count or its token is -1, or its largest logit is not finite.
    """
    shape = (logits.shape[0], 1 + MAX_TOP_LOGPROBS)
    return record(TOP_LOGPROBS, [logits, chosen, counts], [(FLOAT32, shape), (INT64, shape)])
