"""Runs a plain GEMM on the implicit GEMM kernel, as a 1x1 convolution in which each row is one pixel."""

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.conv import implicit_gemm
from gpurt.backends.cuda.ops.conv.operands import ConvOperands
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.conv.tiles import ImplicitGemmConfig
from gpurt.backends.cuda.ops.elementwise import GeneratedChain
from gpurt.dtypes import DType
from gpurt.plan.views import StridedView
from gpurt.prims import Tensor
from gpurt.prims.sliding_window import SlidingWindow

_ONE_TAP = SlidingWindow(kernel=(1,), strides=(1,), dilations=(1,), pads=(0,), sizes=(1,))


def conv_problem(dtype: DType, m: int, n: int, k: int) -> ConvProblem:
    """Returns the 1x1 convolution that equals `[m, k] @ [k, n]`."""
    return ConvProblem(dtype, m, n, k, _ONE_TAP.kernel, _ONE_TAP.strides, _ONE_TAP.dilations)


def launch(
    builder: StepBuilder,
    variant: implicit_gemm.ImplicitGemm,
    config: ImplicitGemmConfig,
    x: StridedView,
    weights: StridedView,
    epilogue: GeneratedChain,
) -> None:
    """Launches `epilogue(x @ weights.T)` for [M, K] and [N, K], with the epilogue indexed by [M, 1, N].

    `weights` is contiguous, and its K is a multiple of 16 bytes.
    """
    rows, (n, k) = x.shape[0], map(int, weights.shape)
    images = builder.reshaped(x if x.has_aligned_rows else builder.copied(x), (rows, k, 1))
    conv = ConvOperands(
        *(images, Tensor(weights.dtype, (n, k, 1)), None, _ONE_TAP),
        transposed=False,
        groups=1,
        outputs=n,
        inputs=k,
        result_type=dtypes.INT32 if x.dtype in dtypes.INTEGERS else x.dtype,
        epilogue=epilogue,
        epilogue_views=list(epilogue.views),
    )
    heuristic = variant.heuristic(conv_problem(x.dtype, dims.upper_bound(rows), n, k), builder.target)
    implicit_gemm.launch(builder, heuristic, config, conv, weights)
