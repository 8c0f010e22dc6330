"""Fuses the elementwise ops before and after a norm into its kernel, which holds each row in registers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from gpurt import dims, prims
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, is_immediate
from gpurt.prims import Node, Primitive, Tensor
from gpurt.prims.notes import Note, NoteKind

FUSED_NORM = Primitive("chained_norm", None)  # attribute `parts`, a `FusedNorm`

_Readers: TypeAlias = Mapping[Tensor | None, set[Node | None]]  # None stands for the outputs

_MAX_OPERANDS = 24  # of all the chains; a kernel's parameters must fit in 4 KB


@dataclass(frozen=True)
class FusedNorm:
    """A norm and the elementwise chains that are fused with it into one kernel."""

    norm: Node
    prologue: Node | None = None  # computes the rows
    epilogue: Node | None = None  # the only reader of the norm's output
    keeps_rows: bool = False  # something else reads them, as the next residual does
    side_output: Node | None = None  # converts the rows that are kept

    @property
    def nodes(self) -> list[Node]:
        return [
            node for node in (self.prologue, self.side_output, self.norm, self.epilogue) if node is not None
        ]

    @property
    def last(self) -> Node:
        """The node at whose position in the plan the kernel runs."""
        return self.epilogue or self.norm

    @property
    def chains(self) -> tuple[ElementwiseChain, ElementwiseChain, ElementwiseChain | None]:
        """The chains that compute the rows, the output and the kept rows. A missing one is a copy."""
        rows, normed = self.norm.operands[0], self.norm.outputs[0]

        def chain(node: Node | None, default: Tensor) -> ElementwiseChain:
            return ElementwiseChain((), default) if node is None else node.attributes["chain"]

        kept = chain(self.side_output, rows) if self.keeps_rows else None
        return chain(self.prologue, rows), chain(self.epilogue, normed), kept

    def as_node(self) -> Node:
        made = {node.outputs[0] for node in self.nodes}
        reads = dict.fromkeys(each for node in self.nodes for each in node.operands if each not in made)
        results = tuple(chain.result for chain in self.chains[1:] if chain is not None)
        return Node(FUSED_NORM, tuple(reads), {"parts": self}, self.norm.origin, results)


def fuse_norms(
    nodes: Sequence[Node],
    outputs: Sequence[Tensor | None],
    why_not: Callable[[Node], str | None],
    notes: list[Note],
) -> list[Node]:
    """Merges each norm with the neighbouring elementwise chains that no GEMM has taken."""
    position: dict[Node | None, int] = {node: index for index, node in enumerate([*nodes, None])}
    readers: dict[Tensor | None, set[Node | None]] = defaultdict(set, {tensor: {None} for tensor in outputs})
    for node in nodes:
        for tensor in node.operands:
            readers[tensor].add(node)
    chains = {node.outputs[0]: node for node in nodes if node.primitive is CHAIN}  # that no norm has taken
    fused = {node: node for node in nodes}
    for norm in (node for node in nodes if node.primitive is prims.NORMALIZE):
        reasons = []
        for parts in _fusion_options(norm, chains, readers):
            if reason := why_not(norm) or _why_not_one_kernel(parts, readers, position):
                reasons.append(f"{norm.origin}: a chain beside it is not folded into it, because {reason}")
                continue
            for node in parts.nodes:
                chains.pop(node.outputs[0], None)
                if node is not parts.last:
                    del fused[node]
            fused[parts.last] = parts.as_node()
            break
        notes.extend(Note.of(NoteKind.NOT_FUSED, reason) for reason in reasons[:1])
    return list(fused.values())


def unfuse_norm(node: Node) -> list[Node]:
    """Returns the nodes that a fused norm was made of, or none for any other node."""
    return node.attributes["parts"].nodes if node.primitive is FUSED_NORM else []


def _why_not_one_kernel(
    parts: FusedNorm, readers: _Readers, position: Mapping[Node | None, int]
) -> str | None:
    """Returns why the parts cannot run as one kernel, or None if they can."""
    kept = parts.chains[2]
    outside = () if kept is None else readers[kept.result].difference(parts.nodes)
    if any(position[reader] < position[parts.last] for reader in outside):
        return "something reads the rows before the kernel would run"
    if sum(len(node.operands) for node in parts.nodes) > _MAX_OPERANDS:
        return "the chains have too many operands"
    return None


def _fusion_options(norm: Node, chains: Mapping[Tensor, Node], readers: _Readers) -> Iterator[FusedNorm]:
    """Yields the ways to fuse a norm with its neighbouring chains, the most complete first."""
    rows, (normed,) = norm.operands[0], norm.outputs

    def sole_chain(candidates: set[Node | None]) -> Node | None:
        node = next(iter(candidates)) if len(candidates) == 1 else None
        is_free = node is not None and chains.get(node.outputs[0]) is node
        return node if node and is_free and dims.same_shape(node.outputs[0].shape, rows.shape) else None

    prologue, epilogue = None if rows in norm.inputs[1:] else chains.get(rows), sole_chain(readers[normed])
    for ending in dict.fromkeys((epilogue, None)) if prologue is not None else ():
        others = readers[rows] - {norm, ending or norm}
        parts = FusedNorm(norm, prologue, ending, keeps_rows=bool(others))
        side_output = sole_chain(others)
        is_conversion = side_output and all(
            each is rows or is_immediate(each) for each in side_output.operands
        )
        if side_output and is_conversion and readers[side_output.outputs[0]].isdisjoint(parts.nodes):
            yield replace(parts, side_output=side_output)
        yield parts
    if epilogue is not None:
        yield FusedNorm(norm, epilogue=epilogue)
