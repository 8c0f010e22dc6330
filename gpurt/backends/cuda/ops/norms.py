"""Lowers layer norm and RMS norm with their fused elementwise ops, onto `kernels/norms/layer_norm.cu`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel, include_lines
from gpurt.backends.cuda.ops import elementwise
from gpurt.backends.cuda.ops.elementwise import GeneratedChain
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.ops.rows import SHARED_BLOCK, row_launch_shape, team_size
from gpurt.backends.cuda.passes.norm_fusion import FUSED_NORM, FusedNorm
from gpurt.backends.cuda.select import select
from gpurt.backends.cuda.steps import Argument, reads
from gpurt.backends.cuda.target import CudaTarget
from gpurt.backends.cuda.variants import KernelFamily, KernelProblem, KernelVariant
from gpurt.dims import Dim
from gpurt.plan.bindings import ALIGNMENT
from gpurt.plan.elementwise_fusion import ElementwiseChain
from gpurt.plan.views import StridedView
from gpurt.prims import Node, Tensor

_NO_CHAIN = GeneratedChain((), "using Chain = Value<bool>;", (np.False_,))
_MOST_THREADS = 512
_USUAL_PACKS, _MOST_PACKS = 3, 4  # of 16 bytes, that a thread holds


@dataclass(frozen=True)
class NormProblem(KernelProblem):
    has_vector_rows: bool  # they fit in registers, and every operand comes in whole 16-byte vectors


class NormLaunch(NamedTuple):
    """What both variants need to launch a norm. `kernel` still takes their own constants."""

    kernel: Callable[..., CudaKernel]
    rows: Dim
    length: int  # at most
    packs: int  # of so long a row
    arguments: tuple[Argument, ...]


class VectorizedNorm(KernelVariant[NormProblem, None]):
    """The norm kernel for rows of a fixed length that fit in registers, as aligned 16-byte vectors."""

    name = "vectorized"

    def declines(self, problem: NormProblem, target: CudaTarget) -> str | None:
        if not problem.has_vector_rows:
            return "its rows change their length, are too long, or are not whole aligned vectors"
        return None

    def emit(self, problem: NormProblem, config: None, builder: StepBuilder, launch: NormLaunch) -> None:
        team = min(dims.next_power_of_two(team_size(launch.packs, _USUAL_PACKS)), _MOST_THREADS)
        kernel = launch.kernel(
            LENGTH=launch.length,
            TEAM=team,
            PACKS_HELD=dims.ceil_div(launch.packs, team),
            MOST_THREADS=max(team, SHARED_BLOCK),
        )
        builder.launch(kernel, *row_launch_shape(builder, launch.rows, team), *launch.arguments)


class StridedNorm(KernelVariant[NormProblem, None]):
    """The norm kernel for rows of any length and alignment."""

    name = "strided"

    def emit(self, problem: NormProblem, config: None, builder: StepBuilder, launch: NormLaunch) -> None:
        kernel = launch.kernel(LENGTH=0, TEAM=0, PACKS_HELD=_MOST_PACKS, MOST_THREADS=_MOST_THREADS)
        team = min(team_size(launch.packs, _MOST_PACKS), _MOST_THREADS)
        builder.launch(kernel, *row_launch_shape(builder, launch.rows, team), *launch.arguments)


FAMILY = KernelFamily[NormProblem]("norm", [VectorizedNorm(), StridedNorm()], is_tuned=False)


def why_not_fused(norm: Node) -> str | None:
    """Returns why the norm's kernel cannot fuse elementwise ops, or None if it can."""
    x = norm.operands[0]
    if not isinstance(x.shape[-1], int):
        return "the length of its rows changes"
    return None if _fits_registers(x) else "its rows are too long to hold in registers"


@lowers(prims.NORMALIZE)
def lower_normalize(builder: StepBuilder, node: Node) -> None:
    _select_norm_kernel(builder, FusedNorm(node))


@lowers(FUSED_NORM)
def lower_fused_norm(builder: StepBuilder, node: Node) -> None:
    _select_norm_kernel(builder, node.attributes["parts"])


def _select_norm_kernel(builder: StepBuilder, parts: FusedNorm) -> None:
    """Generates the norm's prologue and epilogues, and selects its kernel."""
    norm, (first, last, kept) = parts.norm, parts.chains
    x, held = norm.operands[0], (norm.outputs[0], norm.operands[0])
    weight, bias = (None if tensor is None else builder.dense(tensor) for tensor in norm.inputs[1:])
    rows = builder.scratch(x.dtype, x.shape)  # never stored, so it takes no memory
    views: list[StridedView] = []

    def generate(chain: ElementwiseChain, given: Sequence[Tensor], result: StridedView) -> GeneratedChain:
        shape = _as_rows(x.shape)
        loaded = elementwise.loaded_operands(builder, chain, x.shape, given)
        operands = {tensor: builder.reshaped(view, shape) for tensor, view in loaded}
        result = builder.reshaped(result, shape)
        views.extend((*operands.values(), result))
        strides = [view.strides for view in (*operands.values(), result)]
        return elementwise.generate_chain(builder, chain, operands, result, strides, given)

    prologue = generate(first, (), rows)
    assert isinstance(prologue.argument, tuple)
    chains = {
        "prologue": replace(prologue, argument=(*prologue.argument[:-1], (None, (0, 0, 0)))),
        "epilogue": generate(last, held, builder.result(last.result)),
        "side_output": _NO_CHAIN if kept is None else generate(kept, held, builder.result(kept.result)),
    }
    source = "\n".join(f"namespace {name} {{\n{chain.definition}\n}}" for name, chain in chains.items())
    includes = include_lines(header for chain in chains.values() for header in chain.headers)
    kernel = functools.partial(
        CudaKernel.of,
        *("norms/layer_norm.cu", "normalize", f"{includes}\n{source}"),
        T=x.dtype,
        Weight=(weight or rows).dtype,
        Bias=(bias or rows).dtype,
        CENTER=norm.attributes["center"],
        KEEPS_ROWS=kept is not None,
        HAS_WEIGHT=weight is not None,
        HAS_BIAS=bias is not None,
        HAS_CONSTANT_FACTORS=all(tensor.constant is not None for tensor in norm.operands[1:]),
    )
    outer, inner, length = _as_rows(x.shape)
    has_vector_rows = why_not_fused(norm) is None and all(view.has_aligned_rows for view in views)
    has_vector_rows &= dims.always_multiple(length * x.dtype.itemsize, ALIGNMENT)
    arguments = (
        *(chain.argument for chain in chains.values()),
        *(reads(weight), reads(bias), outer * inner, inner, length),
        dtypes.widened(x.dtype).type(norm.attributes["epsilon"]),
    )
    longest = dims.upper_bound(length)
    packs = dims.ceil_div(longest * x.dtype.itemsize, ALIGNMENT)
    launch = NormLaunch(kernel, outer * inner, longest, packs, arguments)
    select(builder, FAMILY, NormProblem(has_vector_rows), launch)


def _fits_registers(x: Tensor) -> bool:
    return dims.upper_bound(x.shape[-1]) * x.dtype.itemsize <= _MOST_THREADS * _MOST_PACKS * ALIGNMENT


def _as_rows(shape: dims.Shape) -> dims.Shape:
    """Returns [outer, inner, length]. With two row axes, an operand can repeat along the batch."""
    *outer, inner, length = (1, 1, *shape)
    return dims.product(outer), inner, length
