"""Lowers iota, as a view of a stored table where that is small, which saves a launch."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpurt import dims, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.steps import writes
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily, KernelProblem, KernelVariant
from gpurt.prims import Node, Tensor

_THREADS = 256
_LONGEST_TABLE = 1 << 18


@dataclass(frozen=True)
class IotaProblem(KernelProblem):
    is_short: bool

    def other_buckets(self) -> Iterable["IotaProblem"]:
        return [IotaProblem(is_short=False)]


class StoredIota(KernelVariant[IotaProblem, None]):
    name = "stored"

    def declines(self, problem: IotaProblem, target: CudaTarget) -> str | None:
        return None if problem.is_short else "the table would be large"

    def emit(self, problem: IotaProblem, config: None, builder: StepBuilder, result: Tensor) -> None:
        table = prims.iota(dims.next_power_of_two(dims.upper_bound(result.size)))
        builder.alias(result, builder.view(table).slice(0, 0, result.size))


class ComputedIota(KernelVariant[IotaProblem, None]):
    name = "computed"

    def emit(self, problem: IotaProblem, config: None, builder: StepBuilder, result: Tensor) -> None:
        kernel = CudaKernel.of("indexing/iota.cu", "iota", THREADS=_THREADS)
        builder.launch_grid_stride(kernel, result.size, _THREADS, writes(builder.result(result)), result.size)


FAMILY = KernelFamily[IotaProblem]("iota", [StoredIota(), ComputedIota()], is_tuned=False)


@lowers(prims.IOTA)
def lower_iota(builder: StepBuilder, node: Node) -> None:
    (result,) = node.outputs
    select(builder, FAMILY, IotaProblem(dims.upper_bound(result.size) <= _LONGEST_TABLE), result)
