"""Token sampling with temperature, top-k, top-p and min-p, with no sort.

Tokens rank by logit, and then by lowest index. `top_k` keeps the first k. Of those, `top_p` keeps the fewest
that together hold that share of their weight, which are the tokens that have less than that share above them.
Of those, `min_p` keeps the tokens with at least that share of the first one's weight.

A token is drawn from all k, by inverting their running sum. If it has too much above it then so has every
token below it, and the next draw is among those above it. If it is below `min_p`, the next is among those
that are not. An accepted token therefore has the right distribution, and each round removes half of the
remaining weight on average.
"""

import math

import numpy as np

from gpurt import dims, dtypes
from gpurt.dtypes import FLOAT32, FLOAT64, INT64, NDArray
from gpurt.errors import InvalidArgument, NonFiniteLogits
from gpurt.prims.checks import expect, expect_type
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

BAD_SETTINGS = (
    "a row of the sampling settings must hold a finite temperature of 0 or more, a whole top_k of 0 or more, "
    "and, unless the temperature is 0, a top_p in (0, 1], a draw in [0, 1) and any min_p in [0, 1]"
)
BAD_LOGITS = "the largest logit of a row is not finite"
MAX_VOCABULARY = 2**30

_LIMITS = np.finfo(FLOAT32)
_WORD = 2**64 - 1
_TILE = 256  # weights that are summed at once, which is much quicker than a running sum


def _sample_tokens_reference(logits: NDArray, settings: NDArray, *, marks_bad_logits: bool) -> NDArray:
    tokens = np.full(len(logits), -1, INT64)
    for row, (temperature, top_k, top_p, draw, *rest) in enumerate(settings.tolist()):
        min_p = rest[0] if rest else 0
        draws_well = temperature == 0 or (0 < top_p <= 1 and 0 <= draw < 1 and 0 <= min_p <= 1)
        if not (0 <= temperature < np.inf and top_k >= 0 and top_k.is_integer() and draws_well):
            raise InvalidArgument(f"{BAD_SETTINGS} (found {row})")
        x = logits[row].astype(FLOAT32, copy=False)
        best = x.argmax()
        if not math.isfinite(x[best]):
            if not marks_bad_logits:
                raise NonFiniteLogits(f"{BAD_LOGITS} (found {row})")
        elif temperature == 0:
            tokens[row] = best
        elif 0 < top_k < len(x):
            kept = top_k_indices(x, int(top_k))
            tokens[row] = kept[_sample(x[kept], x[best], temperature, top_p, min_p, draw)]
        else:
            tokens[row] = _sample(x, x[best], temperature, top_p, min_p, draw)
    return tokens


def top_k_indices(x: NDArray, count: int) -> NDArray:
    """Returns the indices of the largest `count` logits, in order of index."""
    if not 0 < count < len(x):
        return np.arange(min(count, len(x)))
    least = np.partition(x, -count)[-count]
    kept = np.flatnonzero(x >= least)
    spare = len(kept) - count
    return np.delete(kept, np.flatnonzero(x[kept] == least)[-spare:]) if spare else kept


def _sample(x: NDArray, best: np.float32, temperature: float, top_p: float, min_p: float, draw: float) -> int:
    """Samples an index by rejection from the top-p nucleus, starting from the uniform number `draw`."""
    scale = np.float32(min(max(1 / temperature, float(_LIMITS.tiny)), float(_LIMITS.max)))
    weights = np.exp((x - best) * scale)
    limit = top_p * float(weights.sum())
    least = best + math.log(min_p) / scale if min_p else -math.inf
    while True:
        token = _invert_running_sum(weights, draw)
        if x[token] < least:
            weights *= x >= least
        elif top_p == 1:
            return token
        else:
            weights[:token] *= x[:token] >= x[token]
            weights[token:] *= x[token:] > x[token]
            if float(weights.sum()) < limit:
                return token
        draw = _next_draw(draw)


def _invert_running_sum(weights: NDArray, fraction: float) -> int:
    """Returns the index at which the running sum passes `fraction` of the total. Its weight is never 0."""
    ends = np.add.reduceat(weights, np.arange(0, len(weights), _TILE)).cumsum(dtype=FLOAT64)
    target = fraction * ends[-1]
    tile = int(ends.searchsorted(target, side="right"))
    sums = weights[tile * _TILE : (tile + 1) * _TILE].cumsum(dtype=FLOAT64)
    rest = min(target - (ends[tile - 1] if tile else 0), math.nextafter(sums[-1], 0))
    return tile * _TILE + int(sums.searchsorted(rest, side="right"))


def _next_draw(draw: float) -> float:
    """Derives the next uniform number from the 53 bits of this one, by SplitMix64."""
    bits = int(draw * 2**53) + 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _WORD
    return ((bits ^ bits >> 31) >> 11) / 2**53


SAMPLE_TOKENS = Primitive("sample_tokens", _sample_tokens_reference)


def sample_tokens(logits: Tensor, settings: Tensor, *, marks_bad_logits: bool = False) -> Tensor:
    """Samples one token from each row of logits [batch, vocabulary], as int64 [batch].

    `settings` is float64 [batch, 4 or 5]: the temperature, `top_k`, `top_p`, a uniform draw, which is the
    only source of randomness, and `min_p`. A temperature of 0 is greedy. A row whose largest logit is not
    finite fails the run, or with `marks_bad_logits` gets the token -1.
    """
    expect_type("the logits", logits, dtypes.HALVES, FLOAT32)
    expect_type("the sampling settings", settings, FLOAT64)
    batch, vocabulary = logits.shape
    fits = vocabulary > 0 and dims.upper_bound(vocabulary) <= MAX_VOCABULARY
    expect(fits, f"a vocabulary must have 1 to {MAX_VOCABULARY} tokens, not {vocabulary}")
    return apply(SAMPLE_TOKENS, [logits, settings], (INT64, (batch,)), marks_bad_logits=marks_bad_logits)
