"""The rewrite driver: applies rules to a graph of primitives, tracking readers and removing dead nodes."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from gpurt.plan.plan import Plan, nodes_between
from gpurt.plan.rewrites.matching import ValueNumbers, kind_of
from gpurt.prims import RESHAPE, Node, Primitive, Tensor
from gpurt.prims.notes import Note, NoteKind
from gpurt.prims.tape import Tape, recording
from gpurt.prims.tensor import unlink_nodes

# Returns a tensor of the same type, shape and value as the node's result, or None.
Rule: TypeAlias = Callable[[Node, "RewriteGraph"], Tensor | None]
# Keyed by what makes the last value of the pattern: a primitive, or a scalar operation.
Rules: TypeAlias = Mapping[Primitive | str | None, Sequence[Rule]]


class NearMiss(Exception):
    """The nodes look like a rule's pattern, but must stay as they are. It becomes a note in the plan."""


class RewriteGraph:
    """A graph of primitives that is being rewritten."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Tensor | None], declines: Callable[[Node], str | None]
    ) -> None:
        self.outputs = list(outputs)
        self._output_positions: dict[Tensor, list[int]] = defaultdict(list)
        self.notes: list[Note] = []
        self.visited: list[Node] = []  # in order, with those that have been replaced since
        self.pending = deque(nodes)  # from the node that the rules are looking at
        self._tape = Tape(declines, notes=self.notes)
        self.traced = frozenset(nodes)  # those that no rule has made
        self._live: set[Node] = set()
        self._readers: dict[Tensor, dict[Node | None, None]] = defaultdict(dict)  # None for an output
        self._numbers = ValueNumbers()
        self._first_by_number: dict[int, Tensor] = {}
        for node in nodes:
            self._link(node)
        for position, tensor in enumerate(outputs):
            if tensor is not None:
                self._output_positions[tensor].append(position)
                self._readers[tensor][None] = None

    def rewrite(self, rules: Rules) -> list[Node]:
        """Applies the rules to each node in order, new nodes included, and returns the live nodes."""
        with recording(self._tape):
            while self.pending:
                node = self.pending[0]
                if node in self._live:
                    self._try(rules.get(kind_of(node), ()), node)
                made = [each for each in self._tape.nodes if each in self._live]
                unlink_nodes(each for each in self._tape.nodes if each not in self._live)
                self._tape.nodes.clear()
                self.visited.append(self.pending.popleft())
                self.pending.extendleft(reversed(made))
        unlink_nodes(node for node in self.visited if node not in self._live)
        return [node for node in self.visited if node in self._live]

    def is_live(self, node: Node) -> bool:
        return node in self._live

    def readers(self, tensor: Tensor) -> list[Node | None]:
        """Returns the nodes that read a tensor, with None if it is an output of the plan."""
        return list(self._readers.get(tensor, ()))

    def first_equivalent(self, tensor: Tensor) -> Tensor:
        """Returns the first live tensor passed here that is the same computation as `tensor`."""
        number = self._numbers.of(tensor)
        first = self._first_by_number.get(number)
        if first is None or first.node not in self._live:
            first = self._first_by_number[number] = tensor
        return first

    def escapes(self, result: Tensor, operands: Iterable[Tensor]) -> bool:
        """Whether a value on the way from `operands` to `result` is also read by something else."""
        nodes = nodes_between([result], operands)
        made = (tensor for node in nodes for tensor in node.outputs if tensor is not result)
        return any(reader not in nodes for tensor in made for reader in self.readers(tensor))

    @contextmanager
    def forbid_decomposition(self) -> Iterator[None]:
        """Raises `NearMiss` if the backend declines a fused primitive, rather than decomposing it."""
        declines = self._tape.declines

        def insist(node: Node) -> None:
            if reason := declines(node):
                unlink_nodes([node])
                raise NearMiss(reason)

        self._tape.declines = insist
        try:
            yield
        finally:
            self._tape.declines = declines

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Redirects all readers of `old` to `new`, and removes the nodes that become dead.

        `new` is made of what precedes the current node, and the readers of `old` do not precede it.
        """
        unlinked = [new]
        while unlinked:
            node = unlinked.pop().node
            if node is not None and node not in self._live:
                self._link(node)
                unlinked += node.operands
        for reader in self._readers.pop(old, ()):
            self._readers[new][reader] = None
            if reader is None:
                for position in self._output_positions.pop(old):
                    self.outputs[position] = new
                    self._output_positions[new].append(position)
            else:
                reader.inputs = tuple(new if each is old else each for each in reader.inputs)
        pruned = self._prune(old)
        while new.node is not None and new.node.primitive.is_view:
            new = new.node.operands[0]
        if new.node is not None and new.node in self._tape.nodes:
            new.node.replaced += tuple(origin for node in pruned for origin in (node.origin, *node.replaced))

    def _try(self, rules: Sequence[Rule], node: Node) -> None:
        """Applies the first rule that matches the node, and notes any near misses."""
        self._tape.origin = node.origin
        for rule in rules:
            try:
                result = rule(node, self)
            except NearMiss as miss:
                self.notes.append(Note.of(NoteKind.NOT_FUSED, f"{node.origin}: {miss}"))
                continue
            if result is not None:
                self.replace(node.outputs[0], result)
                return

    def _link(self, node: Node) -> None:
        """Marks a node as live, and as a reader of its operands."""
        self._live.add(node)
        for tensor in node.operands:
            self._readers[tensor][node] = None

    def _prune(self, tensor: Tensor) -> list[Node]:
        """Removes the dead nodes that lead to `tensor`, and returns them in order."""
        unread, pruned = [tensor], []
        while unread:
            node = unread.pop().node
            if node in self._live and node is not None and not any(map(self._readers.get, node.outputs)):
                self._live.remove(node)
                for operand in node.operands:
                    self._readers[operand].pop(node, None)
                unread += node.operands
                pruned.append(node)
        return pruned[::-1]


def rewrite_plan(plan: Plan, rules: Rules, declines: Callable[[Node], str | None]) -> None:
    """Applies a backend's own rules to a plan, in place. The plan's outputs stay the same tensors."""
    graph = RewriteGraph(plan.nodes, plan.outputs, declines)
    plan.nodes[:] = graph.rewrite(rules)
    plan.notes.extend(graph.notes)
    for old, new in dict(zip(plan.outputs, graph.outputs, strict=True)).items():
        if old is not None and new is not None and old is not new:
            old.node = Node(RESHAPE, (new,), {"shape": old.shape}, new.origin, (old,))
            plan.nodes.append(old.node)
