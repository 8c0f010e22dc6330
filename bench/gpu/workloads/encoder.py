"""The BERT workload."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper

from bench.gpu.workloads.networks import OUTPUT, NetworkWorkload, SeededGraphBuilder
from gpurt.llm.writer.precision import Array

EPSILON, MASKED = 1e-4, -10_000


@dataclass(frozen=True, kw_only=True)
class Bert:
    layers: int = 12
    width: int = 768
    head_size: int = 64
    vocabulary: int = 30522
    positions: int = 512


@dataclass(frozen=True, kw_only=True)
class BertWorkload(NetworkWorkload):
    """BERT as exporters write it, with norms, GELU and attention decomposed into small operators."""

    arch: Bert

    @cached_property
    def device_inputs(self) -> dict[str, Array]:
        return self.feeds([self.tokens] * self.batch, seed=0)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.tokens, self.arch.width

    @property
    def layer_count(self) -> int:
        return self.arch.layers

    def feeds(self, lengths: list[int], seed: int) -> dict[str, Array]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = np.random.default_rng(seed).integers(self.arch.vocabulary, size=mask.shape)
        return {"ids": ids, "positions": np.arange(max(lengths)) + 0 * mask, "mask": mask}

    @property
    def _model_key(self) -> object:
        return self.arch, self.precision

    def _build(self, op: SeededGraphBuilder) -> None:
        arch, width = self.arch, self.arch.width

        def linear(name: str, x: str, k: int = width, n: int = width) -> str:
            y = op("MatMul", x, op.normal(f"{name}.weight", (k, n), k**-0.5))
            return op("Add", y, op.normal(f"{name}.bias", (n,), 0.1))

        def mean(x: str) -> str:
            return op("ReduceMean", x, op.integers(-1))

        def norm(name: str, x: str, *outputs: str) -> str:
            centred = op("Sub", x, mean(x))
            deviation = op("Sqrt", op("Add", mean(op("Pow", centred, op.scalar(2))), op.scalar(EPSILON)))
            scaled = op("Mul", op("Div", centred, deviation), op.normal(f"{name}.weight", (width,), 0.1, 1))
            return op("Add", scaled, op.normal(f"{name}.bias", (width,), 0.1), outputs=outputs)

        def attention(layer: int, x: str, bias: str) -> str:
            def heads(name: str, *perm: int) -> str:
                split = op("Reshape", linear(f"{layer}.{name}", x), op.integers(0, 0, -1, arch.head_size))
                return op("Transpose", split, perm=perm)

            scores = op("MatMul", heads("query", 0, 2, 1, 3), heads("key", 0, 2, 3, 1))
            scores = op("Add", op("Div", scores, op.scalar(arch.head_size**0.5)), bias)
            mixed = op("MatMul", op("Softmax", scores, axis=-1), heads("value", 0, 2, 1, 3))
            joined = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), op.integers(0, 0, width))
            return linear(f"{layer}.output", joined)

        def mlp(layer: int, x: str) -> str:
            x = linear(f"{layer}.up", x, n=4 * width)
            gate = op("Add", op("Erf", op("Div", x, op.scalar(2**0.5))), op.scalar(1))
            return linear(f"{layer}.down", op("Mul", op("Mul", x, gate), op.scalar(0.5)), k=4 * width)

        for name in ("ids", "positions", "mask"):
            op.file.input(name, np.dtype(np.int64), ("batch", "tokens"))
        op.file.output(OUTPUT, self.dtype, ("batch", "tokens", width))
        mask = op("Unsqueeze", "mask", op.integers(1, 2))
        mask = op("Cast", mask, to=helper.np_dtype_to_tensor_dtype(self.dtype))
        bias = op("Mul", op("Sub", op.scalar(1), mask), op.scalar(MASKED))
        words = op("Gather", op.normal("words", (arch.vocabulary, width), 1), "ids")
        places = op("Gather", op.normal("places", (arch.positions, width), 1), "positions")
        x = norm("embedding_norm", op("Add", words, places))
        for layer in range(arch.layers):
            x = norm(f"{layer}.attention_norm", op("Add", attention(layer, x, bias), x))
            outputs = [OUTPUT] if layer == arch.layers - 1 else []
            x = norm(f"{layer}.mlp_norm", op("Add", mlp(layer, x), x), *outputs)
