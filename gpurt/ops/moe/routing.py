"""Top-k routing: which experts each token goes to, and the weight of each in its output."""

import math

from gpurt import dims
from gpurt import prims as p
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along
from gpurt.prims.sorting import sort_order

_JITTER = 0.01  # of Phi-3.5's router; the operator has no attribute for it


def route(
    logits: Tensor, given_weights: Tensor | None, k: int, *, normalizes: bool, is_sparse_mixer: bool
) -> tuple[Tensor, Tensor]:
    """Returns each token's int64 top-k experts and their float32 routing weights, both [tokens, k]."""
    experts = logits.shape[1]
    p.expect(1 <= k <= experts, f"k is {k}, but there are {dims.traced_value(experts)} experts")
    # From the lowest to the highest. Of equal logits the later expert wins, as in onnxruntime.
    choices = p.narrow(sort_order(logits), 1, experts - k, k)
    if given_weights is not None:
        p.expect_shape("router_weights", given_weights, logits.shape)
        weights = p.widen(gather_along(given_weights, choices))
    elif is_sparse_mixer:
        p.expect(k == 2, f"use_sparse_mixer needs k=2, not {k}")
        return choices, _sparse_mixer_weights(p.widen(logits), choices)
    elif normalizes:
        return choices, p.softmax(p.widen(gather_along(logits, choices)))
    else:
        weights = gather_along(p.softmax(p.widen(logits)), choices)
    if normalizes:
        total = p.reduce("sum", weights, [1])
        weights = p.where(p.equal(total, 0), 0, weights / total)
    return choices, weights


def _sparse_mixer_weights(logits: Tensor, choices: Tensor) -> Tensor:
    """Returns each chosen expert's softmax among only the experts whose logits are close below its own."""
    rivals, own = p.unsqueeze(logits, 1), p.unsqueeze(gather_along(logits, choices), 2)
    is_far = (own - rivals) / p.maximum(abs(rivals), own) > 2 * _JITTER
    is_best = p.equal(p.iota(logits.shape[1]), p.unsqueeze(p.narrow(choices, 1, 1, 1), 2))
    is_taken = is_best & p.literal([[True], [False]])
    return 1 / p.reshape(
        p.reduce("sum", p.exp(p.where(is_far | is_taken, -math.inf, rivals - own)), [2]), choices.shape
    )
