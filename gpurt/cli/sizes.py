"""Chooses the named sizes of a model's inputs that the user left out."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx

import gpurt
from gpurt.cli.model_files import source_model
from gpurt.cli.terminal import CommandError

# As onnxruntime-genai's model builder and Optimum name a decoder's sizes.
_NEW, _PAST = "sequence_length", "past_sequence_length"
_TOTALS = ("total_sequence_length", f"{_PAST} + {_NEW}", f"{_PAST} + 1")
_HEAD_SIZE, _WINDOW, _PRESENT_WINDOW = "kv_cache_dim", "past_sliding_length", "total_sliding_length"


def complete_sizes(
    given: Mapping[str, int],
    names: Collection[str],
    default: int,
    model: Path,
    session: gpurt.InferenceSession,
) -> dict[str, int]:
    """Returns a value for each named size: given, implied by the model, 1 for a batch, or `default`."""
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
        graph = source_model(model, session).read().graph
        if _HEAD_SIZE in missing:
            sizes[_HEAD_SIZE] = _head_size(graph)
        if _WINDOW in missing:
            sizes[_WINDOW] = max(total, *(_int_attribute(node, "local_window_size") for node in graph.node))
    return sizes | dict(given)


def encoder_sizes(model: Path, session: gpurt.InferenceSession) -> dict[str, dict[int, int]]:
    """Returns, by input and axis, the sizes that only a search node's encoder declares, as Whisper's does."""
    if all(each.name != "max_length" for each in session.get_inputs()):
        return {}
    return {
        name: {axis: n.dim_value for axis, n in enumerate(first.type.tensor_type.shape.dim) if n.dim_value}
        for node in source_model(model, session).read().graph.node
        for attribute in node.attribute
        if attribute.name == "encoder"
        for name, first in zip(node.input[:1], attribute.g.input, strict=False)
    }


def without_unused_cache_slots(
    session: gpurt.InferenceSession, feeds: Mapping[str, Any], outputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Trims sliding-window KV caches to their used slots. onnxruntime leaves garbage in the rest."""
    defined = dict(outputs)
    for each in session.get_outputs():
        if each.name in outputs and _PRESENT_WINDOW in each.shape and "attention_mask" in feeds:
            axes = [slice(None)] * each.shape.index(_PRESENT_WINDOW)
            defined[each.name] = outputs[each.name][(*axes, slice(feeds["attention_mask"].shape[-1]))]
    return defined


def _head_size(graph: onnx.GraphProto) -> int:
    """Infers the attention head size from the width of attention's output."""
    widths = _last_axis_sizes(graph)
    caches = {
        each.name
        for each in graph.input
        if any(dim.dim_param == _HEAD_SIZE for dim in each.type.tensor_type.shape.dim)
    }
    for node in graph.node:
        heads = _int_attribute(node, "num_heads")
        if heads > 0 and caches.intersection(node.input) and widths.get(node.output[0]):
            return widths[node.output[0]] // heads
    raise CommandError(f"the model does not say how wide its heads are; give --dim {_HEAD_SIZE}=N")


def _last_axis_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """Returns the last size of each value for which it is declared, or is a GEMM's K."""
    rows = {each.name: each.dims[0] for each in graph.initializer if len(each.dims) == 2}
    widths = {
        node.input[0]: _int_attribute(node, "K") or rows.get(node.input[1], 0)
        for node in graph.node
        if node.op_type in ("MatMul", "MatMulNBits")
    }
    for each in graph.value_info:
        if (dims := each.type.tensor_type.shape.dim) and dims[-1].dim_value:
            widths[each.name] = dims[-1].dim_value
    return widths


def _int_attribute(node: onnx.NodeProto, name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)
