"""A model's files, in a folder or on the Hugging Face Hub, and the settings inside them."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from gpurt import wrong_files
from gpurt.llm.errors import ModelError

T = TypeVar("T")

# Small files that a model may or may not have. All others are downloaded only when asked for.
DESCRIPTIONS = [
    "config.json",
    "genai_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
ADDED_TOKENS = "added_tokens.json"  # optional too, but read only beside an older tokenizer_config.json
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PLAIN_FILE_NAME = re.compile(r"\w[\w .+=()-]*")


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object whose values are checked as they are read. `null` counts as absent."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "JsonConfig":
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path} does not hold a JSON object")
        return cls(path, values)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns the type-checked value of `key`, which is required unless there is a default."""
        value = self.values.get(key)
        if value is None:
            if default is None:
                raise ModelError(f"{self.path} does not give {key!r}")
            return default
        # JSON has one kind of number, and writers differ on 8 against 8.0.
        if kind is float and type(value) is int:
            value = float(value)
        elif kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not kind:
            raise ModelError(f"{self.path}: {key!r} should be of type {kind.__name__}, not {value!r}")
        return value

    def section(self, key: str) -> "JsonConfig":
        return JsonConfig(self.path, self.get(key, dict, {}))


class ModelFiles:
    """The files of `source`: a folder if one has that name, and otherwise a repository on the Hub."""

    def __init__(
        self, source: str | os.PathLike[str], *, revision: str | None = None, progress: bool = False
    ) -> None:
        """`revision` is a branch, tag or commit on the Hub."""
        self.name = os.fspath(source)
        self.folder = Path(source).expanduser()
        self._revision = revision
        self.on_hub = not (self.name and self.folder.is_dir())
        self._progress = progress
        if not self.on_hub:
            if revision is not None:
                raise ValueError(f"{self.name} is a folder, so it has no revision {revision!r}")
            return
        if self.folder.is_file():
            cure = wrong_files.explain_file(self.folder) or "give the folder that holds the model"
            raise ModelError(f"{self.name} is a file; {cure}")
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
            raise ModelError(f"no such folder: {self.name!r}; name one, or a Hub model as in Qwen/Qwen3-0.6B")
        with self._hub_errors(f"{self.name} is not a folder, and cannot be fetched from the Hub"):
            self.folder = self._download_snapshot(DESCRIPTIONS, revision)

    def has(self, name: str) -> bool:
        """Whether the model has one of the small optional files."""
        return (self.folder / name).is_file()

    def config(self, name: str) -> JsonConfig:
        """Reads one of the small optional JSON files. It is empty if the file is absent."""
        return JsonConfig.read(self.folder / name) if self.has(name) else JsonConfig(self.folder / name, {})

    def fetch(self, name: object) -> Path:
        """Returns a required file's path, downloading it if need be. `name` may be untrusted."""
        if not isinstance(name, str) or not _PLAIN_FILE_NAME.fullmatch(name):
            raise ModelError(f"{self.name} refers to {name!r}, which is not a plain file name")
        if self.on_hub and not self.has(name):
            if self._progress and not sys.stderr.isatty():  # with no bar, a long download looks like a hang
                print(f"Downloading {name} of {self.name}...", file=sys.stderr)
            with (
                self._hub_errors(f"cannot download {name} of {self.name}"),
                suppress(RemoteEntryNotFoundError),
            ):
                commit = self.folder.name  # so that all files are of one revision
                huggingface_hub.hf_hub_download(
                    self.name, name, revision=commit, tqdm_class=_ShownBar if self._progress else _HiddenBar
                )
        if not self.has(name):
            cure = "copy it from the original model"
            if name == "tokenizer.json":
                cure += ", or write it with `AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)`"
            raise ModelError(f"{self.name} has no {name}; {cure}")
        if wrong_files.explain_file(self.folder / name) == wrong_files.LFS_POINTER:
            raise ModelError(f"{self.folder / name} cannot be read: {wrong_files.LFS_POINTER}")
        return self.folder / name

    def fetch_optional(self, name: str) -> None:
        """Downloads a file if the repository has it."""
        if self.on_hub and not self.has(name):
            with self._hub_errors(f"cannot download {name} of {self.name}"):
                # The client warns if nothing matches, so one file that is here already is named too.
                self._download_snapshot([name, "tokenizer.json"], revision=self.folder.name)

    def _download_snapshot(self, names: list[str], revision: str | None) -> Path:
        folder = huggingface_hub.snapshot_download(
            self.name, revision=revision, allow_patterns=names, tqdm_class=_HiddenBar
        )
        return Path(folder)

    @contextmanager
    def _hub_errors(self, failure: str) -> Iterator[None]:
        """Turns the Hub client's errors into a `ModelError` that names the cause and the cure."""
        try:
            yield
        except GatedRepoError as error:
            cure = "accept its terms on the Hub, then run `hf auth login`"
            raise ModelError(f"{self.name} is a gated model: {cure}") from error
        except RevisionNotFoundError as error:
            raise ModelError(f"{self.name} has no revision {self._revision!r} on the Hub") from error
        except (RepositoryNotFoundError, HFValidationError) as error:
            cure = "for a private one, run `hf auth login`"
            raise ModelError(f"{self.name} is neither a folder nor a model on the Hub ({cure})") from error
        except Exception as error:  # the client passes on whatever its transports raise
            raise ModelError(f"{failure}: {_explain_hub_error(error)}") from error


def _explain_hub_error(error: Exception) -> str:
    if not isinstance(error, LocalEntryNotFoundError):
        return " ".join(str(error.__cause__ or error).split())
    # Only the error for an incomplete snapshot has this attribute, and its text lists the missing files.
    incomplete = hasattr(error, "snapshot_path")
    cause = " ".join(str(error if incomplete else error.__cause__ or error).split()).rstrip(".")
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        return f"{cause}. Try again where the Hub can be reached, or name a folder that holds the model"
    cause = cause if incomplete else "it is not in the cache, and offline mode is on"
    return f"{cause}. Run once online with HF_HUB_OFFLINE=0, or name a folder that holds the model"


class _ShownBar(tqdm):
    """The Hub client's bar, drawn only on a terminal."""

    hidden: bool | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": self.hidden})  # type: ignore[no-untyped-call]


class _HiddenBar(_ShownBar):
    hidden = True
