"""The specification of the linear attention primitive.

B is the batch, T the tokens, H the heads of the state, and K and V the sizes of keys and values. Each head
carries a K by V matrix S from token to token, in float32:

    S = exp(decay) * S                      if there is a decay, which scales the rows
    u = rate * (value - key @ S)            if there is a rate (the delta rule), and otherwise u = value
    S = S + outer(key, u)
    output = scale * query @ S

Where keys or queries have fewer heads than H, neighbouring heads of the state share one. Where queries have
more, neighbouring queries share a state.

The results are the output [B, T, max(query heads, H), V], the last state, and the states after each of the
last `snapshots` tokens, as [B, snapshots, H, K, V]. The states have the type and layout of the first one.
"""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class LinearAttentionInputs(NamedTuple, Generic[T]):
    query: T  # [B, T, a multiple or a divisor of H, K]
    key: T  # [B, T, a divisor of H, K], of the query's type
    value: T  # [B, T, H, V], of the output's type
    state: T  # [B, H, K, V], or [B, H, V, K] with the attribute `transposed`
    decay: T | None  # float32 [B, T, H, 1 or K]
    rate: T | None  # float32 [B, T, H]
    # int32, never falling, and at most T. With it B is 1, there are no snapshots, and the tokens from
    # starts[n] up to starts[n + 1] are a sequence of their own, which has state n.
    starts: T | None
