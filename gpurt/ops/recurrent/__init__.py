"""Layers that carry a state along a sequence."""

from gpurt.ops.recurrent import (  # noqa: F401
    attention_lstm,
    causal_conv,
    gated_delta_net,
    layers,
    linear_attention,
    varlen_causal_conv,
)
