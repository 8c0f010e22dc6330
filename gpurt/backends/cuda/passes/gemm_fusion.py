"""Fuses a matmul with the norm before it and the elementwise chain after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpurt import prims
from gpurt.backends.cuda.passes import epilogue_fusion
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain
from gpurt.plan.plan import count_readers
from gpurt.prims import Node, Primitive, Tensor
from gpurt.prims.notes import Note, NoteKind

GEMM = Primitive("gemm", None)  # attribute `gemm`


@dataclass(frozen=True)
class FusedGemm:
    """A GEMM with an optional norm prologue and an epilogue: `epilogue(matmul(norm(x)), ...)`.

    Two matmuls have the same first operand and weights of the same form, as in a gated MLP.
    """

    norm: Node | None
    matmuls: tuple[Node, ...]
    epilogue: ElementwiseChain

    @classmethod
    def plain(cls, matmul: Node) -> "FusedGemm":
        """Wraps a matmul with nothing fused into it."""
        return cls(None, (matmul,), ElementwiseChain((), matmul.outputs[0]))

    @property
    def x(self) -> Tensor:
        """The activations, before any norm."""
        return (self.norm or self.matmuls[0]).operands[0]

    @property
    def sums(self) -> list[Tensor]:
        """The matmuls' outputs, which a fused kernel never stores."""
        return [matmul.outputs[0] for matmul in self.matmuls]

    @property
    def operands(self) -> list[Tensor]:
        parts = (*([self.norm] if self.norm else []), *self.matmuls)
        made = {node.outputs[0] for node in parts}
        reads = (*(tensor for node in parts for tensor in node.operands), *self.epilogue.operands)
        return [tensor for tensor in dict.fromkeys(reads) if tensor not in made]

    def node(self) -> Node:
        return Node(GEMM, tuple(self.operands), {"gemm": self}, self.matmuls[0].origin, self.epilogue.results)


def fuse_gemms(
    nodes: Sequence[Node],
    outputs: Sequence[Tensor | None],
    why_not_epilogue: Callable[[FusedGemm], str | None],
    why_not_prologue: Callable[[FusedGemm], str | None],
    notes: list[Note],
) -> list[Node]:
    """Fuses elementwise chains and norms into matmuls, unless a `why_not` function returns a reason."""
    readers = count_readers(nodes, outputs)
    matmuls = {n.outputs[0]: n for n in nodes if n.primitive in (prims.MATMUL, prims.QUANTIZED_MATMUL)}
    gemms = {node: FusedGemm.plain(node) for node in matmuls.values()}
    absorbed: set[Node] = set()

    for node in (node for node in nodes if node.primitive is CHAIN):
        chain = node.attributes["chain"]
        taken: tuple[Node, ...] = ()
        for matmul in (matmuls[tensor] for tensor in chain.operands if tensor in matmuls):
            fused = FusedGemm(None, (*taken, matmul), chain)
            if len(taken) == 2 or (taken and not _can_share_kernel(taken[0], matmul)):
                reason: str | None = "it is folded into another node"
            else:
                reason = epilogue_fusion.why_not_epilogue(chain, matmul, readers) or why_not_epilogue(fused)
            if reason:
                text = f"{epilogue_fusion.not_folded(node, matmul)}, because {reason}"
                notes.append(Note.of(NoteKind.NOT_FUSED, text))
            else:
                gemms[node], taken = fused, fused.matmuls
                del gemms[matmul]
                absorbed.add(matmul)

    reading: dict[Tensor, list[Node]] = {}
    for node, gemm in gemms.items():
        reading.setdefault(gemm.x, []).append(node)
    for norm in (n for n in nodes if n.primitive is prims.NORMALIZE and n.outputs[0] in reading):
        normed = {node: replace(gemms[node], norm=norm) for node in reading[norm.outputs[0]]}
        reasons = list(map(why_not_prologue, normed.values()))
        if sum(len(gemm.matmuls) for gemm in normed.values()) < readers[norm.outputs[0]]:
            reasons.append("something other than a matmul reads it")
        if reason := next(filter(None, reasons), None):
            text = f"{norm.origin}: the norm is not folded into its matmuls, because {reason}"
            notes.append(Note.of(NoteKind.NOT_FUSED, text))
        else:
            absorbed.add(norm)
            gemms.update(normed)

    fused_nodes = {node: gemm.node() for node, gemm in gemms.items() if gemm.norm or gemm.epilogue.nodes}
    return [fused_nodes.get(node, node) for node in nodes if node not in absorbed]


def _can_share_kernel(a: Node, b: Node) -> bool:
    """Whether two matmuls have the same input and weights of the same shape and format."""

    def form(node: Node) -> object:
        return node.primitive, node.attributes, repr(node.inputs[1:])

    return a.inputs[0] is b.inputs[0] and form(a) == form(b)
