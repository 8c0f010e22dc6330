"""Looks at every tensor of one run: how large it gets, and where its NaN or infinity came from."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpurt import dtypes
from gpurt.cli.check import mask_fills
from gpurt.cli.check.mask_fills import is_float_tensor
from gpurt.cli.check.model_graph import Values
from gpurt.cli.check.non_finite import NonFiniteOrigin, origin_at_input, origin_at_node
from gpurt.cli.check.piece_runner import PieceRunner
from gpurt.dtypes import DType, NDArray

_SAMPLE_SIZE = 512
# A model may compute a NaN or an infinity on purpose, to have one of these replace it.
_GUARDS = ("Where", "Softmax", "Clip", "Max", "Min")


@dataclass(frozen=True)
class TensorSummary:
    dtype: DType
    shape: tuple[int, ...]
    sample: NDArray  # from the same positions in all tensors of a size
    peak: float = 0  # the largest magnitude, leaving out NaN and a mask's fills
    has_nan: bool = False
    has_fills: bool = False


class Survey:
    """A summary of each input and computed tensor. Every node's results are rounded to their own type."""

    def __init__(self, runner: PieceRunner, uses_float16: bool = False) -> None:
        """`uses_float16` says that the runner's sessions have the CUDA option of that name."""
        self.runner, self.graph, self._uses_float16 = runner, runner.graph, uses_float16
        self.tensors: dict[str, TensorSummary] = {}
        self._origins: dict[str, NonFiniteOrigin] = {}  # of each tensor that is not finite, in order
        self._guarded: set[NonFiniteOrigin] = set()
        for name, value in runner.feeds.items():
            self._summarize(name, value, mask_fills.is_mask_input(name, value))
            if self._is_faulty(name):
                self._origins[name] = origin_at_input(name, value)
        last = runner.feeds
        for at, last in runner.walk():
            self._observe(at, last)
        self.outputs = runner.evaluate(self.graph.outputs, last)

    def first_non_finite(self, outputs: Values) -> tuple[NonFiniteOrigin | None, bool]:
        """Returns the origin that matters most, and whether it spoils `outputs`, those of a whole run."""
        masks = {name for name, each in self.tensors.items() if each.has_fills and not self._is_faulty(name)}
        spoiled = [name for name, value in outputs.items() if not is_finite(value) and name not in masks]
        # Rounding every result can change the way that an infinity takes, so an output may have no origin.
        origins = [self._origins[name] for name in spoiled if name in self._origins]
        origins = origins or [each for each in self._origins.values() if each not in self._guarded]
        return min(origins, key=lambda each: each.position, default=None), bool(spoiled)

    def _observe(self, at: int, live: Values) -> None:
        node = self.graph.nodes[at]
        inherited = [self._origins[name] for name in self.graph.operands[at] if name in self._origins]
        for name in self.graph.results(at):
            value = live[name]
            has_fills = (
                is_float_tensor(value)
                and mask_fills.may_pass_fills(node.op_type, value)
                and mask_fills.passes_fills(node.op_type, *self._operands(at, live))
            )
            self._summarize(name, value, has_fills)
            if not self._is_faulty(name):
                self._guarded.update(inherited if node.op_type in _GUARDS else ())
            elif inherited:
                self._origins[name] = min(inherited, key=lambda each: each.position)
            else:
                fills, others = self._operands(at, live)
                self._origins[name] = origin_at_node(
                    self.graph, at, name, value, fills, others, self._uses_float16
                )

    def _operands(self, at: int, live: Values) -> tuple[Values, Values]:
        """Returns a node's operands, weights too: those that hold fills, and the others."""
        fills, others = Values(), Values()
        for name, value in self.runner.evaluate(self.graph.operands[at], live).items():
            summary = self.tensors.get(name)
            has_fills = summary.has_fills if summary else mask_fills.is_fill_constant(value)
            (fills if has_fills else others)[name] = value
        return fills, others

    def _summarize(self, name: str, value: Any, has_fills: bool) -> None:
        if not isinstance(value, np.ndarray):
            return
        positions = np.random.default_rng(0).integers(value.size or 1, size=_SAMPLE_SIZE)
        sample = value.flat[positions] if value.size > _SAMPLE_SIZE else value.flatten()
        peak, has_nan = 0.0, False
        if is_float_tensor(value):
            sizes = np.abs(value.astype(dtypes.widened(value.dtype), copy=False))
            has_nan = bool(np.isnan(sizes).any())
            counted = sizes < mask_fills.LEAST_FILL if has_fills else ~np.isnan(sizes)
            peak = float(sizes.max(initial=0, where=counted))
        self.tensors[name] = TensorSummary(value.dtype, value.shape, sample, peak, has_nan, has_fills)

    def _is_faulty(self, name: str) -> bool:
        summary = self.tensors.get(name)
        return summary is not None and (summary.has_nan or summary.peak == math.inf)


def is_finite(value: Any) -> bool:
    return not is_float_tensor(value) or bool(np.isfinite(value).all())
