"""Ranks a model's kernels by the memory traffic and the arithmetic that a perfect compiler would not spend.

    python -m bench.traffic MODEL... [--dim batch=8] [--top 10]

It lowers each model for an H100 and runs nothing, so it needs no GPU. The least traffic is that of the GEMMs,
convolutions and attention alone, with all other work fused into them. A kernel counts as moving the whole of
each buffer that it is given.
"""

import argparse
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from gpurt import dims, prims
from gpurt.backends.cuda import lowering, ops
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.steps import Launch, Step, pointers
from gpurt.backends.cuda.target import CudaTarget
from gpurt.ep import NodeGroup
from gpurt.graph import prepare_model
from gpurt.options import SessionSettings
from gpurt.plan.plan import Plan
from gpurt.plan.views import Buffer
from gpurt.prims import Node, Tensor
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.quantization import INTEGER_MATMUL
from gpurt.runtime.enumeration import PlanEnumerator

H100 = CudaTarget("H100", architecture=90, multiprocessors=132, max_shared_bytes=227 << 10)
_BYTES_PER_US, _CUDA_CORE_FLOP_PER_US, _TENSOR_CORE_FLOP_PER_US = 3e6, 60e6, 800e6
_CONTRACTIONS = (prims.MATMUL, prims.QUANTIZED_MATMUL, INTEGER_MATMUL, CONVOLVE, DENSE_ATTENTION)
_SILENT = 4


@dataclass(frozen=True)
class StepCost:
    """The bytes that one kernel moves, beside the least that it could."""

    name: str
    origin: str
    bytes: int
    least_bytes: int
    cuda_core_flop: int  # of a contraction that could run on tensor cores

    @property
    def excess_microseconds(self) -> float:
        """The time that the avoidable traffic and arithmetic take at the GPU's peak rates."""
        slower_by = 1 / _CUDA_CORE_FLOP_PER_US - 1 / _TENSOR_CORE_FLOP_PER_US
        return max(self.bytes - self.least_bytes, 0) / _BYTES_PER_US + self.cuda_core_flop * slower_by


def lower_model(path: Path, sizes: Mapping[str, int]) -> list[StepBuilder]:
    """Lowers the plans of one run. A dimension that neither the model nor `sizes` fixes is 1."""
    source = ir.load(path)
    for value in source.graph.inputs:
        declared = value.shape or ()
        value.shape = ir.Shape([dim if isinstance(dim, int) else sizes.get(str(dim), 1) for dim in declared])
    model = prepare_model(source, SessionSettings(_SILENT))
    graph = model.onnx.graph
    inputs = tuple(value for value in graph.inputs if value not in model.constants)
    group = NodeGroup(
        model.nodes, inputs, tuple(graph.outputs), model.constants, model.onnx.opset_imports, {}
    )
    builders: list[StepBuilder] = []

    def examine(plan: Plan) -> bool:
        builders.append(lowering.lower(plan, H100))
        return False

    enumerator = PlanEnumerator(group, functools.partial(ops.declines_fused, target=H100), examine)
    enumerator.explore()
    if enumerator.failure:
        raise SystemExit(f"{path}: {enumerator.failure}")
    return builders


def step_costs(builder: StepBuilder) -> Iterable[StepCost]:
    contractions = [node for node in builder.plan.nodes if node.primitive in _CONTRACTIONS]
    for step in builder.steps:
        is_contraction = any(word in step.name.lower() for word in ("gem", "matmul", "conv", "attention"))
        own = [node for node in contractions if is_contraction and node.origin in step.source.origins]
        contractions = [node for node in contractions if node not in own]
        on_cuda_cores = isinstance(step, Launch) and "mma" not in step.kernel.whole_source
        tensors = {tensor for node in own for tensor in (*node.operands, *node.outputs)}
        yield StepCost(
            step.name,
            step.source.origins[0],
            sum(dims.upper_bound(buffer.nbytes) for buffer in _buffers(step)),
            sum(map(_nbytes, tensors)),
            sum(map(_dense_flop, own)) if on_cuda_cores else 0,
        )


def _buffers(step: Step) -> set[Buffer]:
    """The buffers that a step uses, without a library's workspace, which is its last pointer."""
    used = pointers(step) if isinstance(step, Launch) else pointers(step)[:-1]
    return {pointer.buffer for pointer in used}


def _nbytes(tensor: Tensor) -> int:
    return dims.upper_bound(tensor.size) * tensor.dtype.itemsize


def _dense_flop(node: Node) -> int:
    """The FLOP that tensor cores could run: none for a depthwise convolution."""
    x, other, *_ = node.operands
    if node.primitive is DENSE_ATTENTION:
        k = 2 * other.shape[1]
    elif node.primitive is CONVOLVE:
        k = other.size // node.outputs[0].shape[1] if x.shape[1] > node.attributes["groups"] else 0
    else:
        k = x.shape[-1]
    return 2 * dims.upper_bound(node.outputs[0].size * k)


def report(name: str, costs: Sequence[StepCost], top: int) -> str:
    moved, least = sum(cost.bytes for cost in costs), sum(cost.least_bytes for cost in costs)
    lines = [
        f"{name}: {len(costs)} kernels move {moved / 1e6:.1f} MB, {moved / max(least, 1):.2f} times the least"
    ]
    for cost in itertools.islice(sorted(costs, key=lambda cost: -cost.excess_microseconds), top):
        amounts = f"{cost.bytes / 1e6:7.2f} MB of {cost.least_bytes / 1e6:6.2f}"
        arithmetic = f", {cost.cuda_core_flop / 1e9:.2f} GFLOP on CUDA cores" if cost.cuda_core_flop else ""
        lines.append(
            f"  {cost.excess_microseconds:6.1f} µs {amounts}  {cost.name}: {cost.origin}{arithmetic}"
        )
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.traffic", description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=N", help="a named size")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="kernels to list for each model")
    options = parser.parse_args(arguments)
    sizes = {name: int(size) for name, _, size in (each.partition("=") for each in options.dim)}
    for path in options.models:
        costs = [cost for builder in lower_model(path, sizes) for cost in step_costs(builder)]
        print(report(path.stem, costs, options.top))


if __name__ == "__main__":
    main()
