"""Says what a path is, when it is not the model that it was taken for, and what to do about it."""

import contextlib
import itertools
import os
import re
import shlex
from pathlib import Path

from gpurt.wording import closest

HEAD_BYTES = 64  # enough to recognise any of the formats
LFS_POINTER = "it is a Git LFS pointer. Fetch the real file with `git lfs pull`"

_EXPORT = "optimum-cli export onnx --model {} --task TASK exported"
_FORMATS = {
    rb"\Z": "it is empty. Export or download it again",
    rb"version https://git-lfs": LFS_POINTER,
    rb"(?i)\s*<(!doctype|html)": (
        "it is a web page. Download the file itself: on Hugging Face, its link has /resolve/ in place of "
        "/blob/, and on GitHub, /raw/"
    ),
    rb"PK\x03\x04|\x80[\x02-\x05]": (
        "it is a zip archive or a pickle, as PyTorch's checkpoints are. Load it in PyTorch, and export it "
        "with `torch.onnx.export`"
    ),
    rb"GGUF": (
        "it is in llama.cpp's GGUF format. Give `gpurt generate` the Hub name of the checkpoint that it was "
        "made from, with `--precision int4`"
    ),
    rb'(?s).{4}\0{4}\{"': (
        "it holds safetensors weights, with no graph. Give its folder to `gpurt generate` if it is a "
        f"language model, or else to `{_EXPORT.format('FOLDER')}`"
    ),
}


def explain_format(head: bytes) -> str | None:
    """Returns what a file that starts with these bytes is, and what to do, if the format is a known one."""
    return next((text for pattern, text in _FORMATS.items() if re.match(pattern, head)), None)


def explain_file(path: Path) -> str | None:
    with path.open("rb") as file:
        return explain_format(file.read(HEAD_BYTES))


def explain_missing(path: Path) -> str:
    """Returns the likeliest reason that nothing is at `path`, as a sentence that says what to do."""
    text = path.as_posix()
    if re.match(r"\w{2,}:/", text):
        return "gpurt reads only local files, so download it first"
    if text.startswith("~"):
        return f"Only a shell expands ~, so write {os.path.expanduser(path)}"
    with contextlib.suppress(OSError):
        suffix = path.suffix or ".onnx"
        stems = (each.stem for each in path.parent.iterdir() if each.suffix == suffix and each.exists())
        if match := closest(path.stem, stems, likeness=0.65):
            return f"Did you mean {path.with_name(match + suffix)}?"
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) and path.suffix != ".onnx" and not path.parent.exists():
        return (
            f"If it is a model on the Hugging Face Hub, `hf download {text} --include '*.onnx*' --local-dir "
            f"{path.name}` fetches its ONNX files, and `gpurt generate` takes a language model by that name"
        )
    return "Check the path" + ("" if path.is_absolute() else f", which is relative to {Path.cwd()}")


def onnx_files_in(folder: Path) -> list[Path]:
    """Returns the ONNX files in a folder and just below it, with the shortest names first."""
    found = itertools.chain(folder.glob("*.onnx"), folder.glob("*/*.onnx"))
    return sorted(found, key=lambda path: (len(str(path)), path))


def explain_folder(folder: Path) -> str:
    """Returns what to name in place of a folder."""
    if files := onnx_files_in(folder):
        return f"Name an ONNX file in it, such as {files[0]}"
    if (folder / "config.json").exists():
        return (
            "It holds a checkpoint: give it to `gpurt generate` if it is a language model, or else export it "
            f"with `{_EXPORT.format(shlex.quote(str(folder)))}`"
        )
    return "Name a .onnx file; this folder holds none"
