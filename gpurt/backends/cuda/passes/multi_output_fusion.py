"""Multi-output fusion: lets an epilogue store several outputs, such as a value and its activation.

A pre-activation residual block keeps `x` for its sum and needs `relu(x)` for its convolution. The kernel that
makes `x` then stores both, which saves a launch and a read.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.passes import epilogue_fusion
from gpurt.backends.cuda.passes.gemm_fusion import GEMM, FusedGemm
from gpurt.plan.elementwise_fusion import CHAIN, ElementwiseChain, fits_one_kernel
from gpurt.prims import Node, Tensor
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.notes import Note

_MAX_RESULTS = 4


def fuse_extra_outputs(
    nodes: Sequence[Node], takes_any_epilogue: Callable[[FusedGemm], bool], notes: list[Note]
) -> list[Node]:
    """Merges each remaining elementwise kernel into the GEMM or convolution that produces its input."""
    fused: list[Node] = []
    made_at: dict[Tensor, int] = {}
    folded: set[str] = set()
    for node in nodes:
        # The chain moves up to the kernel that makes the last of its operands.
        index = max((made_at[each] for each in node.operands if each in made_at), default=None)
        merged = None
        if node.primitive is CHAIN and index is not None:
            merged = _with_longer_epilogue(fused[index], node.attributes["chain"], takes_any_epilogue)
        if merged is None or index is None:
            index = len(fused)
            fused.append(node)
        else:
            fused[index] = merged
            folded.add(epilogue_fusion.not_folded(node, merged))
        made_at.update(dict.fromkeys(node.outputs, index))
    notes[:] = [note for note in notes if note.partition(", because ")[0] not in folded]
    return fused


def _with_longer_epilogue(
    producer: Node, chain: ElementwiseChain, takes_any_epilogue: Callable[[FusedGemm], bool]
) -> Node | None:
    """Returns the GEMM or convolution with the chain appended to its epilogue, or None if it cannot be."""
    if producer.primitive in (CONVOLVE, epilogue_fusion.FUSED_CONV):
        conv, own = epilogue_fusion.producer_and_epilogue(producer)
        epilogue = _joined(own, chain)
        return None if epilogue is None else epilogue_fusion.with_epilogue(conv, epilogue)
    if producer.primitive in (prims.MATMUL, prims.QUANTIZED_MATMUL, GEMM):
        gemm = producer.attributes["gemm"] if producer.primitive is GEMM else FusedGemm.plain(producer)
        epilogue = _joined(gemm.epilogue, chain) if takes_any_epilogue(gemm) else None
        return None if epilogue is None else replace(gemm, epilogue=epilogue).node()
    return None


def _joined(first: ElementwiseChain, second: ElementwiseChain) -> ElementwiseChain | None:
    """Returns one chain with the outputs of both, or None unless they can share one shape and layout."""
    joined = ElementwiseChain((*first.nodes, *second.nodes), second.result, first.results)
    types = first.result.dtype, second.result.dtype
    is_cast_to_half = types[0] == dtypes.FLOAT32 and types[1] in dtypes.HALVES
    has_same_shape = dims.same_shape(first.result.shape, second.result.shape)
    is_alike = (types[0] == types[1] or is_cast_to_half) and has_same_shape
    return joined if is_alike and len(joined.results) <= _MAX_RESULTS and fits_one_kernel(joined) else None
