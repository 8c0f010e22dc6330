"""Lowers convolutions, with fused epilogues, to the variants that launch the kernels in `kernels/conv`."""

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.conv.direct import DepthwiseConv, DirectConv
from gpurt.backends.cuda.ops.conv.implicit_gemm import (
    GatheringImplicitGemm,
    ImplicitGemm,
    SplitTf32ImplicitGemm,
)
from gpurt.backends.cuda.ops.conv.problem import ConvProblem
from gpurt.backends.cuda.ops.conv.wgmma import WgmmaConv
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.passes.epilogue_fusion import FUSED_CONV
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.variants import KernelFamily
from gpurt.prims import Node
from gpurt.prims.convolutions import CONVOLVE

FAMILY = KernelFamily[ConvProblem](
    "conv",
    [
        DepthwiseConv(),
        WgmmaConv(),
        SplitTf32ImplicitGemm(),
        ImplicitGemm(),
        GatheringImplicitGemm(),
        DirectConv(),
    ],
)


@lowers(CONVOLVE)
@lowers(FUSED_CONV)
def lower_conv(builder: StepBuilder, node: Node) -> None:
    select(builder, FAMILY, ConvProblem.of(builder, node), node)
