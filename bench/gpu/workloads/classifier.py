"""The ResNet workload."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bench.gpu.workloads.networks import OUTPUT, NetworkWorkload, SeededGraphBuilder
from gpurt.llm.writer.precision import Array

_EXPANSION = 4


class Bottleneck(NamedTuple):
    name: str
    inputs: int
    width: int
    stride: int

    @property
    def projects(self) -> bool:
        """Whether its shortcut is a convolution."""
        return self.stride > 1 or self.inputs != _EXPANSION * self.width


@dataclass(frozen=True, kw_only=True)
class ResNet:
    stages: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    image_size: int = 224
    classes: int = 1000

    @property
    def blocks(self) -> Iterator[Bottleneck]:
        inputs = self.width
        for stage, count in enumerate(self.stages):
            width = self.width << stage
            for index in range(count):
                yield Bottleneck(f"{stage}.{index}", inputs, width, 2 if stage and not index else 1)
                inputs = _EXPANSION * width


@dataclass(frozen=True, kw_only=True)
class ResNetWorkload(NetworkWorkload):
    """ResNet-50 v1.5, with its batch norms folded, as exporters fold them."""

    arch: ResNet

    @cached_property
    def device_inputs(self) -> dict[str, Array]:
        return {"images": self._normal(0, self.batch, 3, self.arch.image_size, self.arch.image_size)}

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.arch.classes

    @property
    def layer_count(self) -> int:
        return sum(self.arch.stages)

    @property
    def _model_key(self) -> object:
        return self.arch, self.precision

    def _build(self, op: SeededGraphBuilder) -> None:
        arch = self.arch

        def conv(name: str, x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> str:
            weight = op.normal(f"{name}.weight", (outputs, inputs, size, size), inputs**-0.5 / size)
            bias = op.normal(f"{name}.bias", (outputs,), 0.1)
            return op("Conv", x, weight, bias, pads=[size // 2] * 4, strides=[stride] * 2)

        x = op.file.input("images", self.dtype, ("batch", 3, arch.image_size, arch.image_size))
        op.file.output(OUTPUT, self.dtype, ("batch", arch.classes))
        x = op("Relu", conv("stem", x, 3, arch.width, size=7, stride=2))
        x = op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
        for block in arch.blocks:
            name, inputs, width, stride = block
            outputs = _EXPANSION * width
            y = op("Relu", conv(f"{name}.narrow", x, inputs, width))
            y = op("Relu", conv(f"{name}.middle", y, width, width, size=3, stride=stride))
            y = conv(f"{name}.widen", y, width, outputs)
            if block.projects:
                x = conv(f"{name}.shortcut", x, inputs, outputs, stride=stride)
            x = op("Relu", op("Add", y, x))
        head = op.normal("head.weight", (arch.classes, outputs), outputs**-0.5)
        features = op("Flatten", op("GlobalAveragePool", x))
        op("Gemm", features, head, op.normal("head.bias", (arch.classes,), 0.1), transB=1, outputs=(OUTPUT,))
