"""Finds the ONNX model in what a caller names."""

from pathlib import Path

from gpurt.llm.errors import ModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.convert import convert

GENAI_CONFIG = "genai_config.json"


def is_package(files: ModelFiles) -> bool:
    return files.has("manifest.json") and not (files.has(GENAI_CONFIG) or files.has("config.json"))


def graph_files(files: ModelFiles, precision: str | None, device: str, progress: bool) -> ModelFiles:
    """Returns the folder with the ONNX model, converting a checkpoint if need be."""
    if files.has(GENAI_CONFIG):
        if precision is not None:
            raise ValueError(f"{files.name} is an ONNX model already, so its precision cannot be chosen")
        return files
    if not files.has("config.json"):
        raise ModelError(
            f"{files.name} holds no model: it has neither config.json nor {GENAI_CONFIG}. Name the folder or "
            "the Hub name of a language model's checkpoint"
        )
    if precision is None:
        precision = "float16" if device == "cuda" else "float32"
    return ModelFiles(convert(files, precision, device, progress=progress))


def graph_path(files: ModelFiles) -> Path:
    """Returns the decoder's ONNX file, downloading it and its weights if need be."""
    path = files.fetch(files.config(GENAI_CONFIG).section("model").section("decoder").get("filename", str))
    if files.on_hub:
        files.fetch(f"{path.name}.data")
    return path
