"""Models of any size with seeded weights, for tests and benchmarks."""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpurt.llm.writer.architecture import Architecture
from gpurt.llm.writer.graph import EMBEDDING, write_model
from gpurt.llm.writer.precision import (
    BLOCK_SIZE,
    Array,
    Int4Matrix,
    Precision,
    block_count,
    cast,
    quantize,
    transposed,
)

_WINDOW_STARTS = 1 << 14


def write_seeded_model(
    folder: str | os.PathLike[str],
    architecture: Architecture,
    precision: str = "float16",
    *,
    device: str = "cuda",
    seed: int = 0,
) -> Path:
    """Writes a model with random weights into `folder`, and returns the path of its `model.onnx`.

    `precision` is float32, float16, bfloat16 or int4. `device` matters to int4 alone, whose activations
    are float16 for "cuda" and float32 for "cpu". One seed gives the same model in every precision, up to
    rounding. Activations and logits have a variance near 1.
    """
    number_format = Precision.named(precision, device)
    weights = SeededWeights(architecture, number_format.dtype, seed)
    return write_model(Path(folder), architecture, number_format, weights)


class SeededWeights:
    """Cuts every matrix from one small pool of normal values, so that a model costs little but copying.

    The pool is as wide as a quantization block. Each block of a matrix's columns is a window of the
    pool's rows, which is why quantizing the pool once quantizes every matrix.
    """

    def __init__(self, architecture: Architecture, dtype: np.dtype[Any], seed: int) -> None:
        arch = architecture
        tallest = max(arch.vocab_size, arch.mlp_size, arch.hidden_size, arch.heads * arch.head_size)
        shape = (tallest + _WINDOW_STARTS, BLOCK_SIZE)
        self._pool = np.random.default_rng(seed).standard_normal(shape, np.float32)
        self._transposed_pools: dict[int, Array] = {}
        self._quantized_pools: dict[int, Int4Matrix] = {}
        self._tied_embeddings = arch.tied_embeddings
        self._dtype = dtype
        self._seed = seed

    def dense(self, name: str, shape: tuple[int, ...]) -> Array:
        """Returns an unquantized random weight, which depends only on the seed and its name."""
        if len(shape) == 1:  # a bias, or the gain of a norm
            return self._generator_for(name).normal(0 if name.endswith(".bias") else 1, 0.1, shape)
        rows, columns = shape
        # Each matrix is built in the order that the graph stores it, which saves a transposing copy.
        if name == EMBEDDING and not self._tied_embeddings:
            pool = cast(self._pool_for(columns), self._dtype)
            return pool.take(self._pool_rows(name, rows, columns), axis=0).reshape(rows, -1)[:, :columns]
        if columns not in self._transposed_pools:
            self._transposed_pools[columns] = transposed(self._pool_for(columns), self._dtype)
        pool = self._transposed_pools[columns]
        windows = [pool[:, start : start + rows] for start in self._window_starts(name, columns)]
        return np.vstack(windows)[:columns].T

    def quantized(self, name: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> Int4Matrix:
        rows, columns = shape
        if columns not in self._quantized_pools:
            self._quantized_pools[columns] = quantize(self._pool_for(columns), dtype)
        codes, scales = self._quantized_pools[columns]
        picks = self._pool_rows(name, rows, columns)
        return Int4Matrix(codes[:, 0].take(picks, axis=0), scales[:, 0].take(picks))

    def _pool_for(self, columns: int) -> Array:
        """Returns the pool, scaled so that a matmul with K = `columns` keeps its input's variance."""
        return self._pool * np.float32(columns**-0.5)

    def _window_starts(self, name: str, columns: int) -> Array:
        """Where in the pool the window for each block of columns begins."""
        return self._generator_for(name).choice(_WINDOW_STARTS, block_count(columns), replace=False)

    def _pool_rows(self, name: str, rows: int, columns: int) -> Array:
        """The pool's row for each block of each of the matrix's rows."""
        return np.arange(rows)[:, None] + self._window_starts(name, columns)

    def _generator_for(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])
