"""BERT, ResNet and an LSTM in PyTorch, over the weights of an ONNX model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench.gpu.pytorch.layers import TensorLoader
from bench.gpu.workloads import BertWorkload, LstmWorkload, ResNetWorkload
from bench.gpu.workloads.encoder import EPSILON, MASKED

Compiler = Callable[[Any], Any]


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class EncoderLayer(NamedTuple):
    qkv: Affine
    output: Affine
    attention_norm: Affine
    up: Affine
    down: Affine
    mlp_norm: Affine


def _norm(x: Tensor, affine: Affine) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], *affine, EPSILON)


def _run_layer(x: Tensor, bias: Tensor, layer: EncoderLayer, head_size: int) -> Tensor:
    heads = functional.linear(x, *layer.qkv).unflatten(-1, (3, -1, head_size)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], bias)
    x = _norm(x + functional.linear(mixed.transpose(1, 2).flatten(2), *layer.output), layer.attention_norm)
    hidden = functional.gelu(functional.linear(x, *layer.up))
    return _norm(x + functional.linear(hidden, *layer.down), layer.mlp_norm)


class BertProgram:
    def __init__(self, workload: BertWorkload, load: TensorLoader) -> None:
        def linear(*names: str) -> Affine:
            weight = torch.cat([load.weight(f"{name}.weight").T for name in names]).contiguous()
            return Affine(weight, torch.cat([load.weight(f"{name}.bias") for name in names]))

        def norm(name: str) -> Affine:
            return Affine(load.weight(f"{name}.weight"), load.weight(f"{name}.bias"))

        self._head_size = workload.arch.head_size
        self._feeds = {name: load.tensor(array) for name, array in workload.device_inputs.items()}
        self._words, self._places = load.weight("words"), load.weight("places")
        self._embedding_norm = norm("embedding_norm")
        self._layers = [
            EncoderLayer(
                linear(f"{layer}.query", f"{layer}.key", f"{layer}.value"),
                linear(f"{layer}.output"),
                norm(f"{layer}.attention_norm"),
                linear(f"{layer}.up"),
                linear(f"{layer}.down"),
                norm(f"{layer}.mlp_norm"),
            )
            for layer in range(workload.arch.layers)
        ]
        self._run_layer = _run_layer

    def compile(self, compiler: Compiler) -> None:
        self._run_layer = compiler(_run_layer)

    def __call__(self) -> list[Tensor]:
        x = self._words[self._feeds["ids"]] + self._places[self._feeds["positions"]]
        x = _norm(x, self._embedding_norm)
        bias = (1 - self._feeds["mask"][:, None, None].to(x.dtype)) * MASKED
        for layer in self._layers:
            x = self._run_layer(x, bias, layer, self._head_size)
        return [x]


class ResNetProgram:
    """ResNet. It is channels last in half precision and TF32, for cuDNN's tensor-core kernels."""

    def __init__(self, workload: ResNetWorkload, load: TensorLoader) -> None:
        uses_tensor_cores = workload.precision != "float32" or workload.tf32
        self._format = torch.channels_last if uses_tensor_cores else torch.contiguous_format
        self._blocks = list(workload.arch.blocks)
        self._images = load.tensor(workload.device_inputs["images"]).contiguous(memory_format=self._format)
        names = ["stem"]
        for block in self._blocks:
            parts = ("narrow", "middle", "widen", *["shortcut"] * block.projects)
            names += [f"{block.name}.{part}" for part in parts]
        self._convolutions = {
            name: Affine(
                load.weight(f"{name}.weight").contiguous(memory_format=self._format),
                load.weight(f"{name}.bias"),
            )
            for name in names
        }
        self._head = Affine(load.weight("head.weight"), load.weight("head.bias"))
        self._run = self._forward

    def compile(self, compiler: Compiler) -> None:
        self._run = compiler(self._forward)

    def __call__(self) -> list[Tensor]:
        return [self._run(self._images)]

    def _conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight, bias = self._convolutions[name]
        return functional.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2)

    def _forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self._conv("stem", x, 2).relu_(), 3, 2, 1)
        for block in self._blocks:
            y = self._conv(f"{block.name}.narrow", x).relu_()
            y = self._conv(f"{block.name}.middle", y, block.stride).relu_()
            if block.projects:
                x = self._conv(f"{block.name}.shortcut", x, block.stride)
            x = self._conv(f"{block.name}.widen", y).add_(x).relu_()
        return functional.linear(x.mean((2, 3)), *self._head)


def lstm_program(workload: LstmWorkload, load: TensorLoader) -> Callable[[], list[Tensor]]:
    """Returns `torch.nn.LSTM`, which is cuDNN's, with the model's weights."""
    frames, hidden = load.tensor(workload.device_inputs["frames"]), workload.hidden
    lstm = torch.nn.LSTM(2 * hidden, hidden, workload.layers, batch_first=True, bidirectional=True)
    lstm.to(frames).requires_grad_(False).eval()
    for index, parameters in enumerate(lstm.all_weights):
        w, r, b = (load.weight(f"{index // 2}.{name}")[index % 2] for name in "wrb")
        for parameter, gates in zip(parameters, (w, r, *b.chunk(2)), strict=True):
            # ONNX has the output gate second, and PyTorch has it last.
            parameter.copy_(gates.unflatten(0, (4, hidden))[[0, 2, 3, 1]].flatten(0, 1))
    return lambda: [lstm(frames)[0]]
