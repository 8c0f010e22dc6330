"""Shrinks a model while a fault stays, by delta debugging over its nodes and its outputs.

Only a piece that has shown the fault is ever kept, so nodes that must be fused to show it stay together.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import onnx

from gpurt.cli.check.model_graph import ModelGraph, Values
from gpurt.cli.check.piece_runner import RUN_ERRORS, Opener, PieceRunner
from gpurt.cli.terminal import CommandError, print_status

FaultTest: TypeAlias = Callable[[onnx.ModelProto, Values], bool]

_MOST_TRIALS = 300  # an error that builds up over a thousand nodes would take thousands


class _OutOfTrials(Exception):
    pass


class Reducer:
    """Holds, in `graph` and `feeds`, the smallest model so far that shows the fault."""

    def __init__(
        self, model: onnx.ModelProto, feeds: Values, shows_fault: FaultTest, runtimes: Sequence[Opener]
    ) -> None:
        """A tensor whose node is removed becomes an input, from the first of `runtimes` that computes it."""
        self.graph, self.feeds = ModelGraph(model, feeds), feeds
        self._shows_fault, self._runtimes = shows_fault, runtimes
        self._tried: set[tuple[frozenset[str], ...]] = set()

    def reduce(self) -> None:
        """Shrinks the model until no node can go, the trials run out, or Ctrl-C is pressed."""
        try:
            self._shrink()
            if self._inline():
                self._tried.clear()
                self._shrink()
        except (_OutOfTrials, KeyboardInterrupt):
            print_status("Stopping early, with the smallest model so far.")

    def _shrink(self) -> None:
        # First, since it computes no new inputs, and leaves none that could only come from a node that fails.
        self._keep_shortest_prefix()
        self._keep_short_suffix()
        before = None
        while before != (before := (len(self.graph.nodes), len(self.graph.outputs))):
            _remove_in_halves(lambda: self.graph.outputs, self._try_without_outputs)
            _remove_in_halves(self._node_names, self._try_without_nodes)
        self._try(self.graph.outputs)  # if nothing else could go, unread inputs and weights still can

    def _keep_shortest_prefix(self) -> None:
        names = self._node_names()
        low, high = 1, len(names)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._try_without_nodes(names[middle:]) else (middle + 1, high)

    def _keep_short_suffix(self) -> None:
        """Tries the last node, the last two, four and so on, since the fault is likely near the end."""
        names, count = self._node_names(), 1
        while count < len(names) and not self._try_without_nodes(names[:-count]):
            count *= 2

    def _inline(self) -> bool:
        """Replaces functions, branches and loops with the nodes that they run, if the fault stays."""
        for open_model in self._runtimes:
            runner = PieceRunner(self.graph.model, self.feeds, open_model)
            try:
                flat = runner.flattened()
            except (*RUN_ERRORS, CommandError):
                continue
            return flat is not runner and self._adopt_if_faulty(flat.graph.model, self.feeds)
        return False

    def _node_names(self) -> list[str]:
        """Returns the first result of each node, which unlike its position survives other nodes' removal."""
        return [name for at in self.graph.computing for name in self.graph.results(at)[:1]]

    def _try_without_outputs(self, names: Collection[str]) -> bool:
        return self._try([name for name in self.graph.outputs if name not in names])

    def _try_without_nodes(self, names: Collection[str]) -> bool:
        """Removes nodes. What they read becomes an output, and what they made an input."""
        graph = self.graph
        removed = sorted({graph.producers[name] for name in names if name in graph.producers})
        made = {name for at in removed for name in graph.results(at)}
        read = [name for at in removed for name in graph.operands[at] if name in graph.activations]
        outputs = [name for name in dict.fromkeys([*graph.outputs, *read]) if name not in made]
        return self._try([name for name in outputs if name not in self.feeds], made)

    def _try(self, outputs: Sequence[str], cut: Collection[str] = ()) -> bool:
        piece = self.graph.piece(outputs, {*self.feeds, *cut})
        made = (name for at in piece.nodes for name in self.graph.nodes[at].output)
        if not outputs or (key := (frozenset(made), frozenset(outputs))) in self._tried:
            return False
        if len(self._tried) == _MOST_TRIALS:
            raise _OutOfTrials
        self._tried.add(key)
        if (feeds := self._evaluate(piece.inputs)) is None:
            return False
        return self._adopt_if_faulty(self.graph.extract(piece, feeds), feeds)

    def _evaluate(self, names: Sequence[str]) -> Values | None:
        for open_model in self._runtimes:
            try:
                return PieceRunner(self.graph.model, self.feeds, open_model).evaluate(names, self.feeds)
            except (*RUN_ERRORS, CommandError):
                continue
        return None

    def _adopt_if_faulty(self, model: onnx.ModelProto, feeds: Values) -> bool:
        if is_faulty := self._shows_fault(model, feeds):
            if len(model.graph.node) < len(self.graph.nodes):
                print_status(f"  down to {len(model.graph.node):,}")
            self.graph, self.feeds = ModelGraph(model, feeds), feeds
        return is_faulty


def _remove_in_halves(remaining: Callable[[], list[str]], try_without: Callable[[list[str]], bool]) -> None:
    """Tries to remove each half of the items, then each quarter, and so on down to each item."""
    size = len(remaining())
    while size > 1:
        size, start = (min(size, len(remaining())) + 1) // 2, 0
        while start < len(items := remaining()):
            if not try_without(items[start : start + size]):
                start += size
