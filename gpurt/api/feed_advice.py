"""What to do about a run's arguments or feeds, for the messages of runs that fail."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.dtypes import DType
from gpurt.ep import Array
from gpurt.graph import PreparedGraph, declared_shape, describe_node
from gpurt.options import RunOptions
from gpurt.prims.core import INDEX_OUT_OF_RANGE

Shape = tuple[int, ...]

_MOST_SHAPES = 4  # a decoder has dozens of inputs
_ABOUT_SIZES = re.compile(r"shape|broadcast|size|dimension|length|rank|channels", re.IGNORECASE)
# Each with the rank that it applies to, if only one.
_REARRANGEMENTS: list[tuple[str, int | None, Callable[[Shape], Shape]]] = [
    ("Add the batch axis, as `x[None]` does", None, lambda s: (1, *s)),
    ("Drop the first axis, as `x[0]` does", None, lambda s: s[1:] if s[:1] == (1,) else s),
    ("Put the channels first, as `x.transpose(0, 3, 1, 2)` does", 4, lambda s: (s[0], s[3], s[1], s[2])),
    ("Put the channels last, as `x.transpose(0, 2, 3, 1)` does", 4, lambda s: (s[0], s[2], s[3], s[1])),
    (
        "Put the channels first and add the batch axis, as `x.transpose(2, 0, 1)[None]` does",
        3,
        lambda s: (1, s[2], s[0], s[1]),
    ),
]


def check_run_arguments(output_names: Any, input_feed: Any, run_options: Any) -> None:
    """Raises `TypeError` for an argument of the wrong kind."""
    if not (hasattr(input_feed, "items") and all(isinstance(name, str) for name, _ in input_feed.items())):
        raise TypeError(
            "the inputs come second, in a dict from names to arrays: "
            "run(None, {session.get_inputs()[0].name: array})"
        ) from None
    if isinstance(output_names, str):
        raise TypeError(f"output_names is a list, such as [{output_names!r}], or None for all") from None
    if isinstance(output_names, Sequence) and not all(isinstance(name, str) for name in output_names):
        raise TypeError("output_names is a list of names, such as [session.get_outputs()[0].name]") from None
    if not isinstance(run_options, RunOptions | None):
        raise TypeError(f"run_options is a RunOptions or None, not {type(run_options).__name__}") from None


def for_wrong_dtype(given: DType, wanted: DType | None) -> str:
    if wanted == dtypes.STRING:
        return "Cast it, as `x.astype(str)` does"
    advice = f"Cast it, as `x.astype('{wanted}')` does (in PyTorch, `x.to(torch.{wanted})`)"
    is_image = given == np.uint8 and wanted in dtypes.FLOATS
    return f"{advice}, and scale it as in the model's training" if is_image else advice


def for_wrong_shape(shape: Shape, declared: Sequence[int | str | None]) -> str:
    """Returns the rearrangement that would make an array fit, or else the ways to make the sizes agree."""
    for advice, rank, rearranged in _REARRANGEMENTS:
        if rank in (None, len(shape)) and _fits(rearranged(shape), declared):
            return f"{advice} (in PyTorch, `permute`)" if "transpose" in advice else advice
    if len(shape) != len(declared):
        return "Reshape it to the declared axes"
    return "Resize, pad or split it to fit, or export the model with that axis dynamic"


def for_failed_node(message: str, model: PreparedGraph, feeds: Mapping[str, Array]) -> str | None:
    """Returns how the feeds may have caused a node's `InvalidArgument`, if its message suggests that."""
    nodes = (node for node in model.onnx.graph.all_nodes() if message.startswith(f"{describe_node(node)}:"))
    if (node := next(nodes, None)) is None:
        return None
    if INDEX_OUT_OF_RANGE in message:
        table = model.constants.get(node.inputs[0]) if node.inputs[0] is not None else None
        if node.op_type != "Gather" or table is None or node.attributes.get_int("axis"):
            return "Check the integer inputs that it depends on"
        return (
            f"Its table has {len(table)} rows. If it looks up token ids, use the model's own tokenizer; "
            "if positions, shorten the input"
        )
    if "must have one type" in message:
        return (
            "The model lacks a Cast there, as after a faulty conversion to float16; convert it again. If "
            "onnxruntime's converter failed in shape inference, pass it use_symbolic_shape_infer=False"
        )
    if not _ABOUT_SIZES.search(message.removeprefix(describe_node(node))) or not feeds:
        return None
    shapes = {name: list(array.shape) for name, array in list(feeds.items())[:_MOST_SHAPES]}
    advice = _find_size_clash(model, feeds) or (
        "Feed other sizes, such as those that it was exported with: a model can depend on a size that it "
        "declares dynamic"
    )
    return f"The inputs had the shapes {shapes}. {advice}"


def _fits(shape: Shape, declared: Sequence[int | str | None]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(size == dim for size, dim in pairs if isinstance(dim, int))


def _find_size_clash(model: PreparedGraph, feeds: Mapping[str, Array]) -> str | None:
    """Describes the first named size that two inputs give differently."""
    first: dict[str, tuple[int, str]] = {}
    for value in model.onnx.graph.inputs:
        if (name := value.name or "") in feeds:
            for dim, size in zip(declared_shape(value) or (), feeds[name].shape, strict=False):
                if isinstance(dim, str) and first.setdefault(dim, (size, name))[0] != size:
                    other_size, other = first[dim]
                    return f"Make {dim!r} one size: it is {other_size} in {other!r} and {size} in {name!r}"
    return None
