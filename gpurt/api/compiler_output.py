"""Writes the files of a compiled model. None is moved into place until all are written."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from gpurt import errors
from gpurt.drafts import FileDraft, drafting
from gpurt.dtypes import NDArray
from gpurt.ep.callbacks import EpContextConfig
from gpurt.ep.compiled import Bytes
from gpurt.graph import serialization, stored_subgraph, weights


class CompiledModelFiles:
    """Stages a compiled model's ONNX file, payloads and weights beside their destinations."""

    def __init__(
        self,
        folder: Path | None,
        stem: str,
        callbacks: EpContextConfig,
        inputs: Iterable[Path],
        *,
        names_by_content: bool,
    ) -> None:
        """With `names_by_content` a payload file's name has its hash, so it replaces no other model's."""
        self._names_by_content = names_by_content
        self._folder, self._stem, self._callbacks = folder, stem, callbacks
        self._inputs = {path.resolve() for path in inputs}
        self._drafts: dict[Path, FileDraft] = {}  # by folder
        self._files: dict[Path, BinaryIO] = {}
        self._cleanup = ExitStack()
        self._payloads = 0

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Publishes the staged files if the block succeeds, and deletes them otherwise."""
        try:
            with self._cleanup:
                yield
                for file in self._files.values():
                    file.close()
                for draft in self._drafts.values():
                    draft.publish()
        except OSError as error:
            raise errors.Fail(f"cannot write the compiled model: {error}") from None

    def file(self, path: Path) -> BinaryIO:
        """Returns the open staging file for `path`, which may not be one of the source's files."""
        if path not in self._files:
            folder = path.parent.resolve()
            if folder / path.name in self._inputs or path.resolve() in self._inputs:
                raise errors.InvalidArgument(
                    f"{path} is a file of the model that is being compiled; name another output"
                )
            if folder not in self._drafts:
                self._drafts[folder] = self._cleanup.enter_context(drafting(path))
            self._files[path] = self._cleanup.enter_context((self._drafts[folder].new / path.name).open("wb"))
        return self._files[path]

    def store_payload(self, provider: str, pieces: Sequence[Bytes]) -> str:
        """Writes a provider's payload to a file or to the user's callback, and returns its name."""
        maker = re.sub(r"\W", "_", provider.removesuffix("ExecutionProvider").lower())
        name = f"{self._stem}_{maker}_{self._payloads}"
        if self._names_by_content and self._callbacks.write is None:
            name += f"_{_digest(pieces)}"
        name += ".bin"
        self._payloads += 1
        if self._callbacks.write is not None:
            self._callbacks.write_payload(name, b"".join(pieces))
        else:
            self.file(self._beside_model(name)).writelines(pieces)
        return name

    def store_weights_in(self, name: str, threshold: int) -> serialization.WeightStore:
        """Returns a function that appends each weight of `threshold` bytes or more to that file."""

        def store(value: ir.Value, array: NDArray) -> weights.ExternalLocation | None:
            data = serialization.raw_bytes(array)
            if len(data) < threshold:
                return None
            path = self._beside_model(name)
            file = self.file(path)
            file.write(bytes(-file.tell() % stored_subgraph.WEIGHT_ALIGNMENT))
            location = path.relative_to(self._beside_model("")).as_posix()
            place = weights.ExternalLocation(location, file.tell(), len(data))
            file.write(data)
            return place

        return store

    def _beside_model(self, name: str) -> Path:
        if self._folder is None:
            raise errors.InvalidArgument(
                f"{name} has no folder to go to: embed the payload, or call set_ep_context_binary_information"
            )
        folder = Path(os.path.abspath(self._folder))
        path = Path(os.path.abspath(folder / name))
        if not path.is_relative_to(folder):
            raise errors.InvalidArgument(f"{name} is outside the compiled model's folder, {folder}")
        return path


def _digest(pieces: Sequence[Bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]
