"""GatedDeltaNet: linear attention with its gates' activations and its norms built in."""

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.activations import softplus
from gpurt.ops.recurrent.causal_conv import state_or_zeros
from gpurt.ops.recurrent.linear_attention import expect_gates, expect_heads
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.linear_attention import LinearAttentionInputs, linear_attention

_L2_EPSILON = 1e-12  # onnxruntime's, added to the sum of squares


@operator("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Tensor | None = None,
    state_update_active: Tensor | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,  # a hint
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Tensor, Tensor, Tensor]:
    """GatedDeltaNet. Tokens are [batch, length], or one axis split by `cu_seqlens` or the state's batch."""
    if state_update_capacity or capture_count is not None:
        raise errors.NotImplemented("state_update_capacity is not implemented")
    expect_gates(update_rule, decay, beta)
    p.expect(beta_activation in ("none", "sigmoid"), f"there is no beta_activation {beta_activation!r}")
    if initial_state is not None:
        p.expect_rank("initial_state", initial_state, 4)
        p.expect_type("initial_state", initial_state, dtypes.FLOAT32)
    if key is None or value is None:
        p.expect(key is value, "key and value must be given together")
        query, key, value = _unpack_qkv(query, initial_state)
    p.expect_rank("query", query, 3, 4)
    p.expect_shape("key", key, query.shape)
    tokens, key_size = query.shape[:-2], int(query.shape[-1])
    p.expect_shape("value", value, (*tokens, *value.shape[-2:]))
    heads, value_size = value.shape[-2:]
    batch, length, starts = _sequence_layout(tokens, cu_seqlens, initial_state)
    sequences = batch if starts is None else starts.size - 1

    query, key, values = (p.reshape(x, (batch, length, *x.shape[-2:])) for x in (query, key, value))
    expect_heads(query, key, values)
    if qk_l2_norm:
        query, key = _l2_normalize(query), _l2_normalize(key)
    if decay is not None:
        p.expect_shape("decay", decay, (*tokens, heads), (*tokens, heads, key_size))
        width = 1 if decay.rank == len(tokens) + 1 else key_size
        decay = p.widen(p.reshape(decay, (batch, length, heads, width)))
        decay = _log_decay(decay, a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None:
        p.expect_shape("beta", beta, (*tokens, heads))
        beta = p.widen(p.reshape(beta, (batch, length, heads)))
        beta = p.sigmoid(beta) if beta_activation == "sigmoid" else beta
    state = state_or_zeros(initial_state, (sequences, heads, value_size, key_size), dtypes.FLOAT32)
    inputs = LinearAttentionInputs(query, key, values, state, decay, beta, starts)
    y, final_state, _ = linear_attention(inputs, scale=scale or key_size**-0.5, transposed=True)
    return p.reshape(y, value.shape), final_state, p.full((sequences, 0), 0, dtypes.FLOAT32)


def _unpack_qkv(packed: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if state is None:
        raise errors.InvalidArgument("a packed query needs initial_state")
    p.expect_rank("a packed query", packed, 2, 3)
    _, heads, value_size, key_size = state.shape
    shared = packed.shape[-1] - heads * value_size
    fits = key_size > 0 and shared > 0 and shared % (2 * key_size) == 0
    p.expect(fits, f"a packed query {dims.show(packed.shape)} does not fit a state {dims.show(state.shape)}")

    def part(start: Dim, count: Dim, size: Dim) -> Tensor:
        return p.reshape(p.narrow(packed, -1, start, count * size), (*packed.shape[:-1], count, size))

    key_heads = shared // (2 * key_size)
    query, key = part(0, key_heads, key_size), part(shared // 2, key_heads, key_size)
    return query, key, part(shared, heads, value_size)


def _sequence_layout(
    tokens: dims.Shape, starts: Tensor | None, state: Tensor | None
) -> tuple[Dim, Dim, Tensor | None]:
    """Returns the batch size, the length and, for ragged sequences, their checked start offsets."""
    if len(tokens) == 2:
        p.expect(starts is None, "cu_seqlens needs the tokens on one axis")
        return tokens[0], tokens[1], None
    (total,) = tokens
    if starts is None:
        batch = 0 if state is None else state.shape[0]
        p.expect(batch > 0 and total % batch == 0, "without cu_seqlens, initial_state must divide the tokens")
        return batch, total // batch, None
    p.expect_type("cu_seqlens", starts, dtypes.INT32)
    p.expect(starts.rank == 1 and starts.size > 1, f"cu_seqlens has shape {dims.show(starts.shape)}")
    count = starts.size - 1
    is_rising = p.narrow(starts, 0, 0, count) <= p.narrow(starts, 0, 1, count)
    is_whole = p.equal(p.narrow(starts, 0, 0, 1), 0) & p.equal(p.narrow(starts, 0, count, 1), total)
    # One verdict for all, so that a GPU goes on with empty sequences and never with overlapping ones.
    is_valid = p.reduce("min", is_rising & is_whole, [0])
    return 1, total, p.require(starts, is_valid, "cu_seqlens must rise from 0 to the number of tokens")


def _l2_normalize(x: Tensor) -> Tensor:
    size = int(x.shape[-1])
    weight = p.full((size,), size**-0.5, dtypes.FLOAT32)
    return p.normalize(x, weight, None, epsilon=_L2_EPSILON / size, center=False, dtype=dtypes.FLOAT32)


def _log_decay(
    raw: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, activation: str, lower_bound: float
) -> Tensor:
    """Applies the gate's activation to the raw decay, and returns the logarithm of the state's decay."""
    if activation == "none":
        return raw
    p.expect(
        activation in ("softplus", "qwen", "sigmoid", "kda"), f"there is no gate_activation {activation!r}"
    )
    if a_log is None or dt_bias is None:
        raise errors.InvalidArgument(f"the gate_activation {activation} needs a_log and dt_bias")
    heads, width = raw.shape[2:]
    p.expect_shape("a_log", a_log, (heads,))
    p.expect_shape("dt_bias", dt_bias, (heads,), (heads, width), (heads * width,))
    speed, shifted = p.exp(p.unsqueeze(a_log, 1)), raw + p.reshape(dt_bias, (heads, dt_bias.size // heads))
    if activation in ("softplus", "qwen"):
        return -speed * softplus(shifted)
    return lower_bound * p.sigmoid(speed * shifted)
