"""The workload that times one of a decoder's GEMMs or GEMVs alone."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.gpu import reference
from bench.gpu.workloads.base import Cost, Workload
from gpurt.llm.writer import Architecture
from gpurt.llm.writer.onnx_file import MICROSOFT, OnnxFile
from gpurt.llm.writer.precision import BLOCK_SIZE, Array, transposed
from gpurt.llm.writer.seeded import SeededWeights

_MANY_ROWS = 32  # from here on arithmetic is the cost, and no longer reading the weights
_MOST_CALLS, _MANY_ROW_CALLS = 256, 8
_CHECKED_ROWS = 8


class GemmShape(NamedTuple):
    """A GEMM's K and N, and its neighbour: an RMSNorm before it, or else a residual after it."""

    k: int
    n: int
    normalises: bool
    matrices: tuple[str, ...] = ("up",)


@dataclass(frozen=True, kw_only=True)
class GemmWorkload(Workload):
    """One of a decoder's GEMMs, called many times. The calls rotate through copies of the weights."""

    arch: Architecture
    projection: str
    cold_bytes: int
    run_bytes: int

    @property
    def gemm(self) -> GemmShape:
        arch, hidden = self.arch, self.arch.hidden_size
        return {
            "qkv": GemmShape(hidden, (arch.heads + 2 * arch.kv_heads) * arch.head_size, normalises=True),
            "output": GemmShape(arch.heads * arch.head_size, hidden, normalises=False),
            "gate_up": GemmShape(hidden, arch.mlp_size, normalises=True, matrices=("gate", "up")),
            "down": GemmShape(arch.mlp_size, hidden, normalises=False),
            "head": GemmShape(hidden, arch.vocab_size, normalises=True),
        }[self.projection]

    @property
    def path(self) -> Path:
        return self._write_graph(self._build)

    @property
    def copies(self) -> int:
        """How many copies of the weights it takes to evict each from L2 before it is read again."""
        return math.ceil(self.cold_bytes / self._weight_bytes) if self.tokens < _MANY_ROWS else 1

    @cached_property
    def device_inputs(self) -> dict[str, Array]:
        """A separate input for each call, so that no runtime can merge two calls."""
        x = self._normal(0, 1, self.tokens, self.gemm.k)
        inputs = {f"x.{call}": x for call in range(self.cost.calls)}
        return inputs if self.gemm.normalises else inputs | {"residual": self._normal(1, *self.output_shape)}

    @property
    def outputs(self) -> list[str]:
        return [f"y.{call}" for call in range(self.cost.calls)]

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return 1, self.tokens, self.gemm.n

    @property
    def cost(self) -> Cost:
        if self.tokens >= _MANY_ROWS:
            return Cost(_MANY_ROW_CALLS, flops=2 * self.tokens * self._weight_count)
        rounds = math.ceil(min(self.run_bytes / self._weight_bytes, _MOST_CALLS) / self.copies)
        return Cost(rounds * self.copies, nbytes=self._weight_bytes)

    @property
    def layer_count(self) -> int:
        return len(self.gemm.matrices)

    @property
    def checked_rows(self) -> list[int]:
        return sorted({round(row) for row in np.linspace(0, self.tokens - 1, _CHECKED_ROWS)})

    @property
    def _weight_count(self) -> int:
        return len(self.gemm.matrices) * self.gemm.k * self.gemm.n

    @property
    def _weight_bytes(self) -> float:
        itemsize = self.dtype.itemsize
        return self._weight_count * (0.5 + itemsize / BLOCK_SIZE if self.precision == "int4" else itemsize)

    def _build(self, file: OnnxFile) -> None:
        gemm, seeded = self.gemm, SeededWeights(self.arch, self.dtype, seed=0)
        for name, array in self.device_inputs.items():
            file.input(name, self.dtype, array.shape)
        if gemm.normalises:
            file.weight("gain", seeded.dense("gain", (gemm.k,)).astype(self.dtype))
        stored = [
            [self._store(file, seeded, f"{matrix}.{copy}") for matrix in gemm.matrices]
            for copy in range(self.copies)
        ]
        for call, y in enumerate(self.outputs):
            file.output(y, self.dtype, self.output_shape)
            self._add_call(file, f"x.{call}", stored[call % self.copies], y)

    def _store(self, file: OnnxFile, seeded: SeededWeights, module: str) -> list[str]:
        """Writes one seeded matrix, named as a decoder's would be, and returns its tensors' names."""
        name, shape = f"{module}.MatMul.weight", (self.gemm.n, self.gemm.k)
        if self.precision != "int4":
            return [file.weight(name, transposed(seeded.dense(name, shape), self.dtype))]
        codes, scales = seeded.quantized(name, shape, self.dtype)
        return [file.weight(f"{name}_Q4", codes), file.weight(f"{name}_scales", scales)]

    def _add_call(self, file: OnnxFile, x: str, matrices: list[list[str]], y: str) -> None:
        gemm, node = self.gemm, file.node

        def matmul(x: str, matrix: list[str], *outputs: str) -> str:
            scope = f"{y}/{matrix[0]}"
            if self.precision != "int4":
                return node("MatMul", scope, [x, *matrix], outputs)
            layout = {"K": gemm.k, "N": gemm.n, "bits": 4, "block_size": BLOCK_SIZE}
            return node("MatMulNBits", scope, [x, *matrix], outputs, domain=MICROSOFT, **layout)

        if not gemm.normalises:
            node("Add", y, [matmul(x, matrices[0]), "residual"], [y])
            return
        x = node("SimplifiedLayerNormalization", y, [x, "gain"], epsilon=self.arch.norm_epsilon)
        if len(matrices) == 1:
            matmul(x, matrices[0], y)
            return
        gate, up = (matmul(x, matrix) for matrix in matrices)
        node("Mul", y, [node("Mul", f"{y}/silu", [gate, node("Sigmoid", y, [gate])]), up], [y])

    def _reference(self) -> list[Array]:
        feeds = {name: array[:, self.checked_rows] for name, array in self.device_inputs.items()}
        return reference.evaluate(self.path, feeds, self.checked_outputs)
