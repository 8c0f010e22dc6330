"""The interface of a workload, and the scratch files that workers share."""

import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from filelock import FileLock

from bench.decoding import cache_names
from gpurt.llm.writer import Architecture
from gpurt.llm.writer.onnx_file import DATA_FILE, MODEL_FILE, OnnxFile
from gpurt.llm.writer.precision import Array, Precision


class Cost(NamedTuple):
    """The work in a step: `calls` equal calls, and the least that one of them must read or compute."""

    calls: int = 1
    nbytes: float = 0
    flops: float = 0
    tokens: int = 0
    items: int = 0
    """Texts or images."""


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """A seeded model with its inputs, its float64 answer and its cost.

    Cheap to make and to pickle. The model and the arrays are made on first use, in the worker.
    """

    scratch: Path
    precision: str = "float16"
    tf32: bool = False
    tokens: int = 1
    """Rows of activations in a step, for each item of the batch."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return Precision.named(self.precision, "cuda").dtype

    @property
    @abstractmethod
    def path(self) -> Path: ...

    @cached_property
    @abstractmethod
    def device_inputs(self) -> dict[str, Array]:
        """The inputs that stay on the device, each in a buffer of its own. Value caches are BNSH."""

    @cached_property
    def steps(self) -> list[dict[str, Array]]:
        """The host inputs of each step. Steps are run in a cycle, and none changes the first one's answer."""
        return [{}]

    @property
    def caches(self) -> dict[str, str]:
        """Maps each past KV input to its present output."""
        return {}

    @property
    @abstractmethod
    def outputs(self) -> list[str]:
        """The names of the outputs other than the KV caches."""

    @property
    @abstractmethod
    def output_shape(self) -> tuple[int, ...]: ...

    @property
    def returns_to_host(self) -> bool:
        return False

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @property
    def layer_count(self) -> int:
        """How many layers' roundings reach an output."""
        return 1

    @property
    def checked_outputs(self) -> list[str]:
        return list(dict.fromkeys([self.outputs[0], self.outputs[-1]]))

    @property
    @abstractmethod
    def checked_rows(self) -> list[int]:
        """The rows to check, of an output seen as a matrix. float64 is too slow for a whole prompt."""

    def expected(self) -> Array:
        """The first step's answer as [checked outputs, checked rows, width], computed only once."""

        def write(folder: Path) -> None:
            np.save(folder / "expected.npy", [each.reshape(-1, each.shape[-1]) for each in self._reference()])

        return np.asarray(np.load(written_once(self.scratch, ("expected", self), write) / "expected.npy"))

    @abstractmethod
    def _reference(self) -> list[Array]: ...

    def _write_graph(self, build: Callable[[OnnxFile], None], key: object = None) -> Path:
        """Writes the model that `build` makes, once for each `key`, and returns its path."""

        def write(folder: Path) -> None:
            with (folder / DATA_FILE).open("wb") as data:
                file = OnnxFile(data)
                build(file)
            onnx.save(file.model, folder / MODEL_FILE)

        return written_once(self.scratch, key or self, write) / MODEL_FILE

    def _normal(self, seed: int, *shape: int) -> Array:
        return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(self.dtype)

    def _random_caches(
        self, arch: Architecture, layers: int, capacity: int, batch: int = 1
    ) -> dict[str, Array]:
        shape = (batch, arch.kv_heads, capacity, arch.head_size)
        keys, values = self._normal(1, *shape), self._normal(2, *shape)
        return {name: keys if name.endswith(".key") else values for name in cache_names(layers)}


def written_once(scratch: Path, key: object, write: Callable[[Path], object]) -> Path:
    """Returns the folder that `write` fills, once for each `key`. It never holds a partial write."""
    folder = scratch / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=scratch))
            write(draft)
            draft.rename(folder)
    return folder
