"""The weights of a safetensors checkpoint, read one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gpurt.llm.errors import ModelError, UnsupportedModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.graph import EMBEDDING, HEAD
from gpurt.llm.writer.precision import Array, Int4Matrix, quantize

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def fetch_shards(files: ModelFiles) -> list[Path]:
    if not files.has(_INDEX) or files.has(_SINGLE_FILE):
        if not files.has(_SINGLE_FILE) and any(files.folder.glob("pytorch_model*.bin")):
            raise UnsupportedModelError("its weights are in PyTorch's format, not safetensors")
        return [files.fetch(_SINGLE_FILE)]
    names = {str(name) for name in files.config(_INDEX).get("weight_map", dict).values()}
    return [files.fetch(name) for name in sorted(names)]


class Checkpoint:
    """Reads tensors from safetensors shards by name, and tracks those not read yet."""

    def __init__(self, name: str, shards: list[Path]) -> None:
        self._name = name
        self._shard_of: dict[str, Path] = {}
        for shard in shards:
            with _open_shard(shard) as file:
                self._shard_of |= dict.fromkeys(file.keys(), shard)
        # Old checkpoints store their rotary frequencies, which transformers computes afresh too.
        self.unread = {name for name in self._shard_of if not name.endswith("rotary_emb.inv_freq")}
        self.on_read: Callable[[], object] = lambda: None
        self._aliases: dict[str, str] = {}

    def tie_embeddings(self) -> bool:
        """Makes the head and the embedding one tensor, unless the checkpoint holds two that differ."""
        if HEAD not in self._shard_of:
            return True
        if EMBEDDING not in self._shard_of:
            self._aliases[EMBEDDING] = HEAD
        elif np.array_equal(self._read(HEAD), self._read(EMBEDDING)):
            self.unread.remove(HEAD)
        else:
            return False
        return True

    def dense(self, name: str, shape: tuple[int, ...]) -> Array:
        """Returns a tensor, after checking its shape."""
        name = self._aliases.get(name, name)
        if name not in self._shard_of:
            raise ModelError(f"{self._name} has no tensor {name}")
        tensor = self._read(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{self._name}: {name} has shape {tensor.shape}, but config.json implies {shape}"
            )
        if name in self.unread:
            self.unread.remove(name)
            self.on_read()
        return tensor

    def quantized(self, name: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> Int4Matrix:
        return quantize(self.dense(name, shape), dtype)

    def _read(self, name: str) -> Array:
        with _open_shard(self._shard_of[name]) as file:
            stored_as = file.get_slice(name).get_dtype()
            if stored_as not in ("F64", "F32", "F16", "BF16"):
                raise UnsupportedModelError(f"its tensor {name} is stored as {stored_as}")
            tensor: Array = file.get_tensor(name)
        return tensor


@contextmanager
def _open_shard(shard: Path) -> Iterator[Any]:
    """Opens a shard without mapping it, since overwriting a mapped one would cause SIGBUS."""
    try:
        with safe_open(shard, framework="numpy", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise ModelError(f"{shard} is truncated or is not a safetensors file: {error}") from error
