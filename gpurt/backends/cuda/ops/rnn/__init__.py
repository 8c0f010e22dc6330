"""Lowers RNN, GRU and LSTM to one kernel for the whole sequence, or to one for each time step."""

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.ops.rnn.problem import RnnProblem
from gpurt.backends.cuda.ops.rnn.sequence import RnnSequence
from gpurt.backends.cuda.ops.rnn.step import RnnStepGemv, RnnStepMma, has_tensor_cores
from gpurt.backends.cuda.select import select, selections_of
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily
from gpurt.prims import Node
from gpurt.prims.recurrent import RECURRENCE

_SEQUENCE = RnnSequence()
# It is not tuned: rounding can grow from step to step, so the tuner could not tell it from a wrong result.
FAMILY = KernelFamily[RnnProblem]("rnn", [_SEQUENCE, RnnStepMma(), RnnStepGemv()], is_tuned=False)

# From here on, a direction's step takes long enough that a tuned GEMM's larger tiles repay a separate cell.
_MOST_TENSOR_CORE_FLOP, _MOST_CUDA_CORE_FLOP = 1 << 30, 1 << 28
_MOST_LAUNCHED_STEPS = 1 << 14  # a CUDA graph takes host and device memory for each


def _declines(node: Node, target: CudaTarget) -> str | None:
    problem, (length, batch, *_) = RnnProblem.of(node), node.operands[0].shape
    if _SEQUENCE.declines(problem, target) is None:
        return None
    most_flop = _MOST_TENSOR_CORE_FLOP if has_tensor_cores(problem, target) else _MOST_CUDA_CORE_FLOP
    if batch > (most_rows := max(most_flop // (2 * problem.weight_count), 8)):
        return f"for more than {most_rows} rows, a tuned GEMM in each step is likely faster"
    if length > _MOST_LAUNCHED_STEPS:
        return f"one CUDA graph would hold more than {_MOST_LAUNCHED_STEPS} steps"
    return None


@lowers(RECURRENCE, declines=_declines)
def lower_recurrence(builder: StepBuilder, node: Node) -> None:
    select(builder, FAMILY, RnnProblem.of(node), node)
    builder.source.choice = selections_of(builder)[-1].report(builder.target)
