"""The table of lowerings: for each primitive, the function that turns it into kernel launches."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.target import CudaTarget
from gpurt.prims import Node, Primitive

Lower: TypeAlias = Callable[[StepBuilder, Node], None]
Declines: TypeAlias = Callable[[Node, CudaTarget], str | None]


class LoweringEntry(NamedTuple):
    lower: Lower
    declines: Declines | None  # why a node should run as its primitive's decomposition


LOWERINGS: dict[Primitive, LoweringEntry] = {}


def declines_fused(node: Node, target: CudaTarget) -> str | None:
    """Returns why a primitive must run as its decomposition, or None if a kernel supports it."""
    if node.primitive not in LOWERINGS:
        return "CUDA has no kernel of its own for it"
    declines = LOWERINGS[node.primitive].declines
    return None if declines is None else declines(node, target)


def lowers(primitive: Primitive, *, declines: Declines | None = None) -> Callable[[Lower], Lower]:
    """Returns a decorator that registers a function as the primitive's CUDA lowering."""

    def register(lower: Lower) -> Lower:
        LOWERINGS[primitive] = LoweringEntry(lower, declines)
        return lower

    return register
