"""Lowers int8 and uint8 matmuls, with fused epilogues, to integer tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.conv import pointwise
from gpurt.backends.cuda.ops.conv.implicit_gemm import ImplicitGemm
from gpurt.backends.cuda.ops.conv.problem import LISTED_M, ConvProblem
from gpurt.backends.cuda.ops.conv.tiles import ImplicitGemmConfig
from gpurt.backends.cuda.ops.gemm import weights
from gpurt.backends.cuda.ops.gemm.matmul import flatten_to_matrix, is_contiguous, with_two_batch_axes
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.passes.epilogue_fusion import FUSED_INT8_GEMM, producer_and_epilogue
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.steps import reads
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily, KernelProblem, KernelVariant
from gpurt.dtypes import DType
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.quantization import INTEGER_MATMUL

_TILE = 64  # along M, N and K
_THREADS = 128
_CONV = ImplicitGemm()


@dataclass(frozen=True)
class Int8GemmProblem(KernelProblem):
    """The tuning key of an 8-bit `[m, k] @ [k, n]`. M includes the batch, and sizes are upper bounds."""

    dtype: DType
    m: int
    n: int
    k: int
    has_weights: bool  # the second operand is a constant matrix
    epilogue: str = ""

    sizes = ("m",)

    @property
    def as_conv(self) -> ConvProblem:
        return pointwise.conv_problem(self.dtype, self.m, self.n, self.k)

    def other_buckets(self) -> Iterator["Int8GemmProblem"]:
        return (replace(self, m=rows) for rows in LISTED_M)

    def work(self) -> float:
        return self.as_conv.work()


class PointwiseInt8Gemm(KernelVariant[Int8GemmProblem, ImplicitGemmConfig]):
    """An 8-bit GEMM run as a 1x1 convolution, whose kernel has several tile sizes and split-K."""

    name = "implicit_gemm"

    def declines(self, problem: Int8GemmProblem, target: CudaTarget) -> str | None:
        conv = problem.as_conv
        if not problem.has_weights or problem.k % conv.vector:
            return f"it takes constant weights, and a K that is a multiple of {conv.vector}"
        return _CONV.declines(conv, target)

    def configs(self, problem: Int8GemmProblem, target: CudaTarget) -> list[ImplicitGemmConfig]:
        return _CONV.configs(problem.as_conv, target)

    def emit(
        self, problem: Int8GemmProblem, config: ImplicitGemmConfig, builder: StepBuilder, node: Node
    ) -> None:
        matmul, chain = producer_and_epilogue(node)
        x, b = flatten_to_matrix(builder, builder.view(matmul.operands[0])), matmul.operands[1]
        epilogue = elementwise.generate_epilogue(builder, chain, matmul.outputs, (x.shape[0], 1, problem.n))
        pointwise.launch(builder, _CONV, config, x, weights.k_major(builder, b), epilogue)


class BatchedInt8Gemm(KernelVariant[Int8GemmProblem, None]):
    """The general 8-bit GEMM, `int8_gemm.cu`: any batch, operands that change, and zero points."""

    name = "int8_gemm"

    def emit(self, problem: Int8GemmProblem, config: None, builder: StepBuilder, node: Node) -> None:
        matmul, chain = producer_and_epilogue(node)
        (a, b, *_), (result,) = matmul.operands, matmul.outputs
        batch, (rows, columns), k = result.shape[:-2], result.shape[-2:], a.shape[-1]
        left, right = _k_major(builder, builder.view(a)), _k_major_b(builder, b)
        if b.rank == 2:  # one GEMM over all rows reads `b` once
            left = flatten_to_matrix(builder, left)
            batch, rows = (), left.shape[0]
        left, right = (with_two_batch_axes(builder, view, batch) for view in (left, right))
        shape = (dims.product(batch), rows, columns)
        epilogue = elementwise.generate_epilogue(builder, chain, [result], shape)
        tiles = shape[0] * dims.product(dims.ceil_div(dims.upper_bound(size), _TILE) for size in shape[1:])
        zeros = [None if zero is None else builder.dense(zero) for zero in matmul.inputs[2:]]
        types = {"A": a.dtype, "B": b.dtype}
        constants = {"TILE": _TILE, "THREADS": _THREADS, "HAS_ZEROS": zeros != [None, None]}
        sides = zip((left, right), zeros, strict=True)
        builder.launch(
            CudaKernel.of("gemm/int8_gemm.cu", self.name, epilogue.source, **types, **constants),
            builder.grid_for(tiles, 1),
            _THREADS,
            *((reads(view), *view.strides[:3], reads(zero)) for view, zero in sides),
            *(epilogue.argument, *left.shape[:2], rows, columns, k),
        )


FAMILY = KernelFamily[Int8GemmProblem]("int8_gemm", [PointwiseInt8Gemm(), BatchedInt8Gemm()])


@lowers(INTEGER_MATMUL)
@lowers(FUSED_INT8_GEMM)
def lower_int8_gemm(builder: StepBuilder, node: Node) -> None:
    matmul, chain = producer_and_epilogue(node)
    (a, b, *_), shape = matmul.operands, matmul.outputs[0].shape
    m, n, k = map(dims.upper_bound, (dims.product(shape[:-1]), shape[-1], a.shape[-1]))
    problem = Int8GemmProblem(a.dtype, m, n, k, weights.is_constant_matrix(b), elementwise.op_names(chain))
    select(builder, FAMILY, problem, node)


def _k_major(builder: StepBuilder, view: StridedView) -> StridedView:
    """Returns the view, copied if its last axis, K, is not contiguous."""
    return view if is_contiguous(view, -1) else builder.copied(view)


def _k_major_b(builder: StepBuilder, b: Tensor) -> StridedView:
    """Returns B as [..., N, K] with K contiguous."""
    if b.constant is not None:
        return weights.k_major(builder, b)
    return _k_major(builder, builder.view(b).transposed())
