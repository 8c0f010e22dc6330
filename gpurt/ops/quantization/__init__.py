"""Operators on quantized tensors."""

from gpurt.ops.quantization import affine, attention, blocks, bnb4, gguf, layers, linear, packing, recurrent  # noqa: F401
