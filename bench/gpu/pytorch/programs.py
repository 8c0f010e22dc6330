"""Each workload's first step as a function of no arguments, over tensors that never move."""

import itertools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from bench.gpu.pytorch import layers
from bench.gpu.pytorch.layers import Block, Cache, Positions, TensorLoader
from bench.gpu.pytorch.networks import Compiler
from bench.gpu.workloads import AttentionWorkload, DecoderWorkload, GemmWorkload
from gpurt.llm.writer.graph import EMBEDDING

Program = Callable[[], list[Tensor]]


class DecoderProgram:
    def __init__(self, workload: DecoderWorkload, load: TensorLoader) -> None:
        self._arch = arch = workload.arch
        self._ids = load.tensor(workload.steps[0]["input_ids"])
        self._at = _positions(workload, load)
        self._caches = _caches(workload, load)
        self._blocks = [_block(f"model.layers.{index}", load) for index in range(arch.layers)]
        self._gain, self._head = load.weight("model.norm.weight"), load.linear("lm_head")
        self._embedding = self._head.matrix if arch.tied_embeddings else load.weight(EMBEDDING)
        self._run_block, self._run_head = layers.run_block, layers.run_head

    def compile(self, compiler: Compiler) -> None:
        """Compiles one block for all layers, which takes seconds where the model takes minutes."""
        self._run_block, self._run_head = compiler(layers.run_block), compiler(layers.run_head)

    def __call__(self) -> list[Tensor]:
        x = self._embedding[self._ids]
        for block, cache in zip(self._blocks, self._caches, strict=True):
            x = self._run_block(x, block, cache, self._at, self._arch)
        return [self._run_head(x, self._gain, self._head, self._arch)]


def attention_program(workload: AttentionWorkload, load: TensorLoader) -> Program:
    at, caches = _positions(workload, load), _caches(workload, load)
    qkv = load.tensor(workload.device_inputs["qkv"])
    queries = [layers.rotate_and_append(qkv, cache, at, workload.arch).contiguous() for cache in caches]
    return lambda: [
        layers.attend(query, cache, at.total) for query, cache in zip(queries, caches, strict=True)
    ]


def gemm_program(workload: GemmWorkload, load: TensorLoader) -> Program:
    gemm, calls = workload.gemm, workload.cost.calls
    copies = [load.linear(*(f"{name}.{copy}" for name in gemm.matrices)) for copy in range(workload.copies)]
    x = load.tensor(workload.device_inputs["x.0"][0])
    other = load.weight("gain") if gemm.normalises else load.tensor(workload.device_inputs["residual"][0])

    def call(linear: layers.Linear) -> Tensor:
        if not gemm.normalises:
            return linear(x) + other
        y = linear(layers.norm(x, other, workload.arch))
        return layers.gated(y) if len(gemm.matrices) == 2 else y

    return lambda: list(map(call, itertools.islice(itertools.cycle(copies), calls)))


def _block(layer: str, load: TensorLoader) -> Block:
    return Block(
        attention_gain=load.weight(f"{layer}.input_layernorm.weight"),
        qkv=load.linear(f"{layer}.self_attn.qkv_proj"),
        output=load.linear(f"{layer}.self_attn.o_proj"),
        mlp_gain=load.weight(f"{layer}.post_attention_layernorm.weight"),
        gate_up=load.linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
        down=load.linear(f"{layer}.mlp.down_proj"),
    )


def _positions(workload: AttentionWorkload | DecoderWorkload, load: TensorLoader) -> Positions:
    total = workload.past_length + workload.tokens
    indices = load.tensor(np.arange(workload.past_length, total))
    return Positions(indices, load.weight("cos_cache")[indices], load.weight("sin_cache")[indices], total)


def _caches(workload: AttentionWorkload | DecoderWorkload, load: TensorLoader) -> list[Cache]:
    buffers = [load.tensor(workload.device_inputs[name]) for name in workload.caches]
    return list(map(Cache, buffers[::2], buffers[1::2]))
