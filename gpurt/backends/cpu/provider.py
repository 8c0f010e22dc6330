"""The CPU execution provider and its factory."""

from collections.abc import Sequence

from gpurt import dims, dtypes, prims
from gpurt.backends.cpu.executable import NumpyExecutable
from gpurt.backends.cpu.narrow_types import hold_in_float32
from gpurt.backends.cpu.rewrites import merge_passes
from gpurt.backends.cpu.threads import call_with_threads
from gpurt.backends.cpu.weights import CpuWeights
from gpurt.ep.devices import CPU, OrtEpDevice
from gpurt.ep.provider import EpFactory, EpInfo
from gpurt.plan.plan import Plan
from gpurt.prims import Node
from gpurt.prims.buffers import BufferPool
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.recurrent import RECURRENCE
from gpurt.runtime import BuiltInEp, Executable
from gpurt.version import __version__


class CpuEp(BuiltInEp):
    name = CPU
    runs_host_operators = True

    def __init__(self, threads: int) -> None:
        self._weights, self._pool, self._threads = CpuWeights(), BufferPool(), threads

    def declines_fused(self, node: Node) -> str | None:
        if node.primitive.reference is None:
            return "numpy has no faster form"
        if node.primitive is RECURRENCE and dims.same(node.operands[0].shape[0], 1):
            return "a single time step does not repay setting up the loop"
        if node.primitive in (prims.MATMUL, CONVOLVE) and node.outputs[0].dtype in dtypes.HALVES:
            return "BLAS has no half precision, and constant weights are widened only once this way"
        return None

    def prepare(self, plan: Plan) -> Executable:
        hold_in_float32(plan, self.declines_fused)
        merge_passes(plan, self.declines_fused)
        constants = call_with_threads(self._threads, self._weights.of, plan)  # folding them may call BLAS
        return NumpyExecutable(plan, constants, self._pool, self._threads)


class CpuFactory(EpFactory):
    name = CPU
    vendor = "gpurt"
    version = __version__

    def create_ep(self, devices: Sequence[OrtEpDevice], info: EpInfo) -> CpuEp:
        return CpuEp(info.intra_op_num_threads)
