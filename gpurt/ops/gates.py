"""The small gated operators of hybrid and mixture-of-experts decoders."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.ops.activations import softplus, swish
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, ...]:
    p.expect(a.rank > 0, "a must have an axis of heads")
    p.expect_shape("dt_bias", dt_bias, a.shape[-1:])
    p.expect_shape("decay_scale", decay_scale, a.shape[-1:])
    decay = p.cast(decay_scale * softplus(p.widen(a) + dt_bias), a.dtype)
    if b is None:
        return (decay,)
    p.common_type([a, b])
    p.expect_shape("b", b, a.shape)
    return decay, p.sigmoid(b)


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    known = activation in ("silu", "swish", "sigmoid")
    p.expect(known, f"activation must be silu or sigmoid, not {activation!r}")
    p.common_type([x, scale, gate])
    p.expect_rank("scale", scale, 1)
    p.expect_shape("gate", gate, x.shape)
    fits = x.rank > 0 and scale.size > 0 and x.shape[-1] % scale.size == 0
    p.expect(fits, f"{dims.show(x.shape)} does not divide into groups of {scale.size}")
    groups = p.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    normal = p.normalize(groups, scale, None, epsilon=epsilon, center=False, dtype=dtypes.widened(x.dtype))
    gate_values = (p.sigmoid if activation == "sigmoid" else swish)(p.widen(gate))
    return p.cast(p.reshape(normal, x.shape) * gate_values, x.dtype)


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    p.expect(x.rank > 0, "X must have an axis of channels")
    p.expect_shape("Y", y, x.shape)
    if gate_weight is not None:
        p.expect_shape("gate_weight", gate_weight, (*gate.shape[-1:], 1))
        p.common_type([gate, gate_weight])
        projection = p.reduce("sum", p.widen(gate) * p.widen(p.reshape(gate_weight, gate.shape[-1:])), [-1])
        gate = p.round_to(p.sigmoid(p.widen(p.round_to(projection, gate.dtype))), gate.dtype)
    p.expect_shape("gate", gate, (*x.shape[:-1], 1))
    p.common_type([x, y, gate])
    return x + p.round_to(p.widen(y) * p.widen(gate), x.dtype)  # its schema names each rounding
