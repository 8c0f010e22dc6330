"""Matches the inputs and outputs of a converted model with its source's, and surveys both."""

import argparse
from collections.abc import Sequence

import onnx

from gpurt import dtypes
from gpurt.cli.check.encodings import find_encodings
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.pairing import TensorPairing
from gpurt.cli.check.piece_runner import RUN_ERRORS, PieceRunner, on_the_cpu, opener
from gpurt.cli.check.survey import Survey
from gpurt.cli.model_files import SourceModel
from gpurt.cli.terminal import CommandError
from gpurt.wording import quoted


def pair_models(
    arguments: argparse.Namespace, model: SourceModel, source: SourceModel, feeds: Values, uses_float16: bool
) -> tuple[TensorPairing, dict[str, str]]:
    """Runs the source on the CPU and the model on the chosen provider.

    Returns the pairing of their tensors, and the model's name for each output of the source.
    """
    ours, theirs = model.read(), source.read()
    their_inputs = {each.name: each for each in theirs.graph.input}
    inputs = _match(_required_inputs(theirs), _required_inputs(ours))
    if missing := [name for name in _required_inputs(theirs) if name not in inputs]:
        raise CommandError(f"{source.path} needs inputs that {model.path} does not have: {quoted(missing)}")
    inputs |= {name: name for name in feeds if name in their_inputs and name not in inputs}
    outputs = _match(*([each.name for each in proto.graph.output] for proto in (theirs, ours)))
    if not outputs:
        raise CommandError(
            f"{model.path} and {source.path} have no output in common; is one the other's source?"
        )

    own_survey = Survey(PieceRunner(ours, feeds, opener(arguments, model)).flattened(), uses_float16)
    encodings, their_feeds = find_encodings(own_survey), Values()
    for name, own_name in inputs.items():
        their_feeds[name] = feeds[own_name]
        if code := their_inputs[name].type.tensor_type.elem_type:
            their_feeds[name] = encodings[own_name].decode(feeds[own_name], dtypes.from_onnx(code))
    try:
        runner = PieceRunner(theirs, their_feeds, opener(on_the_cpu(arguments), source))
        their_survey = Survey(runner.flattened())
    except RUN_ERRORS as error:
        raise CommandError(f"{source.path} does not run on the inputs of {model.path}: {error}") from None
    return TensorPairing(own_survey, their_survey, encodings, inputs, outputs), outputs


def _match(theirs: Sequence[str], ours: Sequence[str]) -> dict[str, str]:
    """Matches names that both have, and the others in order if there are as many on each side."""
    rest = [name for name in theirs if name not in ours], [name for name in ours if name not in theirs]
    renamed = dict(zip(*rest, strict=True)) if len(rest[0]) == len(rest[1]) else {}
    return {name: renamed.get(name, name) for name in theirs if name in ours or name in renamed}


def _required_inputs(model: onnx.ModelProto) -> list[str]:
    weights = {each.name for each in model.graph.initializer}
    return [
        x.name for x in model.graph.input if x.name not in weights and not x.type.HasField("optional_type")
    ]
