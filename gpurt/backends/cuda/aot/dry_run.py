"""The CUDA provider for a dry run: it plans and lowers as a GPU would, and compiles and launches nothing."""

from collections.abc import Iterable, Sequence

from gpurt.backends.cuda import lowering, precision
from gpurt.backends.cuda.aot.compiling import CompileOnlyCudaEp
from gpurt.backends.cuda.aot.restoring import as_compiled_for
from gpurt.backends.cuda.runtime.layout import BufferLayout
from gpurt.backends.cuda.runtime.report import describe_steps, plan_memory
from gpurt.backends.cuda.steps import weight_buffers
from gpurt.backends.cuda.target import CudaTarget
from gpurt.ep import Array, OutputTarget
from gpurt.ep.provider import EpInfo
from gpurt.plan.plan import Plan
from gpurt.runtime import Executable
from gpurt.runtime.placeholders import PlaceholderOutputs


class DryRunCudaEp(CompileOnlyCudaEp):
    def __init__(self, target: CudaTarget, info: EpInfo) -> None:
        super().__init__(as_compiled_for(target, info.restored), info)
        self._convert_plan = precision.plan_converter(self._target)

    def prepare(self, plan: Plan) -> Executable:
        builder = lowering.lower(self._convert_plan(plan), self._target)
        plan.notes.extend(builder.notes)
        memory = plan_memory(builder, BufferLayout(builder, "cuda:0"), weight_buffers(builder.steps))
        return _DryRunExecutable(describe_steps(builder.steps, memory), PlaceholderOutputs(builder.plan))


class _DryRunExecutable:
    def __init__(self, lines: Sequence[str], outputs: PlaceholderOutputs) -> None:
        self._lines, self._outputs = lines, outputs

    def describe(self) -> Iterable[str]:
        return self._lines

    def run(
        self, inputs: Sequence[Array], targets: Sequence[OutputTarget], symbol_values: Sequence[int]
    ) -> list[Array | None]:
        return self._outputs(inputs, symbol_values)
