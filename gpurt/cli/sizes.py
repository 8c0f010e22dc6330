"""Chooses the named sizes of a model's inputs that the user left out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx

import gpurt
from gpurt.cli.model_files import decoder_settings, source_model
from gpurt.cli.terminal import CommandError

# As onnxruntime-genai's model builder and Optimum name a decoder's sizes.
_NEW, _PAST = "sequence_length", "past_sequence_length"
_TOTALS = ("total_sequence_length", f"{_PAST} + {_NEW}", f"{_PAST} + 1")
_HEAD_SIZE, _WINDOW = "kv_cache_dim", "past_sliding_length"


def complete_sizes(
    given: Mapping[str, int],
    names: Collection[str],
    default: int,
    model: Path,
    session: gpurt.InferenceSession,
) -> dict[str, int]:
    """A size is `default`, unless the model implies it. A batch is 1, as attention over a past needs."""
    sizes = {name: 1 if "batch" in name.lower() else default for name in names} | dict(given)
    total = sizes.get(_PAST, 0) + sizes.get(_NEW, default)
    if totals := [given[name] for name in _TOTALS if name in given]:
        total = totals[0]
        if _NEW not in given:
            sizes[_NEW] = max(total - given[_PAST], 1) if _PAST in given else 1
        sizes[_PAST] = max(total - sizes[_NEW], 0)
    if _PAST in names or _WINDOW in names:
        sizes |= dict.fromkeys(_TOTALS, total)
    if missing := {_HEAD_SIZE, _WINDOW}.intersection(names).difference(given):
        source = source_model(model, session)
        graph = source.read().graph
        if _HEAD_SIZE in missing:
            sizes[_HEAD_SIZE] = _head_size(graph, source.path.parent)
        if _WINDOW in missing:
            sizes[_WINDOW] = max(total, *(_attribute(node, "local_window_size") for node in graph.node))
    return sizes | dict(given)


def _head_size(graph: onnx.GraphProto, folder: Path) -> int:
    """From the width of attention's output, or else from the builder's settings."""
    widths = {each.name: each.type.tensor_type.shape.dim[-1:] for each in graph.value_info}
    caches = {
        each.name
        for each in graph.input
        if any(dim.dim_param == _HEAD_SIZE for dim in each.type.tensor_type.shape.dim)
    }
    for node in graph.node:
        if (heads := _attribute(node, "num_heads")) > 0 and caches.intersection(node.input):
            for width in widths.get(node.output[0], ()):
                if width.dim_value:
                    return int(width.dim_value // heads)
    if isinstance(size := decoder_settings(folder).get("head_size"), int):
        return size
    raise CommandError(f"the model does not say how wide its heads are; give --dim {_HEAD_SIZE}=N")


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)
