"""Turns a checkpoint into an ONNX model, once: the result is kept in gpurt's cache."""

import contextlib
import dataclasses
import hashlib
import shlex
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm  # type: ignore[import-untyped]

from gpurt import caches, drafts
from gpurt.llm.errors import ModelError, UnsupportedModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.architecture import Architecture
from gpurt.llm.writer.checkpoint import Checkpoint, fetch_shards
from gpurt.llm.writer.config import read_architecture
from gpurt.llm.writer.graph import write_model
from gpurt.llm.writer.onnx_file import DATA_FILE, MODEL_FILE
from gpurt.llm.writer.precision import Precision

_BUILDER_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int4": "int4"}
_RECEIPT = "receipt"  # in an entry: a digest of the state that its other files were left in


def convert(files: ModelFiles, precision: str, device: str, *, progress: bool = False) -> Path:
    """Converts a checkpoint to ONNX unless the cache has it, and returns the model's folder."""
    number_format = Precision.named(precision, device)
    try:
        architecture = read_architecture(files.config("config.json"))  # before any weights are downloaded
        shards = fetch_shards(files)
        # A slot holds one checkpoint in one precision, so that a new version replaces the old.
        slot = caches.LLM.folder / f"{_digest(files.folder.resolve())}-{number_format}"
        versions = {shard: _version_stamp(shard) for shard in shards}
        sources = [(shard.resolve(), *version) for shard, version in versions.items()]
        entry = slot / _digest(_writer_source(), architecture, sources)

        def write(folder: Path) -> None:
            _write_onnx(folder, Checkpoint(files.name, shards), architecture, number_format, progress)
            if changed := [shard for shard in shards if _version_stamp(shard) != versions[shard]]:
                raise ModelError(f"{changed[0]} changed while it was being converted; try again")

        if not _is_intact(entry):
            caches.LLM.trim()
            _write_cache_entry(entry, write)
        caches.mark_used(slot)
        return entry
    except UnsupportedModelError as error:
        command = _builder_command(files, precision, device)
        advice = f"Try onnxruntime-genai's model builder, and give gpurt the folder that it writes: {command}"
        raise UnsupportedModelError(f"gpurt cannot convert {files.name}: {error}. {advice}") from error
    except FloatingPointError as error:
        problem = f"{files.name} has weights too large for {number_format.dtype.name}"
        raise ModelError(f"{problem}; choose the precision bfloat16 or float32") from error


def _write_cache_entry(entry: Path, write: Callable[[Path], None]) -> None:
    """Writes `entry` whole or not at all, unless another process gets there first."""
    slot = entry.parent
    try:
        slot.parent.mkdir(parents=True, exist_ok=True)
        with caches.lock_for(slot):
            if _is_intact(entry):
                return
            caches.discard(slot)  # an older version, or a damaged one
            with drafts.drafting(slot) as draft:
                write(folder := draft.new / slot.name / entry.name)
                (folder / _RECEIPT).write_bytes(_receipt(folder))
                draft.publish(replaces_folders=True)
    except OSError as error:
        cure = "set GPURT_CACHE_DIR to a writable folder with enough room"
        raise ModelError(f"cannot write the converted model ({error}); {cure}") from error


def _write_onnx(
    folder: Path, checkpoint: Checkpoint, arch: Architecture, precision: Precision, progress: bool
) -> None:
    if arch.tied_embeddings:
        arch = dataclasses.replace(arch, tied_embeddings=checkpoint.tie_embeddings())
    title = f"Converting to {precision}"
    hidden = None if progress else True  # None: shown on a terminal only
    with tqdm(desc=title, total=len(checkpoint.unread), unit="tensor", leave=False, disable=hidden) as bar:
        checkpoint.on_read = bar.update
        write_model(folder, arch, precision, checkpoint)
    if checkpoint.unread:
        raise UnsupportedModelError(
            f"its config.json leaves no place for the tensor {min(checkpoint.unread)}"
        )


def _is_intact(entry: Path) -> bool:
    with contextlib.suppress(OSError):
        return (entry / _RECEIPT).read_bytes() == _receipt(entry)
    return False


def _receipt(entry: Path) -> bytes:
    """Returns a digest of the sizes and times of a cache entry's files, to detect later changes."""
    stamps = [_version_stamp(entry / name) for name in (MODEL_FILE, DATA_FILE, "genai_config.json")]
    return _digest(stamps).encode()


def _version_stamp(path: Path) -> tuple[int, ...]:
    """Returns numbers that change whenever the file does. Unlike mtime, ctime cannot be set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _writer_source() -> list[bytes]:
    """Returns this package's source code, so that a changed writer converts again."""
    return [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _builder_command(files: ModelFiles, precision: str, device: str) -> str:
    source = ["-m", files.name] if files.on_hub else ["-i", str(files.folder)]
    target = ["-p", _BUILDER_PRECISIONS[precision], "-e", device, "-o", "OUTPUT_FOLDER"]
    return shlex.join(["python", "-m", "onnxruntime_genai.models.builder", *source, *target])
