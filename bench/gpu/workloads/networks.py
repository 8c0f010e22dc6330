"""What an encoder and a convolutional network have in common as workloads."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.gpu import reference
from bench.gpu.workloads.base import Cost, Workload
from gpurt.llm.writer.onnx_file import OnnxFile
from gpurt.llm.writer.precision import Array

OUTPUT = "output"


class SeededGraphBuilder:
    """Builds a graph with seeded weights. They are drawn as float16, so they are equal in every dtype."""

    def __init__(self, file: OnnxFile, dtype: np.dtype[Any]) -> None:
        self.file, self.dtype = file, dtype
        self._random = np.random.default_rng(0)
        self._scopes = map(str, itertools.count())

    def __call__(self, op_type: str, *inputs: str, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        return self.file.node(op_type, next(self._scopes), inputs, outputs, **attributes)

    def integers(self, *values: int) -> str:
        return self.file.constant(next(self._scopes), list(values))

    def scalar(self, value: float) -> str:
        return self.file.weight(f"scalar.{next(self._scopes)}", np.array([value], self.dtype))

    def normal(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> str:
        values = self._random.standard_normal(shape, np.float32) * deviation + mean
        return self.file.weight(name, values.astype(np.float16).astype(self.dtype))


@dataclass(frozen=True, kw_only=True)
class NetworkWorkload(Workload):
    """A model with a dynamic batch, whose inputs and output stay on the device."""

    batch: int

    @property
    def path(self) -> Path:
        return self._write_graph(
            lambda file: self._build(SeededGraphBuilder(file, self.dtype)), self._model_key
        )

    @property
    def outputs(self) -> list[str]:
        return [OUTPUT]

    @property
    def cost(self) -> Cost:
        return Cost(items=self.batch)

    @property
    def checked_rows(self) -> list[int]:
        """The rows of the batch's last item."""
        rows = self.batch * self.tokens
        return list(range(rows - self.tokens, rows))

    @property
    @abstractmethod
    def _model_key(self) -> object: ...

    @abstractmethod
    def _build(self, op: SeededGraphBuilder) -> None: ...

    def _reference(self) -> list[Array]:
        last = {name: array[-1:] for name, array in self.device_inputs.items()}
        return reference.evaluate(self.path, last, self.outputs)
