"""A Llama-style decoder's parts in PyTorch, over the weights of an ONNX model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpurt.llm.writer import Architecture
from gpurt.llm.writer.precision import BLOCK_SIZE, Array

_INNER_K_TILES = 8


class Linear(NamedTuple):
    matrix: Tensor
    scales_and_zeros: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.scales_and_zeros is None:
            return functional.linear(x, self.matrix)
        y = torch._weight_int4pack_mm(x.flatten(0, -2), self.matrix, BLOCK_SIZE, self.scales_and_zeros)
        return y.view(*x.shape[:-1], -1)


class TensorLoader:
    """Copies arrays to the device, with floats as `dtype`."""

    def __init__(self, weights: Mapping[str, Array], dtype: torch.dtype, device: str) -> None:
        self._weights = weights
        self._dtype = dtype
        self._device = device

    def tensor(self, array: Array) -> Tensor:
        if array.dtype.name == "bfloat16":  # which PyTorch does not take from numpy
            array = array.astype(np.float32)
        tensor = torch.asarray(array, device=self._device, copy=True)
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def weight(self, name: str) -> Tensor:
        return self.tensor(self._weights[name])

    def linear(self, *modules: str) -> Linear:
        """Returns one GEMM that computes the modules' outputs side by side."""
        names = [f"{module}.MatMul.weight" for module in modules]
        if names[0] in self._weights:
            return Linear(torch.cat([self.weight(name).T for name in names]).contiguous())
        codes = torch.cat([self.weight(f"{name}_Q4") for name in names]).flatten(1)
        scales = torch.cat([self.weight(f"{name}_scales") for name in names]).T
        # PyTorch has the first value of a pair in the high nibble. A weight is (value - 8) * scale + zero.
        packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, _INNER_K_TILES)
        return Linear(packed, torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous())


class Positions(NamedTuple):
    """Where a step's tokens go, and their rows of the rotary tables."""

    indices: Tensor
    cos: Tensor
    sin: Tensor
    total: int


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor


class Block(NamedTuple):
    attention_gain: Tensor
    qkv: Linear
    output: Linear
    mlp_gain: Tensor
    gate_up: Linear
    down: Linear


def norm(x: Tensor, gain: Tensor, arch: Architecture) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, arch.norm_epsilon)


def gated(gate_up: Tensor) -> Tensor:
    """SwiGLU, over the gate and up projections side by side."""
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def rotate_and_append(qkv: Tensor, cache: Cache, at: Positions, arch: Architecture) -> Tensor:
    """Applies RoPE, and appends to the KV cache.

    Takes [batch, tokens, packed heads], and returns the query as [batch, heads, tokens, head size].
    """
    heads = qkv.unflatten(-1, (-1, arch.head_size)).transpose(1, 2)
    a, b = heads[:, : -arch.kv_heads].chunk(2, dim=-1)
    rotated = torch.cat([a * at.cos - b * at.sin, a * at.sin + b * at.cos], dim=-1)
    cache.keys[:, :, at.indices] = rotated[:, arch.heads :]
    cache.values[:, :, at.indices] = heads[:, -arch.kv_heads :]
    return rotated[:, : arch.heads]


def attend(query: Tensor, cache: Cache, total: int) -> Tensor:
    """Attention for a first prompt or for one token. Returns [batch, tokens, heads, head size]."""
    keys, values = cache.keys[:, :, :total], cache.values[:, :, :total]
    batch, heads, tokens, size = query.shape
    if tokens > 1:
        mixed = functional.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2)
    # With a group's heads as the rows of one query, every backend reads each key once.
    rows = query.reshape(batch, keys.shape[1], -1, size)
    return functional.scaled_dot_product_attention(rows, keys, values).reshape(batch, 1, heads, size)


def run_block(x: Tensor, block: Block, cache: Cache, at: Positions, arch: Architecture) -> Tensor:
    query = rotate_and_append(block.qkv(norm(x, block.attention_gain, arch)), cache, at, arch)
    x = x + block.output(attend(query, cache, at.total).flatten(2))
    return x + block.down(gated(block.gate_up(norm(x, block.mlp_gain, arch))))


def run_head(x: Tensor, gain: Tensor, head: Linear, arch: Architecture) -> Tensor:
    return head(norm(x, gain, arch))
