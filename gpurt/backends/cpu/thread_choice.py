"""Chooses between the worker threads and BLAS's own, for each run.

BLAS's threads speed up only GEMM and GEMV. They spin for a while after each call, so they start quickly, but
workers would have to fight them for the cores. A run therefore uses one kind or the other.
"""

from collections import Counter
from collections.abc import Sequence

from gpurt import dims, prims
from gpurt.dims import Dim
from gpurt.plan.elementwise_fusion import CHAIN
from gpurt.prims import Node
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.centered_integers import CENTER_DYNAMICALLY
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.custom_call import CUSTOM_CALL
from gpurt.prims.determinant import DETERMINANT, INVERSE
from gpurt.prims.experts import EXPERT_MATMUL
from gpurt.prims.parallel import SMALLEST_SHARED_ARRAY, useful_threads
from gpurt.prims.parallel_gemm import gemm_microseconds
from gpurt.prims.pools import POOL
from gpurt.prims.recurrent import RECURRENCE

_SPLIT_INTO_BLOCKS = {CHAIN, CENTER_DYNAMICALLY, POOL, prims.NORMALIZE, prims.SOFTMAX}
# A GEMM of so few rows is about as quick on either kind. Keeping it with GEMV spares a decoder whose batch or
# draft changes from step to step the fight that follows each switch.
_MOST_BLAS_ROWS = 16
_ELEMENTS_PER_MICROSECOND = 1000  # of a few elementwise passes


class ThreadChoice:
    """Says whether a run spends more time in steps that workers can split than in GEMMs of few rows."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._fixed_gain = 0.0
        self._symbolic: list[tuple[tuple[Dim, ...], int]] = []
        if any(map(_needs_blas_threads, nodes)):
            return
        sizes = list(filter(None, map(_work_sizes, nodes)))
        by_text = {repr(each): each for each in sizes}  # comparing symbols would record guards
        for text, count in Counter(map(repr, sizes)).items():
            gain = _gain(*map(dims.upper_bound, by_text[text]))
            if dims.is_static(by_text[text]):
                self._fixed_gain += count * gain
            elif gain:
                self._symbolic.append((by_text[text], count))

    def uses_workers(self, symbol_values: Sequence[int]) -> bool:
        gain = self._fixed_gain
        for sizes, count in self._symbolic:
            gain += count * _gain(*dims.evaluate_shape(sizes, symbol_values))
        return gain > 0


def _needs_blas_threads(node: Node) -> bool:
    """Whether a node may make large BLAS calls that it does not split among workers."""
    if node.primitive is RECURRENCE:
        (_, batch, _, _), (_, gates, hidden) = (each.shape for each in node.operands[:2])
        rows, columns, k = map(dims.upper_bound, (batch, gates, hidden))
        return useful_threads(gemm_microseconds(1, rows, columns, k)) > 2
    return node.primitive in (CUSTOM_CALL, DETERMINANT, INVERSE, EXPERT_MATMUL)


def _work_sizes(node: Node) -> tuple[Dim, ...]:
    """Returns the (groups, M, N, K) of a node's GEMMs, the (elements,) of its passes, or nothing."""
    shape = node.outputs[0].shape
    if node.primitive in _SPLIT_INTO_BLOCKS:
        return (dims.product(shape),)
    if node.primitive is prims.MATMUL:
        return 1, dims.product(shape[:-1]), shape[-1], node.operands[1].shape[-2]
    if node.primitive is DENSE_ATTENTION:
        _, keys, _, head_size = node.operands[1].shape
        return shape[2], shape[0] * shape[1], keys, head_size + shape[3]
    if node.primitive is CONVOLVE:
        groups, (filters, *taps) = node.attributes["groups"], node.operands[1].shape
        return groups, shape[0] * dims.product(shape[2:]), filters // groups, dims.product(taps)
    return ()


def _gain(*sizes: int) -> float:
    """Returns the microseconds of work that workers can split, negated if BLAS's threads would do better."""
    if len(sizes) == 1:
        return sizes[0] / _ELEMENTS_PER_MICROSECOND if sizes[0] >= SMALLEST_SHARED_ARRAY else 0
    microseconds = gemm_microseconds(*sizes)
    if useful_threads(microseconds) == 1:
        return 0
    return microseconds if sizes[1] > _MOST_BLAS_ROWS else -microseconds
