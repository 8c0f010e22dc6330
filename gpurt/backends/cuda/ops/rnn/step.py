"""Launches a kernel for each time step: the recurrent GEMM, with the cell as its epilogue."""

from dataclasses import dataclass

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import WARP
from gpurt.backends.cuda.ops.rnn.layer import WIDTH, layer_argument, layer_kernel
from gpurt.backends.cuda.ops.rnn.problem import RnnProblem
from gpurt.backends.cuda.passes.row_buckets import bucketed
from gpurt.backends.cuda.steps import writes
from gpurt.backends.cuda.target import CudaTarget, Feature
from gpurt.backends.cuda.variants import KernelVariant
from gpurt.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES
from gpurt.prims import Node

_WARPS = 4
_THREADS = _WARPS * WARP

_HELD_BYTES = 256  # of weights, which a GEMV's thread loads while the previous step still runs
_GEMV_ROWS = (1, 4, 8)
_FEWEST_LANES = 8  # for a unit, so that they load a whole cache line of float32
_MMA_CHUNK_BYTES = 64  # of a row of weights, for one warp


@dataclass(frozen=True)
class StepTile:
    """A thread block's rows of the batch and hidden units, with all their gates."""

    rows: int
    units: int

    def blocks(self, problem: RnnProblem, batch: int) -> int:
        return (
            dims.ceil_div(batch, self.rows) * problem.directions * dims.ceil_div(problem.hidden, self.units)
        )

    def fills(self, problem: RnnProblem, target: CudaTarget) -> bool:
        """Whether nearly every multiprocessor gets a block."""
        return 8 * self.blocks(problem, problem.batch) >= 7 * target.multiprocessors


_MMA_TILES = (StepTile(32, 16), StepTile(32, 8), StepTile(16, 8))


def has_tensor_cores(problem: RnnProblem, target: CudaTarget) -> bool:
    """Whether tensor cores multiply the problem's weights faster than CUDA cores, and as exactly."""
    feature = {BFLOAT16: Feature.BF16_MMA, FLOAT32: Feature.FAST_TF32}.get(problem.dtype)
    return problem.dtype == FLOAT16 if feature is None else target.has(feature)


class RnnStepMma(KernelVariant[RnnProblem, StepTile]):
    name = "rnn_step_mma"

    def declines(self, problem: RnnProblem, target: CudaTarget) -> str | None:
        return (
            None if has_tensor_cores(problem, target) else f"it has no fast tensor cores for {problem.dtype}"
        )

    def is_preferred(self, problem: RnnProblem, target: CudaTarget) -> bool:
        return problem.batch > _GEMV_ROWS[-2 if problem.dtype in HALVES else -1]

    def configs(self, problem: RnnProblem, target: CudaTarget) -> list[StepTile]:
        """Returns the largest tile that fills the GPU, since it reads least from L2, or else the smallest."""
        filling = (tile for tile in _MMA_TILES if tile.rows <= problem.batch and tile.fills(problem, target))
        return [next(filling, _MMA_TILES[-1])]

    def emit(self, problem: RnnProblem, tile: StepTile, builder: StepBuilder, node: Node) -> None:
        chunks = dims.ceil_div(problem.hidden * problem.dtype.itemsize, _WARPS * _MMA_CHUNK_BYTES)
        # More would spill: beside the widest tile's sums, or as float32 weights are split.
        held = min(1 if tile == _MMA_TILES[0] else 4 if problem.dtype in HALVES else 2, chunks)
        _emit_steps(builder, node, problem, tile, "step_mma", WARPS=_WARPS, HELD=held)


class RnnStepGemv(KernelVariant[RnnProblem, StepTile]):
    name = "rnn_step_gemv"

    def configs(self, problem: RnnProblem, target: CudaTarget) -> list[StepTile]:
        """Gives each unit a warp. Fewer lanes spend less on shuffles, where they still fill the GPU."""
        rows = next((rows for rows in _GEMV_ROWS if rows >= problem.batch), _GEMV_ROWS[-1])
        wide = StepTile(rows, _THREADS // _FEWEST_LANES)
        is_wide = problem.hidden <= _FEWEST_LANES * WIDTH or (rows > 1 and wide.fills(problem, target))
        return [wide if is_wide else StepTile(rows, _WARPS)]

    def emit(self, problem: RnnProblem, tile: StepTile, builder: StepBuilder, node: Node) -> None:
        lanes, chunk_bytes = _THREADS // tile.units, problem.gates * WIDTH * problem.dtype.itemsize
        held = min(_HELD_BYTES // chunk_bytes, dims.ceil_div(problem.hidden, lanes * WIDTH))
        _emit_steps(builder, node, problem, tile, "step_gemv", LANES=lanes, WIDTH=WIDTH, HELD=held)


def _emit_steps(
    builder: StepBuilder, node: Node, problem: RnnProblem, tile: StepTile, name: str, /, **constants: int
) -> None:
    """Emits the first time step, and one repeated launch for the others, as `recurrent/step.cuh` says."""
    _, final_h, *_ = map(builder.result, node.outputs)
    length, phases = node.operands[0].shape[0], len(node.attributes["cell"].phases)
    shapes = final_h.shape, final_h.shape, (*final_h.shape, 2)
    workspace = tuple(writes(builder.scratch(dtypes.widened(problem.dtype), shape)) for shape in shapes)

    def launch(repeats: dims.Dim, *, is_first: bool) -> None:
        builder.launch(
            layer_kernel(node, name, IS_FIRST=is_first, ROWS=tile.rows, UNITS=tile.units, **constants),
            tile.blocks(problem, dims.upper_bound(final_h.shape[1])),
            _THREADS,
            *(layer_argument(builder, node, reads_inputs_early=not is_first, has_dense_h=True), workspace),
            repeats=repeats,
        )

    launch(phases, is_first=True)
    if not problem.is_one_step:
        launch(phases * (bucketed(length) - 1), is_first=False)
