"""Runs gpurt and the reference in step, to tell a fault from a tie and to find the node at fault."""

import bisect
import copy
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from gpurt.cli.check.control_flow_inliner import inline_taken_paths
from gpurt.cli.check.model_graph import names_read_by, topological_order
from gpurt.cli.check.piece_runner import Opener
from gpurt.cli.check.reference import ReferenceRuntime
from gpurt.cli.check.sync_points import RandomOutput, find_sync_points
from gpurt.cli.error_metric import error_between
from gpurt.cli.sizes import without_unused_cache_slots


class SteppedComparison:
    """Compares intermediate values, on a copy of the model in which they are outputs too.

    In the reference's copy each sync point is also an input, which takes gpurt's value.
    """

    def __init__(
        self,
        source: onnx.ModelProto,
        open_ours: Opener,
        reference: ReferenceRuntime,
        feeds: Mapping[str, Any],
        *,
        inlines: bool = False,
    ) -> None:
        """With `inlines` it sees into functions, branches and loops, but cannot name their nodes."""
        self._feeds = feeds
        model, self._conditions = copy.deepcopy(source), dict[str, Any]()
        if inlines:
            model, self._conditions = inline_taken_paths(
                model, lambda m, names: open_ours(m).run(names, feeds)
            )
        graph = model.graph
        self._order = topological_order(graph)
        self._nodes = [copy.deepcopy(graph.node[index]) for index in self._order]
        self._made_at = {name: i for i, node in enumerate(self._nodes) for name in node.output if name}
        self._last_read = {name: i for i, node in enumerate(self._nodes) for name in names_read_by(node)}
        self._last_read |= {output.name: len(self._nodes) for output in graph.output}
        _add_outputs(graph, [name for name in self._made_at if name in self._last_read])
        self._ours = open_ours(model)

        found = {name: point for name, point in find_sync_points(graph).items() if name in self._last_read}
        values = self._run_gpurt(found)
        self._points = {name: point for name, point in found.items() if point.applies_to(values[name])}
        self._is_random = any(isinstance(point, RandomOutput) for point in self._points.values())
        _add_outputs(graph, [name for point in self._points.values() for name in point.needs()])
        self._own_names = _turn_into_inputs(graph, {name: values[name].dtype for name in self._points})
        self._theirs = reference.open(model)

    def errors(self, outputs: Mapping[str, Any]) -> dict[str, float] | None:
        """Returns the errors of the outputs and the sync points, or None if there is no sync point.

        `outputs` come from the unedited model, so that what is judged has all of its fusions.
        """
        if not self._points:
            return None
        known = self._conditions if self._is_random else {**outputs, **self._conditions}
        return self._errors([*outputs, *self._conditions, *self._points], known)

    def first_difference(self, tolerance: float) -> dict[str, Any] | None:
        """Finds the first node that differs by bisection, fetching few values so that fusions stay."""

        def differs_after(cut: int) -> bool:
            names = [
                name
                for name, index in self._made_at.items()
                if index <= cut and (cut < self._last_read.get(name, 0) or name in self._points)
            ]
            return bool(names) and max(self._errors(names, {}).values()) > tolerance

        index = bisect.bisect_left(range(len(self._nodes)), True, key=differs_after)
        if index == len(self._nodes):
            return None
        node = self._nodes[index]
        return {
            "index": self._order[index],
            "name": node.name,
            "op_type": node.op_type,
            "outputs": [*node.output],
        }

    def _errors(self, names: Collection[str], known: Mapping[str, Any]) -> dict[str, float]:
        """Runs both runtimes and returns these values' errors. `known` replaces gpurt's results."""
        ours = self._run_gpurt([*names, *self._points]) | dict(known)
        needed = [name for point in self._points.values() for name in point.needs()]
        fetched = list(dict.fromkeys([*names, *needed]))
        feeds = {**self._feeds, **{name: ours[name] for name in self._points}}
        results = self._theirs.run([self._own_names.get(n, n) for n in fetched], feeds)
        theirs = without_unused_cache_slots(self._ours, feeds, dict(zip(fetched, results, strict=True)))
        read = theirs | feeds  # what the reference's nodes took as inputs

        def error(name: str) -> float:
            actual, expected = ours[name], theirs[name]
            if name not in self._points:
                return error_between(actual, expected)
            is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            return self._points[name].error(actual, expected, read) if is_alike else math.inf

        return {name: error(name) for name in names}

    def _run_gpurt(self, names: Collection[str]) -> dict[str, Any]:
        unique = list(dict.fromkeys(names))
        values = self._ours.run(unique, self._feeds) if unique else []
        return without_unused_cache_slots(self._ours, self._feeds, dict(zip(unique, values, strict=True)))


def _add_outputs(graph: onnx.GraphProto, names: Collection[str]) -> None:
    outputs = {output.name for output in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in dict.fromkeys(names) if n not in outputs)


def _turn_into_inputs(graph: onnx.GraphProto, types: Mapping[str, np.dtype[Any]]) -> dict[str, str]:
    """Makes these values graph inputs. Returns the new names of what their nodes compute."""
    renamed = {name: f"{name}/reference" for name in types}
    for node in graph.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    for output in graph.output:
        output.name = renamed.get(output.name, output.name)
    for name, dtype in types.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
    for each in graph.value_info:
        each.name = renamed.get(each.name, each.name)
    return renamed
