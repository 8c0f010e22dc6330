"""The plan, which is the optimised primitives for one class of runs, and how `explain()` shows it."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpurt.dims import Dim, SymbolScope
from gpurt.plan.bindings import BufferBindings
from gpurt.plan.cost import count_cost, tensor_bytes
from gpurt.prims import PERMUTE, RESHAPE, Node, Tensor
from gpurt.prims.notes import Note
from gpurt.roofline import StepCost


@dataclass(frozen=True)
class Plan:
    scope: SymbolScope
    bindings: BufferBindings
    inputs: tuple[Tensor, ...]
    nodes: list[Node]
    outputs: tuple[Tensor | None, ...]  # None where the caller does not want one
    # The outputs that are made by updating an input in place, each with the index of that input.
    in_place: dict[Tensor, int]
    notes: list[Note]  # the reasons for decisions that cost speed


def count_readers(nodes: Iterable[Node], outputs: Iterable[Tensor | None]) -> Counter[Tensor]:
    """Counts how often each tensor is an operand or an output."""
    operands = (tensor for node in nodes for tensor in node.operands)
    return Counter([*operands, *(tensor for tensor in outputs if tensor is not None)])


def list_readers(nodes: Iterable[Node]) -> defaultdict[Tensor, list[Node]]:
    """Maps each tensor to the nodes that read it, once for each time that it is an operand."""
    readers = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            readers[operand].append(node)
    return readers


def nodes_between(results: Iterable[Tensor], operands: Iterable[Tensor]) -> dict[Node, None]:
    """Returns the nodes that compute `results` from `operands`, as an ordered set from the results back."""
    boundary, inside, pending = set(operands), dict[Node, None](), list(results)
    while pending:
        tensor = pending.pop()
        if tensor not in boundary and tensor.node is not None and tensor.node not in inside:
            inside[tensor.node] = None
            pending += tensor.node.operands
    return inside


def view_source(tensor: Tensor) -> Tensor:
    """Returns the tensor behind any reshapes and permutes."""
    while tensor.node is not None and tensor.node.primitive in (RESHAPE, PERMUTE):
        (tensor,) = tensor.node.operands
    return tensor


@dataclass(frozen=True)
class KernelChoice:
    """How the kernel for one problem was chosen. Candidates and variants go by name."""

    problem: str
    chosen: str
    candidates: tuple[str, ...]  # the estimate first
    microseconds: Mapping[str, float]  # of those that the tuner timed
    rejected: Mapping[str, str]  # candidates that failed the tuner's check, with the reason
    declined: Mapping[str, str]  # variants that do not take the problem, with the reason
    uses: int = 1  # the nodes of a plan that pose the problem

    def __str__(self) -> str:
        lines = [f"{self.problem}: {self.chosen}{'' if self.microseconds else ', not timed'}"]
        lines += (f"{name} takes {time:.1f} µs" for name, time in self.microseconds.items())
        lines += (f"{name} is rejected: {reason}" for name, reason in self.rejected.items())
        lines += (f"{name} declines: {reason}" for name, reason in self.declined.items())
        return "\n  ".join(lines)


def distinct_choices(steps: Iterable[str]) -> tuple[KernelChoice, ...]:
    """Returns the steps' kernel choices, one for each problem, with the number of nodes that use it."""
    by_node = {id(step.choice): step.choice for step in steps if isinstance(step, StepLine) and step.choice}
    uses = Counter(choice.problem for choice in by_node.values())
    return tuple({each.problem: replace(each, uses=uses[each.problem]) for each in by_node.values()}.values())


@dataclass(frozen=True)
class PlanMemory:
    """The memory that a plan's steps use, in bytes."""

    weights: Mapping[bytes, int]  # by the key under which plans share them
    intermediates: int  # at their peak
    boundary: int  # the inputs and outputs


class StepLine(str):
    """A step's line in `explain()`, with the details behind it as attributes."""

    origins: tuple[str, ...] = ()
    source: str = ""  # if it is a CUDA kernel
    output_shapes: tuple[tuple[Dim, ...], ...] = ()  # if it is a numpy call
    choice: KernelChoice | None = None  # if its node has variants
    cost: StepCost = StepCost()  # a node of several steps has its counts on the first
    memory: PlanMemory | None = None  # of its whole plan

    @classmethod
    def of(cls, text: str, origins: tuple[str, ...], source: str = "") -> "StepLine":
        """Returns `text` with the first ONNX node that the step comes from as a comment."""
        line = cls(f"{text}  # {origins[0]}")
        line.origins, line.source = origins, source
        return line


def describe_nodes(nodes: Sequence[Node], plan: Plan) -> Iterator[str]:
    """Yields a line for each of a plan's fused nodes, for a backend that runs each as one step."""
    weights = {x.constant.key: tensor_bytes(x) for node in nodes for x in node.operands if x.constant}
    memory = PlanMemory(weights, _peak_live_bytes(nodes, plan.outputs), boundary_bytes(plan))
    for node in nodes:
        name = node.attributes.get("op", node.primitive.name)
        operands, results = (", ".join(map(repr, tensors)) for tensors in (node.operands, node.outputs))
        line = StepLine.of(f"{name}({operands}) -> {results}", origins_of(node))
        line.output_shapes = tuple(tensor.shape for tensor in node.outputs)
        line.cost, line.memory = node_cost(node, plan), memory
        yield line


def node_cost(node: Node, plan: Plan) -> StepCost:
    """Returns the bytes and FLOPs of one of a plan's nodes, with all that is fused into it."""
    return count_cost(node, nodes_between(node.outputs, node.operands) or [node], plan.in_place)


def boundary_bytes(plan: Plan) -> int:
    return sum(tensor_bytes(x) for x in (*plan.inputs, *plan.outputs) if x is not None)


def _peak_live_bytes(nodes: Sequence[Node], outputs: Iterable[Tensor | None]) -> int:
    """Returns the most bytes of results that are needed at once. A view keeps its source alive."""
    owner: dict[Tensor | None, Tensor] = {}
    spans: dict[Tensor, list[int]] = {}
    for index, node in enumerate(nodes):
        sources = [owner[x] for x in node.operands if x in owner]
        for source in sources:
            spans[source][1] = index
        if node.primitive.is_view:
            owner.update(zip(node.outputs, sources, strict=False))
        else:
            owner.update((x, x) for x in node.outputs)
            spans.update((x, [index, index]) for x in node.outputs)
    kept, changes = {owner.get(x) for x in outputs}, [0] * (len(nodes) + 1)
    for x, (first, last) in spans.items():
        changes[first] += tensor_bytes(x)
        changes[len(nodes) if x in kept else last + 1] -= tensor_bytes(x)
    return max(itertools.accumulate(changes))


def origins_of(node: Node) -> tuple[str, ...]:
    """Returns the labels of the ONNX nodes whose work a node does, its own origin first."""
    origins = (origin for part in fused_nodes(node) for origin in (part.origin, *part.replaced))
    return tuple(dict.fromkeys(origins))


def fused_nodes(node: Node) -> tuple[Node, ...]:
    """Returns the node, followed by the traced nodes that were fused into it."""
    return node, *reversed({node: None} | nodes_between(node.outputs, node.operands))
