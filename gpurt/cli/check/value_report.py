"""The part of a report that is about one model's own numbers: NaN, infinity and float16's range."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import onnx

from gpurt.cli.check import float16_range
from gpurt.cli.check.float16_range import FLOAT16_MAX, LargeTensor
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.survey import Survey
from gpurt.cli.terminal import print_table, printable

_MOST_ROWS = 5
_MOST_NAMES = 12


@dataclass
class ValueReport:
    first_non_finite: dict[str, Any] | None = None
    float16_range: list[LargeTensor] = field(default_factory=list)
    node_block_list: list[str] = field(default_factory=list)

    @property
    def overflows(self) -> bool:
        return any(each.dtype == "float16" and each.peak > FLOAT16_MAX for each in self.float16_range)


def report_values(survey: Survey, outputs: Values) -> ValueReport:
    """Sums up a survey. `outputs` come from a run of the whole model."""
    origin, reaches_outputs = survey.first_non_finite(outputs)
    large = float16_range.large_tensors(survey)
    found = None
    if origin:
        keys = ("source", "tensor", "value", "name", "op_type", "summary")
        found = {key: getattr(origin, key) for key in keys} | {"reaches_outputs": reaches_outputs}
    return ValueReport(found, large, names_of(float16_range.nodes_to_keep_in_float32(survey, large)))


def names_of(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return list(dict.fromkeys(node.name for node in nodes if node.name))


def print_values(report: ValueReport, has_random_inputs: bool) -> None:
    if origin := report.first_non_finite:
        print(f"\n{printable(origin['summary'])}.")
        if not origin["reaches_outputs"]:
            print("The outputs are finite here, but they may be wrong, or not finite on another provider.")
        if has_random_inputs and origin["source"] == "node":
            print("Random inputs may be the cause; give real ones with -i.")
    large = report.float16_range
    if large and large[0].dtype != "float16" and max(each.peak for each in large) <= FLOAT16_MAX:
        return  # it may never be converted, and would then fit
    if large:
        _print_large_tensors(large)
    if names := report.node_block_list:
        print("To keep the nodes at risk in float32, convert the source with onnxruntime.transformers'")
        print(f"  OnnxModel(source).convert_float_to_float16({keyword_argument('node_block_list', names)})")


def keyword_argument(key: str, names: list[str]) -> str:
    """Returns Python for a list of node names, or if it is long, says where the list is."""
    if len(names) <= _MOST_NAMES:
        return f"{key}={names!r}"
    return f"{key}=<the {len(names)} names under that key in this command's --json>"


def _print_large_tensors(large: list[LargeTensor]) -> None:
    over = [each for each in large if each.peak > FLOAT16_MAX]
    subject = "In float16" if large[0].dtype == "float16" else "If it is converted to float16"
    counts = f"{len(over)} past {FLOAT16_MAX:,}, and {len(large) - len(over)} past half of that"
    print(f"\n{subject}, the model has tensors at risk of overflow: {counts}.")
    # Each operator's largest, since one large tensor makes many more on its way through a model.
    by_operator = {each.op_type: each for each in sorted(large, key=lambda each: each.peak)}
    shown = large if len(large) <= _MOST_ROWS else sorted(by_operator.values(), key=lambda each: -each.peak)
    rows = (
        [f"{x.peak:.3g}", "OVERFLOWS" if x.peak > FLOAT16_MAX else "near", x.op_type, x.name or x.tensor]
        for x in shown[:_MOST_ROWS]
    )
    print_table([["peak", "", "operator", "node"], *rows])
