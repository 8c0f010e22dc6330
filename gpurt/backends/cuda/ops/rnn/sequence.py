"""Launches `kernels/recurrent/sequence.cu`: one kernel for all time steps, with the weights in one block."""

from dataclasses import dataclass

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.backends.cuda.ops.rnn.layer import WIDTH, layer_argument, layer_kernel
from gpurt.backends.cuda.ops.rnn.problem import RnnProblem
from gpurt.backends.cuda.ops.rnn.step import has_tensor_cores
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.prims import Node

_LANE_COUNTS = (1, 2, 4, 8)
_MOST_THREADS = 512
_SCHEDULERS = 4  # of a multiprocessor, each with a quarter of its registers
_SCHEDULER_REGISTERS, _MOST_REGISTERS, _REGISTER_GRANULE = 1 << 14, 255, 8
_WORKING_REGISTERS = {4: 56, 8: 104}  # of a thread, for all but weights, by the size of a sum

# Estimates, in clock cycles.
_CELL_INSTRUCTIONS = 90
_SHUFFLE_CYCLES = 30
_SHARED_BYTES_PER_CYCLE = 128
_LAUNCHED_STEP_CYCLES = 5000  # a step on tensor cores as a kernel of its own


@dataclass(frozen=True)
class SequenceConfig:
    """How many threads share a hidden unit, and how many chunks of its weights each has in registers."""

    lanes: int
    held: int


class RnnSequence(KernelVariant[RnnProblem, SequenceConfig]):
    name = "rnn_sequence"

    def declines(self, problem: RnnProblem, target: CudaTarget) -> str | None:
        if not self.configs(problem, target):
            kilobytes = problem.weight_count * problem.dtype.itemsize >> 10
            return f"{kilobytes} KB of weights do not fit one block's registers and shared memory"
        return None

    def is_preferred(self, problem: RnnProblem, target: CudaTarget) -> bool:
        """Whether a block's loading all the weights pays, and the batch is too small for tensor cores."""
        if problem.is_one_step:
            return False
        turns = dims.ceil_div(problem.batch * problem.directions, target.multiprocessors)
        cycles = turns * _step_cycles(problem, self.configs(problem, target)[0])
        return cycles <= _LAUNCHED_STEP_CYCLES or not has_tensor_cores(problem, target)

    def configs(self, problem: RnnProblem, target: CudaTarget) -> list[SequenceConfig]:
        fitting = []
        for lanes in (lanes for lanes in _LANE_COUNTS if _threads(problem, lanes) <= _MOST_THREADS):
            config = SequenceConfig(lanes, _held_chunks(problem, lanes))
            vector_bytes = 2 * _chunks(problem, lanes) * lanes * WIDTH * problem.sum_bytes
            if config.held > 0 and _shared_bytes(problem, config) + vector_bytes <= target.max_shared_bytes:
                fitting.append(config)
        return sorted(fitting, key=lambda config: _step_cycles(problem, config))

    def emit(self, problem: RnnProblem, config: SequenceConfig, builder: StepBuilder, node: Node) -> None:
        _, final_h, *_ = map(builder.result, node.outputs)
        threads = _threads(problem, config.lanes)
        builder.launch(
            layer_kernel(
                node, "sequence", THREADS=threads, LANES=config.lanes, WIDTH=WIDTH, HELD=config.held
            ),
            builder.grid_for(final_h.shape[1], 1) * problem.directions,
            threads,
            layer_argument(builder, node),
            shared_bytes=_shared_bytes(problem, config),
        )


def _threads(problem: RnnProblem, lanes: int) -> int:
    return dims.round_up(problem.hidden * lanes, WARP)


def _warps_per_scheduler(problem: RnnProblem, lanes: int) -> int:
    return dims.ceil_div(_threads(problem, lanes), WARP * _SCHEDULERS)


def _chunks(problem: RnnProblem, lanes: int) -> int:
    """Returns how many chunks of K each thread has."""
    return dims.ceil_div(problem.hidden, lanes * WIDTH)


def _held_chunks(problem: RnnProblem, lanes: int) -> int:
    """Returns how many of a thread's chunks fit its registers, for all gates."""
    share = _SCHEDULER_REGISTERS // (WARP * _warps_per_scheduler(problem, lanes))
    spare = min(share - share % _REGISTER_GRANULE, _MOST_REGISTERS) - _WORKING_REGISTERS[problem.sum_bytes]
    return min(4 * spare // (problem.gates * WIDTH * problem.sum_bytes), _chunks(problem, lanes))


def _shared_bytes(problem: RnnProblem, config: SequenceConfig) -> int:
    """Returns the size of the weights that registers do not hold."""
    chunks = (_chunks(problem, config.lanes) - config.held) * _threads(problem, config.lanes)
    return chunks * problem.gates * WIDTH * problem.dtype.itemsize


def _step_cycles(problem: RnnProblem, config: SequenceConfig) -> int:
    """Estimates a time step from its instructions, the shuffles' latency and shared memory's rate."""
    shuffles = config.lanes.bit_length() - 1
    per_chunk = problem.gates * WIDTH + 1
    instructions = (
        _chunks(problem, config.lanes) * per_chunk + 2 * problem.gates * shuffles + _CELL_INSTRUCTIONS
    )
    issuing = _warps_per_scheduler(problem, config.lanes) * instructions
    return issuing + shuffles * _SHUFFLE_CYCLES + _shared_bytes(problem, config) // _SHARED_BYTES_PER_CYCLE
