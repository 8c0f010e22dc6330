"""The experts of a mixture: two or three projections around an activation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops.activations import gelu
from gpurt.ops.moe.routing import route
from gpurt.prims import Tensor

# Takes the rows [tokens, 1 or k, features] and the choices [tokens, k].
Projection: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: p.maximum(x, 0),
    "relu2": lambda x: p.maximum(x, 0) * p.maximum(x, 0),
    "silu": lambda x: x * p.sigmoid(x),
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "geglu": lambda x: gelu(x, approximate="tanh"),
}
_APART, _INTERLEAVED = 0, 1  # of swiglu_fusion, where 2 is side by side


@dataclass(frozen=True, kw_only=True)
class MoeLayer:
    """A mixture-of-experts layer, with the attributes that MoE and QMoE share."""

    k: int
    normalize_routing_weights: int
    use_sparse_mixer: int
    activation_type: str
    activation_alpha: float
    activation_beta: float
    swiglu_fusion: int
    swiglu_limit: float
    swiglu_limit_after_activation: int

    def __post_init__(self) -> None:
        name = self.activation_type
        p.expect(name == "swiglu" or name in _FUNCTIONS, f"there is no activation_type {name!r}")
        p.expect(self.swiglu_fusion in range(3), f"swiglu_fusion must be 0, 1 or 2, not {self.swiglu_fusion}")

    def apply(
        self,
        x: Tensor,
        logits: Tensor,
        routing_weights: Tensor | None,
        fc1: Projection,
        fc2: Projection,
        fc3: Projection | None,
    ) -> Tensor:
        """Routes each token to `k` experts, runs their MLPs, and sums the results by routing weight."""
        p.expect_type("the input", x, dtypes.HALVES, dtypes.FLOAT32)
        p.expect_rank("the input", x, 2, 3)
        p.expect_rank("router_probs", logits, 2)
        tokens, hidden = dims.product(x.shape[:-1]), x.shape[-1]
        p.expect_shape("router_probs", logits, (tokens, logits.shape[1]))
        normalizes, is_sparse_mixer = self.normalize_routing_weights == 1, self.use_sparse_mixer == 1
        choices, routing_weights = route(
            logits, routing_weights, self.k, normalizes=normalizes, is_sparse_mixer=is_sparse_mixer
        )
        rows = p.reshape(x, (tokens, 1, hidden))
        gate, linear = self._split_gate(fc1(rows, choices), None if fc3 is None else fc3(rows, choices))
        results = fc2(p.cast(self._activate(gate, linear), x.dtype), choices)
        p.expect_shape("the output of fc2", results, (tokens, self.k, hidden))
        weighted = p.widen(results) * p.unsqueeze(routing_weights, 2)
        return p.reshape(p.cast(p.reduce("sum", weighted, [1]), x.dtype), x.shape)

    def _split_gate(self, first: Tensor, third: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the activation's input and, for a gated activation, the values that multiply its result."""
        is_gated = self.activation_type in ("swiglu", "geglu")
        if not is_gated or self.swiglu_fusion == _APART:
            p.expect(
                third is not None or not is_gated, f"{self.activation_type} needs fc3, or a swiglu_fusion"
            )
            if third is not None:
                p.expect_shape("the output of fc3", third, first.shape)
            return first, third
        p.expect(third is None, "swiglu_fusion puts fc3 inside fc1, so it cannot be given too")
        p.expect(first.shape[2] % 2 == 0, "a fused fc1 must have an even number of rows")
        half = first.shape[2] // 2
        if self.swiglu_fusion == _INTERLEAVED:
            return p.narrow(first, 2, 0, half, 2), p.narrow(first, 2, 1, half, 2)
        return p.narrow(first, 2, 0, half), p.narrow(first, 2, half, half)

    def _activate(self, gate: Tensor, linear: Tensor | None) -> Tensor:
        gate, limit = p.widen(gate), self.swiglu_limit
        if linear is None:
            return _FUNCTIONS[self.activation_type](gate)
        if self.activation_type != "swiglu":
            return _FUNCTIONS[self.activation_type](gate) * p.widen(linear)
        if self.swiglu_limit_after_activation:
            gate = p.minimum(gate * p.sigmoid(self.activation_alpha * gate), limit)
        else:
            gate = p.minimum(gate, limit)
            gate = gate * p.sigmoid(self.activation_alpha * gate)
        return gate * (p.clip(p.widen(linear), -limit, limit) + self.activation_beta)
