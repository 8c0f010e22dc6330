"""Makes a model's inputs, from files or at random."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import gpurt
from gpurt.cli.sessions import assignment, at_least
from gpurt.cli.sizes import complete_sizes, encoder_sizes
from gpurt.cli.tensor_files import onnx_test_data, read_input_argument
from gpurt.cli.terminal import CommandError
from gpurt.dtypes import NDArray, from_type_name
from gpurt.search_settings import plain_search_settings
from gpurt.wording import did_you_mean, quoted

_WAYS_TO_FEED = {
    "tensor": "save it with `np.save(FILE, ['some', 'text'])`, and pass that with -i",
    "seq": "pass -i a .pb file with the bytes of `onnx.numpy_helper.from_list(arrays)`",
}


def add_feed_arguments(parser: argparse.ArgumentParser, can_sweep: bool = False) -> None:
    """With `can_sweep`, a `--dim` is a list of sizes or another's name, for the caller to resolve."""
    description = "An input that is not given is drawn at random, with 1 for each size that is not given."
    add = parser.add_argument_group("the inputs", description).add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add(
        *("-i", "--input"),
        **repeated,
        metavar="[NAME=]PATH",
        help="a .npy or .pb file, a .npz of named arrays, or a folder of ONNX test data; repeat for others",
    )
    if can_sweep:
        add(
            "--dim",
            type=assignment(_parse_sizes),
            **repeated,
            metavar="NAME=N,...",
            help="one size, several to sweep, or the name of another --dim to stay equal to",
        )
    else:
        add("--dim", type=assignment(at_least(0)), **repeated, metavar="NAME=N", help="a named size")
    shapes = assignment(_parse_shape)
    add("--shape", type=shapes, **repeated, metavar="INPUT=N,N,...", help="an input's whole shape")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: 0")


def make_feeds(
    session: gpurt.InferenceSession, arguments: argparse.Namespace, default_size: int = 1
) -> dict[str, Any]:
    """Returns the inputs that the arguments name, with seeded random ones for the rest."""
    inputs = {each.name: each for each in session.get_inputs()}
    feeds = _read_given_inputs(session, arguments.input)
    shapes, sizes = dict(arguments.shape), dict(arguments.dim)
    size_names = {dim: None for each in inputs.values() for dim in each.shape if isinstance(dim, str)}
    _require_known("input", shapes, inputs)
    _require_known("named size", sizes, size_names)
    given_sizes = dict[Any, int]()
    for name, each in reversed(inputs.items()):  # where inputs disagree, the first counts
        shape = getattr(feeds[name], "shape", ()) if name in feeds else shapes.get(name, ())
        given_sizes |= {dim: n for dim, n in zip(each.shape, shape, strict=False) if dim in size_names}
    drawn = (each for name, each in inputs.items() if name not in feeds and name not in shapes)
    wanted = {dim for each in drawn for dim in each.shape if isinstance(dim, str)}
    for dim, size in dict(arguments.dim).items():
        if dim not in wanted and size != given_sizes.get(dim, size):
            raise CommandError(
                f"-i or --shape makes the size {dim!r} {given_sizes[dim]}, so --dim cannot make it {size}; "
                "leave one of them out"
            )
    sizes = complete_sizes(given_sizes | sizes, wanted, default_size, arguments.model, session)
    random = np.random.default_rng(arguments.seed)
    missing = [each for name, each in inputs.items() if name not in feeds and "optional" not in each.type]
    fixed = encoder_sizes(arguments.model, session) if missing else {}
    for each in missing:
        declared = (fixed.get(each.name, {}).get(axis, n) for axis, n in enumerate(each.shape))
        shape = [n if isinstance(n, int) else sizes.get(n or "", default_size) for n in declared]
        feeds[each.name] = _random_input(each, shapes.get(each.name, shape), random)
    settings = plain_search_settings(shapes_of(feeds))
    for each in (each for each in missing if each.name in settings):
        shape = [n if isinstance(n, int) else 1 for n in each.shape]
        feeds[each.name] = np.full(shape, settings[each.name], feeds[each.name].dtype)
    return feeds


def shapes_of(feeds: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(each.shape) for name, each in feeds.items() if isinstance(each, np.ndarray)}


@contextmanager
def showing_shapes(feeds: Mapping[str, Any]) -> Iterator[None]:
    """Adds the input shapes to an `InvalidArgument`, since the model may only need other sizes."""
    try:
        yield
    except gpurt.InvalidArgument as error:
        if "had the shapes" in str(error):  # the session says so itself, if a size is the evident cause
            raise
        shown = dict(list(shapes_of(feeds).items())[:4])
        raise CommandError(
            f"{error} (the inputs had the shapes {shown}; see --dim, --shape and -i)"
        ) from None


def expected_outputs(session: gpurt.InferenceSession, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the outputs that came with the ONNX test data, if any."""
    folders = [Path(text) for text in arguments.input if Path(text).is_dir()]
    return dict(
        pair for folder in folders for pair in onnx_test_data(folder, "output", session.get_outputs())
    )


def _parse_sizes(text: str) -> list[int] | str:
    if re.match(r"[^-\d\s,]", text):
        return text
    return list(dict.fromkeys(at_least(0)(size.strip()) for size in text.split(",")))


def _parse_shape(text: str) -> list[int]:
    return [at_least(0)(size.strip()) for size in re.split("[,x]", text)] if text else []


def _require_known(kind: str, names: Mapping[str, object], known: Mapping[str, object]) -> None:
    for name in names:
        if name not in known:
            others = quoted(known) or "none"
            raise CommandError(
                f"the model has no {kind} {name!r}{did_you_mean(name, known)}; it has {others}"
            )


def _read_given_inputs(session: gpurt.InferenceSession, texts: Sequence[str]) -> dict[str, Any]:
    inputs, feeds = session.get_inputs(), dict[str, Any]()
    for text in texts:
        found = read_input_argument(text, [*inputs, *session.get_overridable_initializers()], len(inputs))
        if repeated := [name for name in found if name in feeds]:
            raise CommandError(f"{text} gives the input {repeated[0]!r} again; a run takes one set of inputs")
        feeds |= found
    return feeds


def _random_input(declared: gpurt.NodeArg, shape: Sequence[int], random: np.random.Generator) -> NDArray:
    """Draws an input. Integers are 0 or 1, which are valid indices, and masks are all ones."""
    match = re.fullmatch(r"tensor\((\w+)\)", declared.type)
    if match is None or match[1] == "string":
        cure = _WAYS_TO_FEED.get(declared.type.partition("(")[0], "feed it in Python")
        raise CommandError(
            f"the input {declared.name!r} is a {declared.type}, which is not drawn at random; {cure}"
        )
    dtype = from_type_name(declared.type)
    try:
        if "mask" in declared.name.lower():
            return np.ones(shape, dtype)
        if "int" in match[1] or match[1] == "bool":
            return random.integers(2, size=shape).astype(dtype)
        return random.standard_normal(shape, np.float32).astype(dtype)
    except ValueError as error:
        raise CommandError(
            f"the input {declared.name!r} cannot have the shape {list(shape)}: {error}"
        ) from None
