"""The relative position biases of T5 and its kin, as onnxruntime's optimiser fuses them."""

import numpy as np

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import NDArray
from gpurt.ops.packed import restore_padding
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor

_MAX_DISTANCE = 1 << 20  # there is a table with an entry for each


@operator("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(
    table: Tensor, query_length: Tensor, key_length: Tensor, *, max_distance: int, is_bidirectional: int = 0
) -> Tensor:
    """Returns T5's bias [1, heads, queries, keys]. The table is stored heads first, whatever its shape."""
    p.expect_type("the table", table, dtypes.FLOATS)
    p.expect_rank("the table", table, 2)
    buckets, heads = map(int, table.shape)
    queries, keys = (p.known_dims(p.reshape(each, ()))[0] for each in (query_length, key_length))
    p.expect(queries >= 0 and keys >= 0, "a length is negative")
    by_offset = _buckets_by_offset(buckets, max_distance, bool(is_bidirectional))
    biases = p.gather(p.reshape(table, (heads, buckets)), p.literal(by_offset), 1)
    offsets = p.clip(p.iota(keys) - p.unsqueeze(p.iota(queries), 1), -max_distance, max_distance)
    return p.unsqueeze(p.gather(biases, offsets + max_distance, 1), 0)


def _buckets_by_offset(buckets: int, max_distance: int, is_bidirectional: bool) -> NDArray:
    """Returns the bucket of each offset of a key from its query, from `-max_distance` to `max_distance`.

    Half of a side's buckets hold one distance each, and the others grow geometrically. The arithmetic is T5's
    own, in float32, because distances fall exactly on the edges of buckets.
    """
    per_side = buckets // 2 if is_bidirectional else buckets
    exact = per_side // 2
    p.expect(exact > 0, f"{buckets} buckets are too few")
    p.expect(
        exact < max_distance <= _MAX_DISTANCE, f"max_distance must be from {exact + 1} to {_MAX_DISTANCE}"
    )
    distances = np.arange(max_distance + 1)
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logs = np.log(ratios, dtype=np.float64).astype(np.float32)
    far = exact + (logs / np.float32(np.log(max_distance / exact)) * (per_side - exact)).astype(np.int64)
    behind = np.where(distances < exact, distances, np.minimum(far, per_side - 1))
    ahead = behind[1:] + per_side if is_bidirectional else np.zeros(max_distance, np.int64)
    return np.concatenate([behind[::-1], ahead])


@operator("GatedRelativePositionBias", domain=MICROSOFT)
def gated_relative_position_bias(
    query: Tensor,
    query_bias: Tensor,
    rel_pos: Tensor,
    weight: Tensor,
    bias: Tensor,
    eco_a: Tensor,
    token_offset: Tensor | None = None,
    *,
    num_heads: int,
) -> Tensor:
    """Scales each query's row of `rel_pos` by two gates, each the sum of half of a projection."""
    dtype = p.common_type([query, query_bias, rel_pos, weight, bias, eco_a])
    query = query if token_offset is None else restore_padding(query, token_offset)
    p.expect_rank("the query", query, 3)
    p.expect_rank("the weight", weight, 2)
    (batch, length, hidden), (head_size, width) = query.shape, weight.shape
    fits = num_heads > 0 and hidden == num_heads * head_size and width % 2 == 0
    p.expect(fits, f"a weight of shape {dims.show(weight.shape)} does not fit {num_heads} heads of the query")
    p.expect_shape("the query's bias", query_bias, (hidden,))
    p.expect_shape("rel_pos", rel_pos, (1, num_heads, length, length))
    p.expect_shape("the bias", bias, (width,))
    p.expect_shape("eco_a", eco_a, (1, num_heads, 1, 1))
    heads = p.reshape(p.widen(query) + p.widen(query_bias), (batch, length, num_heads, head_size))
    projected = p.permute(p.matmul(heads, p.widen(weight)) + p.widen(bias), (0, 2, 1, 3))
    update, reset = (
        p.sigmoid(p.reduce("sum", p.narrow(projected, -1, start, width // 2), [-1]))
        for start in (0, width // 2)
    )
    return p.cast((update * (reset * p.widen(eco_a) - 1) + 2) * p.widen(rel_pos), dtype)
