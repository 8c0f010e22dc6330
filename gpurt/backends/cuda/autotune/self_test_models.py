"""The self-test's child process: runs small models on the newest GPU features, and compares with numpy."""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import numpy_helper

from gpurt import dtypes
from gpurt.backends.cpu.provider import CpuEp
from gpurt.backends.cuda import lowering, ops
from gpurt.backends.cuda.autotune.self_test import PASSED, READY
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.select import Selection, selections_of
from gpurt.backends.cuda.target import CudaTarget, TuningResult
from gpurt.dtypes import NDArray
from gpurt.ep import HOST, NodeGroup
from gpurt.graph import prepare_model
from gpurt.graph.files import parse_bytes
from gpurt.options import SessionSettings
from gpurt.plan.plan import Plan
from gpurt.prims import Node
from gpurt.runtime import Executable
from gpurt.runtime.backend import Backend
from gpurt.runtime.runner import GraphRunner

_PERIOD = 10007  # of the weights, a prime
_RUNS = 3  # directly, while capturing, and as a replayed graph
_TOLERANCE = 0.02  # of the largest result


@dataclass(frozen=True)
class SelfTestModel:
    """A tiny ONNX model that exercises one of the self-tested features."""

    name: str
    body: str  # in ONNX's text syntax; it makes `y` from `x` and `constants`
    x: tuple[int, ...]
    constants: dict[str, tuple[int, ...]]  # shapes; `packed` is of bytes
    element: str = "float16"  # as ONNX names it

    def runner(self, backend: Backend) -> Callable[[], NDArray]:
        """Returns a function that runs the model on the backend, with seeded inputs and weights."""
        random, dtype = np.random.default_rng(0), dtypes.from_type_name(f"tensor({self.element})")
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>\n'
            f"g ({self.element}{list(self.x)} x) => (y) {{ {self.body} }}"
        )
        for name, shape in self.constants.items():
            if name == "packed":
                array = random.integers(256, size=shape, dtype=np.uint8)
            else:
                array = np.resize((random.standard_normal(_PERIOD) / 16).astype(dtype), shape)
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        parsed = parse_bytes(model.SerializeToString(), self.name)
        group = NodeGroup.of_model(prepare_model(parsed, SessionSettings(log_severity_level=3)))
        program, x = GraphRunner.of(group, backend, HOST), random.standard_normal(self.x).astype(dtype)
        return lambda: np.asarray(program([x], [HOST])[0], np.float64)


_MLP = """
    dense = MatMul(x, w)  hidden = Relu(dense)
    y = com.microsoft.MatMulNBits<K=1088, N=264, bits=4, block_size=32>(hidden, packed, scales)
"""
_INT4 = {"packed": (264, 34, 16), "scales": (264 * 34,)}
_CONV = "planar = Transpose<perm=[0, 3, 1, 2]>(x)  y = Conv<pads=[1, 1, 1, 1]>(planar, w)"
_ATTENTION = """
    last = Constant<value=int32[1] {199}>()  total = Constant<value=int32 {200}>()
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2, scale=0.02>(
        x, x, x, , , last, total)
"""
LAUNCH_MODEL = SelfTestModel(
    "dependent launch", "a = Softmax(x)  b = Sub(a, x)  y = Softmax(b)", (2000, 64), {}
)
MODELS = (
    LAUNCH_MODEL,
    SelfTestModel("decode", _MLP, (1, 8192), {"w": (8192, 1088), **_INT4}),  # it wraps the pipeline
    SelfTestModel("GEMM", _MLP, (200, 1024), {"w": (1024, 1088), **_INT4}),
    SelfTestModel("convolution", _CONV, (1, 12, 13, 64), {"w": (72, 64, 3, 3)}),
    SelfTestModel("float32 convolution", _CONV, (1, 12, 13, 64), {"w": (72, 64, 3, 3)}, "float"),
    SelfTestModel("attention", _ATTENTION, (1, 200, 256), {}),
)


class _StopAfterLowering(BaseException):
    """Ends a run as soon as its plan is lowered."""


@dataclass
class _ForcingBackend:
    """A backend that selects a self-tested variant wherever there is one."""

    target: CudaTarget
    finish: Callable[[StepBuilder], Executable]
    name: str = "self-test"

    def declines_fused(self, node: Node) -> str | None:
        return ops.declines_fused(node, self.target)

    def prepare(self, plan: Plan) -> Executable:
        def forced(selection: Selection) -> TuningResult:
            candidates = selection.family.candidates(selection.problem, self.target)
            return TuningResult(str(max(candidates, key=lambda each: each.is_self_tested)))

        target = replace(self.target, precompiled=None, tuned={})
        tuned = {each.key: forced(each) for each in selections_of(lowering.lower(plan, target))}
        return self.finish(lowering.lower(plan, replace(target, tuned=tuned)))


def lowered_models(target: CudaTarget) -> Iterator[tuple[SelfTestModel, StepBuilder]]:
    """Yields each self-test model with its lowered steps. It needs no GPU."""

    def stop(builder: StepBuilder) -> Executable:
        raise _StopAfterLowering(builder)

    for model in MODELS:
        try:
            model.runner(_ForcingBackend(target, stop))()
        except _StopAfterLowering as lowered:
            yield model, lowered.args[0]


def main() -> None:
    """Runs the self-test for the target on stdin, and prints `PASSED` or exits with the reason."""
    from gpurt.backends.cuda.driver import compiler
    from gpurt.backends.cuda.driver.memory import CudaAllocator
    from gpurt.backends.cuda.runtime.context import ContextPool
    from gpurt.backends.cuda.runtime.executable import CudaExecutable
    from gpurt.backends.cuda.runtime.weights import CudaWeights

    target, device_id = pickle.load(sys.stdin.buffer)
    target = replace(target, use_tf32=False, use_float16=False)
    runnable = [pair for pair in lowered_models(target) if all(map(target.can_launch, pair[1].kernels))]
    sources = {kernel.source for _, builder in runnable for kernel in builder.kernels}
    target = replace(target, precompiled=target.precompiled or compiler.cubins_for(sources, target))
    allocator = CudaAllocator(device_id)
    allocator.reserve(1 << 26, "the self-test")  # a GPU that is full or taken is no verdict on the kernels
    weights, contexts = CudaWeights(allocator), ContextPool(allocator)
    print(READY, flush=True)

    def finish(builder: StepBuilder) -> Executable:
        builder.target = target
        return CudaExecutable(builder, device_id, weights, contexts)

    for model, _ in runnable:
        expected, run = model.runner(CpuEp(threads=1))(), model.runner(_ForcingBackend(target, finish))
        for _ in range(_RUNS):
            if not np.abs(run() - expected).max() <= _TOLERANCE * np.abs(expected).max():
                sys.exit(f"the {model.name} kernels disagree with numpy")
    print(PASSED, flush=True)


if __name__ == "__main__":
    main()
