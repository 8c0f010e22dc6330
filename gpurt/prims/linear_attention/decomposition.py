"""Linear attention in simpler primitives, unrolled token by token, which ties the plan to the length."""

from itertools import pairwise

from gpurt.dims import Dim
from gpurt.prims.generic import concat, reduce
from gpurt.prims.linear_attention.definition import LinearAttentionInputs
from gpurt.prims.pointwise import cast, exp, full, widen
from gpurt.prims.tape import known_ints
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import broadcast, narrow, reshape, swap_axes, unsqueeze


def decompose_linear_attention(
    *operands: Tensor, scale: float, transposed: bool, snapshots: Dim
) -> tuple[Tensor, ...]:
    x = LinearAttentionInputs(*operands)
    batch, length, heads, value_size = x.value.shape

    def to_stored_layout(state: Tensor) -> Tensor:
        return cast(swap_axes(state) if transposed else state, x.state.dtype)

    first = widen(swap_axes(x.state) if transposed else x.state)
    outputs = [full((batch, 0, max(x.query.shape[2], heads), value_size), 0, first.dtype)]
    history = [full((batch, 0, *x.state.shape[1:]), 0, x.state.dtype)]
    last = []
    starts = [0, int(length)] if x.starts is None else known_ints(x.starts)
    for index, (start, stop) in enumerate(pairwise(starts)):
        state = narrow(first, 0, index, batch)
        for position in range(start, stop):
            state, output = _step(x, state, position)
            outputs.append(output)
            if position >= length - snapshots:
                history.append(unsqueeze(to_stored_layout(state), 1))
        last.append(to_stored_layout(state))
    return cast(concat(outputs, 1) * scale, x.value.dtype), concat(last, 0), concat(history, 1)


def _step(x: LinearAttentionInputs[Tensor], state: Tensor, position: int) -> tuple[Tensor, Tensor]:
    """Advances the state by the token at `position`, and returns the new state and that token's output."""
    batch, heads, _, value_size = state.shape

    def columns(tensor: Tensor) -> Tensor:
        """Returns the token's vectors, as [B, H, channels, vectors for each head]."""
        own_heads, channels = tensor.shape[2:]
        token = reshape(widen(narrow(tensor, 1, position, 1)), (batch, own_heads, 1, channels))
        token = broadcast(token, (batch, own_heads, max(heads // own_heads, 1), channels))
        return swap_axes(reshape(token, (batch, heads, max(own_heads // heads, 1), channels)))

    key, update = columns(x.key), swap_axes(columns(x.value))
    if x.decay is not None:
        state = state * exp(columns(x.decay))
    if x.rate is not None:
        update = columns(unsqueeze(x.rate, -1)) * (update - reduce("sum", key * state, [2]))
    state = state + key * update
    output = reduce("sum", unsqueeze(columns(x.query), -1) * unsqueeze(state, 3), [2])
    return state, reshape(output, (batch, 1, heads * output.shape[3], value_size))
