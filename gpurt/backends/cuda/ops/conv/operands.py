"""The operands and the generated epilogue of a convolution, as all its kernels take them."""

from dataclasses import dataclass

from gpurt import dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.epilogue_layout import EpilogueLayout
from gpurt.backends.cuda.ops.pool import pixel_epilogue, window_argument
from gpurt.backends.cuda.passes.epilogue_fusion import producer_and_epilogue
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor
from gpurt.prims.sliding_window import SlidingWindow


def window_of(conv: Node) -> SlidingWindow[Dim]:
    """Returns the kernel size, strides, dilations, padding and output size of a convolution node."""
    return SlidingWindow(
        **{key: value for key, value in conv.attributes.items() if key in SlidingWindow.__annotations__}
    )


@dataclass(frozen=True)
class ConvOperands:
    """A convolution's input, weights, window and generated epilogue, ready for a launch."""

    x: StridedView
    weights: Tensor  # laid out as in ONNX; `weights.py` packs them
    bias: StridedView | None
    window: SlidingWindow[Dim]
    transposed: bool
    groups: int
    outputs: int  # the output channels of a group
    inputs: int  # the input channels of a group
    result_type: DType  # before the epilogue
    epilogue: elementwise.GeneratedChain
    epilogue_views: list[StridedView]  # what the epilogue reads and writes, as [images, pixels, channels]
    padding: StridedView | None = None  # the scalar that an 8-bit input is padded with, if not zero

    @classmethod
    def of(cls, builder: StepBuilder, node: Node) -> "ConvOperands":
        """Collects the operands of a convolution node, and allocates its output."""
        conv, epilogue = producer_and_epilogue(node)
        (x, weights, *_), (sums,), groups = conv.operands, conv.outputs, conv.attributes["groups"]
        optional = (*conv.inputs[2:], None)[:2]
        bias, padding = (None if each is None else builder.dense(each) for each in optional)
        return cls(
            *(builder.view(x), weights, bias),
            *(window_of(conv), conv.attributes["transposed"], groups),
            *(int(sums.shape[1]) // groups, int(x.shape[1]) // groups, sums.dtype),
            *pixel_epilogue(builder, epilogue, sums, builder.formats.preferred(epilogue.result)),
            padding,
        )

    @property
    def sizes(self) -> tuple[Argument, ...]:
        """The kernel arguments for the window and the batch size."""
        return window_argument(self.window, self.x.shape[2:]), self.x.shape[0]

    @property
    def thread_channels(self) -> int:
        """The channels that a thread takes in a vectorized epilogue.

        Half-precision outputs are stored 16 bytes at a time even if their sums are staged in float32.
        """
        stored = self.x.dtype if self.x.dtype in dtypes.HALVES else self.result_type
        return ALIGNMENT // stored.itemsize

    @property
    def epilogue_layout(self) -> EpilogueLayout:
        return EpilogueLayout.of(self.epilogue_views, self.outputs % self.thread_channels == 0)

    def argument(self, packed_weights: StridedView) -> tuple[Argument, ...]:
        """Returns the leading fields of `ConvArguments` in tile.cuh."""
        tensors = (reads(self.x), self.x.strides), reads(packed_weights), reads(self.bias)
        return (*tensors, *self.sizes, self.groups, self.outputs, self.inputs)

    def kernel(self, file: str, name: str, /, **constants: int) -> CudaKernel:
        """Returns a kernel in `kernels/conv`, specialised for these dtypes, this rank and this epilogue."""
        types = {"T": self.x.dtype, "Weight": self.weights.dtype, "Result": self.result_type}
        constants |= {"RANK": self.window.rank, "TRANSPOSED": self.transposed}
        return CudaKernel.of(f"conv/{file}", name, self.epilogue.source, **types, **constants)
