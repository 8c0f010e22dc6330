"""Operators on quantized tensors."""

from gpurt.ops.quantization import (  # noqa: F401
    affine,
    attention,
    blocks,
    bnb4,
    fpq4,
    fused_projections,
    gguf,
    layers,
    linear,
    minifloats,
    packing,
    recurrent,
)
