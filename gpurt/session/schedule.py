"""Gathers claimed nodes into few groups, in an order in which those can run."""

import bisect
import heapq
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TypeVar

import onnx_ir as ir

from gpurt.graph.scopes import predecessors, successors

Key = TypeVar("Key", bound=Hashable)


class FixedGroups:
    """The groups that each run as one fused node, for detecting cycles that a new group would create."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        self._position = {node: index for index, node in enumerate(nodes)}
        self._readers = successors(nodes)
        self._group_of: dict[ir.Node, Collection[ir.Node]] = {}
        self._span_end = list(range(len(nodes)))  # for each position, the end of the groups that span it

    def add(self, group: Collection[ir.Node]) -> None:
        self._group_of.update(dict.fromkeys(group, group))
        positions = [self._position[node] for node in group]
        end = max(positions)
        for index in range(min(positions), end):
            self._span_end[index] = max(self._span_end[index], end)

    def find_cycle(self, group: Collection[ir.Node]) -> ir.Node | None:
        """Returns an outside node that both follows and precedes `group`, if there is one."""
        inside = set(group)
        # Only a group leads backwards, so no path returns from beyond a position that none spans.
        horizon = max(self._position[node] for node in group)
        while self._span_end[horizon] > horizon:
            horizon = self._span_end[horizon]
        pending = [other for node in group for other in self._readers[node] if other not in inside]
        seen = set(pending)
        entered: set[ir.Node] = set()
        while pending:
            node = pending.pop()
            if self._position[node] > horizon:
                continue
            group_mates = () if node in entered else self._group_of.get(node, ())
            entered.update(group_mates)
            for other in (*self._readers[node], *group_mates):
                if other in inside:
                    return node
                if other not in seen:
                    seen.add(other)
                    pending.append(other)
        return None


def gather_parts(keys: Mapping[ir.Node, Key], fixed: Collection[Key]) -> list[tuple[Key, set[ir.Node]]]:
    """Groups nodes of equal keys, in an order that can run. Each key in `fixed` makes one group."""
    part_keys: list[Key] = []
    parts_with: dict[Key, list[int]] = {}
    part_of: dict[ir.Node, int] = {}
    for nodes in _in_order(keys, fixed):
        key = keys[nodes[0]]
        earliest = max(
            (part_of[other] for node in nodes for other in predecessors(node) if other in part_of), default=0
        )
        own = parts_with.setdefault(key, [])
        if not own or own[-1] < earliest:
            own.append(len(part_keys))
            part_keys.append(key)
        part_of.update(dict.fromkeys(nodes, own[bisect.bisect_left(own, earliest)]))
    # A node that reads only inputs and weights joins its first reader. That keeps a Transpose of a cache
    # or of a weight beside the node that it fuses into.
    following = successors(keys)
    for node, key in keys.items():
        readers = [part_of[other] for other in following[node]]
        is_source = not any(other in part_of for other in predecessors(node))
        if is_source and readers and part_keys[min(readers)] == key:
            part_of[node] = min(readers)
    parts: list[tuple[Key, set[ir.Node]]] = [(key, set()) for key in part_keys]
    for node, index in part_of.items():
        parts[index][1].add(node)
    return [part for part in parts if part[1]]


def _in_order(keys: Mapping[ir.Node, Key], fixed: Collection[Key]) -> Iterator[Sequence[ir.Node]]:
    """Yields the nodes in topological order, near the model's own, with each fixed group as one item."""
    first_of: dict[Key, int] = {}
    item_of = {
        node: first_of.setdefault(key, index) if key in fixed else index
        for index, (node, key) in enumerate(keys.items())
    }
    items: dict[int, list[ir.Node]] = {}
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for node, item in item_of.items():
        items.setdefault(item, []).append(node)
        sorter.add(item, *{item_of[other] for other in predecessors(node) if other in item_of} - {item})
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for item in sorter.get_ready():
            heapq.heappush(ready, item)
        item = heapq.heappop(ready)
        yield items[item]
        sorter.done(item)
