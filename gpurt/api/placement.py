"""Which provider reads each input of a model first, and which writes each output."""

from collections.abc import Iterable

import onnx_ir as ir

from gpurt.api.loaded import LoadedModel
from gpurt.ep.devices import CPU
from gpurt.providers.instance import Provider


def input_homes(model: LoadedModel) -> list[Provider]:
    return [_first_among(model, each.value.consumers()) for each in model.inputs.values()]


def output_homes(model: LoadedModel) -> list[Provider]:
    values = (model.outputs[model.output_index[name]].value for name in model.output_names)
    return [_first_among(model, [value.producer()]) for value in values]


def _first_among(model: LoadedModel, nodes: Iterable[ir.Node | None]) -> Provider:
    """The session's most preferred provider that runs one of the nodes, or else the CPU."""
    placements = model.executor.placements
    names = {placements[node].provider for node in nodes if node in placements} or {CPU}
    return next(provider for provider in model.providers if provider.name in names)
