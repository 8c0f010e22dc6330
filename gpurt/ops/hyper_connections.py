"""Hyper-connections, which split a transformer's residual stream into several branches.

The streams are [..., branches, hidden], or [..., branches * hidden] with the attribute `num_branches`.
Arithmetic is in float32, and scales and gates may have another dtype than the streams.
"""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dtypes import FLOAT32
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


@operator("BranchwiseRMSNorm", domain=MICROSOFT)
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    grouped = _split_branches(x, num_branches)
    branches, hidden = grouped.shape[-2:]
    if scale is not None:
        p.expect_type("scale", scale, FLOAT32, dtypes.HALVES)
        p.expect_shape("scale", scale, (hidden,), (branches, hidden), (branches * hidden,))
    y = p.normalize(grouped, None, None, epsilon=epsilon, center=False, dtype=FLOAT32)
    if scale is not None:
        y = y * p.reshape(p.widen(scale), (hidden,) if scale.size == hidden else (branches, hidden))
    return p.reshape(p.cast(y, x.dtype), x.shape)


@operator("HyperConnectionPreMix", domain=MICROSOFT)
def hyper_connection_pre_mix(
    streams: Tensor, pre_mix: Tensor, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Tensor:
    """Sums the gated branches into a layer's input."""
    grouped = _split_branches(streams, num_branches)
    gated = p.widen(grouped) * _broadcastable_gates("pre_mix", pre_mix, streams, grouped)
    return p.select(p.cast(p.reduce("sum", gated, [-2]) * reduction_scale, streams.dtype), -2, 0)


@operator("HyperConnectionPostMix", domain=MICROSOFT)
def hyper_connection_post_mix(
    streams: Tensor,
    block_output: Tensor,
    post_mix: Tensor,
    stream_mix: Tensor | None = None,
    *,
    num_branches: int = 0,
) -> Tensor:
    """Mixes the branches with each other, and adds a layer's gated output to each."""
    grouped = _split_branches(streams, num_branches)
    *tokens, branches, hidden = grouped.shape
    p.common_type([streams, block_output])
    p.expect_shape("block_output", block_output, (*tokens, hidden))
    mixed = p.widen(grouped)
    if stream_mix is not None:
        p.common_type([post_mix, stream_mix])
        p.expect_shape("stream_mix", stream_mix, (*tokens, branches, branches))
        terms = p.unsqueeze(p.widen(stream_mix), -1) * p.unsqueeze(mixed, -2)
        mixed = p.reshape(p.reduce("sum", terms, [-3]), grouped.shape)
    gates = _broadcastable_gates("post_mix", post_mix, streams, grouped)
    y = mixed + gates * p.unsqueeze(p.widen(block_output), -2)
    return p.reshape(p.cast(y, streams.dtype), streams.shape)


def _split_branches(streams: Tensor, num_branches: int) -> Tensor:
    """Returns the streams as [..., branches, hidden]."""
    p.expect_type("the streams", streams, FLOAT32, dtypes.HALVES)
    shape = dims.show(streams.shape)
    if num_branches == 0:
        p.expect(streams.rank >= 2, f"streams of shape {shape} need an axis of branches, or num_branches")
        return streams
    fits = num_branches > 0 and streams.rank > 0 and streams.shape[-1] % num_branches == 0
    p.expect(fits, f"streams of shape {shape} do not divide into {num_branches} branches")
    return p.reshape(streams, (*streams.shape[:-1], num_branches, streams.shape[-1] // num_branches))


def _broadcastable_gates(name: str, gates: Tensor, streams: Tensor, grouped: Tensor) -> Tensor:
    """Returns float32 gates, one for each branch or each element, in a shape that broadcasts to `grouped`."""
    p.expect_type(name, gates, FLOAT32, dtypes.HALVES)
    per_branch = grouped.shape[:-1]
    p.expect_shape(name, gates, per_branch, (*per_branch, 1), grouped.shape, streams.shape)
    return p.reshape(p.widen(gates), grouped.shape if gates.size == grouped.size else (*per_branch, 1))
