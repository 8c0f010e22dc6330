"""Token sampling with temperature, top-k and top-p, with no sort.

Tokens rank by logit, and then by lowest index. `top_k` keeps the first k. Of those, `top_p` keeps the fewest
that together hold that share of their weight, which are the tokens that have less than that share above them.

A token is drawn from all k, by inverting their running sum. If it has too much above it then so has every
token below it, and the next draw is among those above it. An accepted token therefore has the right
distribution, and each round removes half of the remaining weight on average.
"""

import numpy as np

from gpurt import dims, dtypes
from gpurt.dtypes import FLOAT32, FLOAT64, INT64, NDArray
from gpurt.errors import InvalidArgument, NonFiniteLogits
from gpurt.prims.checks import expect, expect_type
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

BAD_SETTINGS = (
    "a row of the sampling settings must hold a finite temperature of 0 or more, a whole top_k of 0 or more, "
    "and, unless the temperature is 0, a top_p in (0, 1] and a draw in [0, 1)"
)
BAD_LOGITS = "the largest logit of a row is not finite"
MAX_VOCABULARY = 2**30

_LIMITS = np.finfo(FLOAT32)
_WORD = 2**64 - 1


def _sample_tokens_reference(logits: NDArray, settings: NDArray) -> NDArray:
    tokens = np.empty((len(logits), 1), INT64)
    for row, (temperature, top_k, top_p, draw) in enumerate(settings.tolist()):
        draws_well = temperature == 0 or (0 < top_p <= 1 and 0 <= draw < 1)
        if not (0 <= temperature < np.inf and top_k >= 0 and top_k.is_integer() and draws_well):
            raise InvalidArgument(f"{BAD_SETTINGS} (found {row})")
        x = logits[row].astype(FLOAT32, copy=False)
        best = x.argmax()
        if not np.isfinite(x[best]):
            raise NonFiniteLogits(f"{BAD_LOGITS} (found {row})")
        if temperature > 0:
            scale = np.float32(min(max(1 / temperature, float(_LIMITS.tiny)), float(_LIMITS.max)))
            kept = _top_k_indices(x, int(top_k))
            best = kept[_sample_top_p(x[kept], np.exp((x[kept] - x[best]) * scale), top_p, draw)]
        tokens[row] = best
    return tokens


def _top_k_indices(x: NDArray, count: int) -> NDArray:
    """Returns the indices of the largest `count` logits, in order of index. A count of 0 is no limit."""
    if not 0 < count < len(x):
        return np.arange(len(x))
    least = np.partition(x, -count)[-count]
    is_kept = x > least
    is_kept[np.flatnonzero(x == least)[: count - is_kept.sum()]] = True
    return np.flatnonzero(is_kept)


def _sample_top_p(x: NDArray, weights: NDArray, top_p: float, draw: float) -> int:
    """Samples an index by rejection from the top-p nucleus, starting from the uniform number `draw`."""
    sums = weights.cumsum(dtype=FLOAT64)
    limit = top_p * sums[-1]
    while True:
        token = int(sums.searchsorted(draw * sums[-1], side="right"))
        if top_p == 1:
            return token
        weights = weights * np.concatenate([x[:token] >= x[token], x[token:] > x[token]])
        sums = weights.cumsum(dtype=FLOAT64)
        if sums[-1] < limit:
            return token
        draw = _next_draw(draw)


def _next_draw(draw: float) -> float:
    """Derives the next uniform number from the 53 bits of this one, by SplitMix64."""
    bits = int(draw * 2**53) + 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return ((bits ^ bits >> 31) >> 11) / 2**53


SAMPLE_TOKENS = Primitive("sample_tokens", _sample_tokens_reference)


def sample_tokens(logits: Tensor, settings: Tensor) -> Tensor:
    """Samples one token from each row of logits [batch, vocabulary], as int64 [batch, 1].

    `settings` is float64 [batch, 4]: the temperature, `top_k`, `top_p`, and a uniform draw, which is the only
    source of randomness. A temperature of 0 is greedy.
    """
    expect_type("the logits", logits, dtypes.HALVES, FLOAT32)
    expect_type("the sampling settings", settings, FLOAT64)
    batch, vocabulary = logits.shape
    fits = vocabulary > 0 and dims.upper_bound(vocabulary) <= MAX_VOCABULARY
    expect(fits, f"a vocabulary must have 1 to {MAX_VOCABULARY} tokens, not {vocabulary}")
    return apply(SAMPLE_TOKENS, [logits, settings], (INT64, (batch, 1)))
