"""The two LinearAttention operators, which differ in how heads are grouped and which states they return."""

from collections.abc import Sequence

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.recurrent.causal_conv import state_or_zeros
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.linear_attention import LinearAttentionInputs, linear_attention

_TYPES = dtypes.HALVES | {dtypes.FLOAT32}
# Whether each update rule has a decay, and a rate.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


def _gates_of_rule(update_rule: str) -> tuple[bool, bool]:
    """Returns whether the update rule has a decay, and whether it has a rate (beta)."""
    p.expect_one_of("update_rule", update_rule, _RULES)
    return _RULES[update_rule]


def expect_gates(update_rule: str, decay: Tensor | None, beta: Tensor | None) -> None:
    """Raises unless `decay` and `beta` are given exactly where the update rule uses them."""
    has_decay, has_rate = _gates_of_rule(update_rule)
    for name, gate, is_needed in ("decay", decay, has_decay), ("beta", beta, has_rate):
        p.expect(gate is not None or not is_needed, f"the update rule {update_rule} needs {name}")
        p.expect(gate is None or is_needed, f"the update rule {update_rule} takes no {name}")
        if gate is not None:
            p.expect_type(name, gate, _TYPES)


def _split_heads(name: str, x: Tensor, heads: Dim) -> Tensor:
    p.expect_rank(name, x, 3)
    fits = heads > 0 and x.shape[2] > 0 and x.shape[2] % heads == 0
    p.expect(fits, f"{name} has shape {dims.show(x.shape)}, which does not divide into {heads} heads")
    return p.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def expect_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Raises unless query, key and value, each [batch, length, heads, size], fit each other."""
    p.expect_type("query", query, _TYPES)
    p.common_type([query, key, value])
    p.expect(all(size > 0 for x in (query, key, value) for size in x.shape[2:]), "a head is empty")
    p.expect_shape("key", key, (*query.shape[:2], key.shape[2], query.shape[3]))
    p.expect_shape("value", value, (*query.shape[:2], *value.shape[2:]))
    queries, keys, values = (x.shape[2] for x in (query, key, value))
    fits = values % keys == 0 and (values % queries == 0 or queries % values == 0)
    p.expect(fits, f"{queries} query, {keys} key and {values} value heads do not form groups")


def _attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    scale: float,
    snapshots: Dim,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs linear attention with gates and an output whose heads are packed into the last axis."""
    expect_heads(query, key, value)
    p.expect_type("the past state", state, _TYPES)
    (batch, length, heads, _), key_size = value.shape, key.shape[3]
    if decay is not None:
        p.expect_shape("decay", decay, (batch, length, heads), (batch, length, heads * key_size))
        decay = p.widen(_split_heads("decay", decay, heads))
    if beta is not None:
        p.expect_shape("beta", beta, (batch, length, heads), (batch, length, 1))
        beta = p.broadcast(p.widen(beta), (batch, length, heads))
    inputs = LinearAttentionInputs(query, key, value, state, decay, beta, None)
    y, present, states = linear_attention(inputs, scale=scale or int(key_size) ** -0.5, snapshots=snapshots)
    return p.reshape(y, (batch, length, y.shape[2] * y.shape[3])), present, states


def _state_shape(key: Tensor, value: Tensor) -> dims.Shape:
    return value.shape[0], value.shape[2], key.shape[3], value.shape[3]


@operator("LinearAttention", since=27)
def standard_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,  # a hint
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    expect_gates(update_rule, decay, beta)
    query, key = _split_heads("query", query, q_num_heads), _split_heads("key", key, kv_num_heads)
    value = _split_heads("value", value, v_num_heads or kv_num_heads)
    p.expect(q_num_heads >= kv_num_heads, "q_num_heads must be a multiple of kv_num_heads")
    p.expect(not v_num_heads or q_num_heads == kv_num_heads, "v_num_heads needs as many queries as keys")
    state = state_or_zeros(past_state, _state_shape(key, value), query.dtype)
    snapshots = query.shape[1] if any(used_outputs[2:]) else 0
    return _attend_packed(query, key, value, state, decay, beta, scale, snapshots)


@operator("LinearAttention", domain=MICROSOFT)
def microsoft_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,  # a hint
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor]:
    """onnxruntime's form: keys may have fewer than `kv_num_heads` heads, and unused gates are ignored."""
    decays, has_rate = _gates_of_rule(update_rule)
    decay, beta = decay if decays else None, beta if has_rate else None
    expect_gates(update_rule, decay, beta)
    query, value = _split_heads("query", query, q_num_heads), _split_heads("value", value, kv_num_heads)
    p.expect_rank("key", key, 3)
    key = _split_heads("key", key, key.shape[2] // query.shape[3])
    state = state_or_zeros(past_state, _state_shape(key, value), query.dtype, state_window)
    snapshots = min(state_window, query.shape[1])
    y, present, states = _attend_packed(query, key, value, state, decay, beta, scale, snapshots)
    if state_window:
        unused = p.full((state_window - snapshots, *state.shape), 0, state.dtype)
        present = p.concat([unused, p.swap_axes(states, 0, 1)], 0)
    return y, present
