"""The tuning key of a convolution: the dtype, sizes and layout that select its kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpurt import dims, dtypes
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.conv.operands import window_of
from gpurt.backends.cuda.ops.tensor_maps import window_ranges
from gpurt.backends.cuda.passes.epilogue_fusion import producer_and_epilogue
from gpurt.backends.cuda.variants import KernelProblem
from gpurt.dtypes import DType
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.views import channels_last
from gpurt.prims import Node

LISTED_M = [1 << bits for bits in range(4, 23)]  # a compiled model holds the first choice for each


@dataclass(frozen=True)
class ConvProblem(KernelProblem):
    """A convolution's tuning key: one [m, k] @ [k, n] GEMM for each group and phase (see `phase.cuh`)."""

    dtype: DType
    m: int  # the plan's bound on the output pixels of one phase, over the whole batch
    n: int  # the output channels of a group
    inputs: int  # the input channels of a group
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    phases: int = 1
    is_channels_last: bool = True  # each of the input's pixels is contiguous, from a 16-byte boundary
    has_constant_weights: bool = True
    has_fixed_windows: bool = True  # an im2col tensor map can describe them for every run
    use_tf32: bool = False
    epilogue: str = ""
    widens: bool = False  # half-precision operands give float32

    sizes = ("m",)

    @classmethod
    def of(cls, builder: StepBuilder, node: Node) -> "ConvProblem":
        conv, epilogue = producer_and_epilogue(node)
        (x, weights, *_), window = conv.operands, window_of(conv)
        groups, transposed = conv.attributes["groups"], conv.attributes["transposed"]
        sizes = [dims.upper_bound(size) for size in window.sizes]
        phases = list(map(min, window.strides, sizes)) if transposed else [1] * window.rank
        return cls(
            x.dtype,
            dims.upper_bound(x.shape[0]) * math.prod(map(dims.ceil_div, sizes, phases)),
            int(conv.outputs[0].shape[1]) // groups,
            int(x.shape[1]) // groups,
            *(window.kernel, window.strides, window.dilations),
            groups=groups,
            transposed=transposed,
            phases=math.prod(phases),
            is_channels_last=builder.view(x).permute(channels_last(x.rank)).has_aligned_rows,
            has_constant_weights=weights.constant is not None,
            has_fixed_windows=window_ranges(window, x.shape[2:]) is not None,
            use_tf32=builder.target.use_tf32 and x.dtype == dtypes.FLOAT32,
            epilogue=elementwise.op_names(epilogue),
            widens=conv.attributes.get("widens", False),
        )

    @property
    def vector(self) -> int:
        """The elements in one 16-byte access."""
        return ALIGNMENT // self.dtype.itemsize

    @property
    def has_vector_channels(self) -> bool:
        """Whether the im2col matrix can be copied from the input in aligned vectors."""
        return self.is_channels_last and self.inputs % self.vector == 0

    @property
    def gemms(self) -> int:
        """How many independent GEMMs it is: groups times phases."""
        return self.groups * self.phases

    @property
    def taps(self) -> tuple[int, ...]:
        """The filter taps along each axis. For a transposed convolution, those of its largest phase."""
        if not self.transposed:
            return self.kernel
        axes = zip(self.kernel, self.strides, self.dilations, strict=True)
        return tuple(dims.ceil_div(taps, stride // math.gcd(stride, step)) for taps, stride, step in axes)

    @property
    def k(self) -> int:
        return self.inputs * math.prod(self.taps)

    @property
    def flop(self) -> int:
        return 2 * self.gemms * self.m * self.n * self.k

    def other_buckets(self) -> Iterator["ConvProblem"]:
        """Yields this problem at each power-of-two M, and with an input of any strides as a fallback."""
        yield from (replace(self, m=pixels) for pixels in LISTED_M)
        if self.is_channels_last and not self.epilogue:  # its kernel stands in for any that is missing
            yield replace(self, is_channels_last=False)

    def work(self) -> float:
        elements = self.gemms * (self.m * (self.inputs + self.n) + self.n * self.k)
        return max(self.flop, 300 * elements * self.dtype.itemsize)
