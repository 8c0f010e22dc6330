"""MoEGroupRouter: DeepSeek-V3's sigmoid router, which picks the best groups of experts before the experts."""

import math
from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.generic import gather_along
from gpurt.prims.sorting import sort_order


@operator("MoEGroupRouter", domain=MICROSOFT)
def moe_group_router(
    logits: Tensor,
    expert_bias: Tensor,
    projection_weight: Tensor | None = None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the chosen experts' log scores as logits for MoE, then all scores with and without the bias."""
    dtype = logits.dtype
    p.expect_type("logits", logits, FLOAT32, dtypes.HALVES)
    p.expect(logits.rank >= 2, f"logits has shape {dims.show(logits.shape)}, but needs two axes or more")
    rows = p.widen(p.reshape(logits, (dims.product(logits.shape[:-1]), logits.shape[-1])))
    if projection_weight is not None:
        p.common_type([logits, projection_weight])
        p.expect_rank("projection_weight", projection_weight, 2)
        rows = p.matmul(rows, p.swap_axes(p.widen(projection_weight)))
    tokens, experts = rows.shape
    p.expect_type("expert_bias", expert_bias, FLOAT32)
    p.expect_shape("expert_bias", expert_bias, (experts,))
    p.expect(
        min(top_k, n_group, topk_group, group_topk) > 0, "the counts of experts and groups must be positive"
    )
    p.expect(
        experts % n_group == 0 and topk_group <= n_group and top_k <= experts,
        f"cannot take {top_k} experts from {topk_group} of {n_group} equal groups of {dims.show(rows.shape)}",
    )
    p.expect(n_group == 1 or not any(used_outputs[1:]), "the full scores need n_group=1")

    scores = p.sigmoid(rows)
    candidates = biased = scores + expert_bias
    group_size = experts // n_group
    if topk_group < n_group:
        groups = p.reshape(biased, (tokens, n_group, group_size))
        best = gather_along(groups, sort_order(groups, min(group_topk, group_size), descending=True))
        is_open = _top_k_mask(p.select(p.reduce("sum", best, [2]), 2, 0), topk_group)
        candidates = p.reshape(p.where(p.unsqueeze(is_open, 2), groups, -math.inf), biased.shape)
    is_chosen = _top_k_mask(candidates, min(top_k, topk_group * group_size))
    routed = p.where(is_chosen, p.log(p.maximum(scores, 1e-20)), router_sentinel)
    return p.cast(routed, dtype), biased, scores


def _top_k_mask(scores: Tensor, k: Dim) -> Tensor:
    """Returns whether each score is among the `k` highest of its row. Of equal ones, the first wins."""
    chosen = p.unsqueeze(sort_order(scores, k, descending=True), 1)
    return p.select(p.reduce("max", p.equal(chosen, p.iota(scores.shape[1], 0, 2)), [2]), 2, 0)
