"""Tells whether two sessions that were made from one path hold the same model."""

from pathlib import Path

from gpurt import errors
from gpurt.api.opened_model import OpenedModel
from gpurt.api.package_variant import PackagedModel
from gpurt.graph import files
from gpurt.graph.source_file import SourceFile
from gpurt.package.schema import MANIFEST_FILE


class Fingerprint:
    """The files that a session has read. They are hashed only on demand, so loading pays nothing.

    A compiled model holds the hashes of its payloads, and they hold those of the weights that they leave out.
    """

    def __init__(self, opened: OpenedModel, packaged: PackagedModel | None, folder: Path | None) -> None:
        """`folder` is the package's, if the session selected its own variant."""
        part = f"variant {packaged.variant.name}" if packaged else "model"
        self._parts = {part: files.origin_of(opened.model.onnx).versions}
        if folder:
            self._parts["manifest"] = (SourceFile((folder / MANIFEST_FILE).absolute()),)

    def digests(self) -> dict[str, list[str]]:
        """Returns the files' hashes for each part: the model or variant, and the manifest."""
        try:
            return {part: [file.digest() for file in read] for part, read in self._parts.items()}
        except (errors.Fail, OSError) as error:
            raise errors.Fail("the model's files have changed since the session was made") from error
