"""Valid lengths, positions and scales with which the autotuner can run an attention node."""

from collections.abc import Sequence

import numpy as np

from gpurt import dims, prims
from gpurt.backends.cuda.ops.attention.problem import cached_attention_inputs
from gpurt.dtypes import NDArray
from gpurt.prims import Node, Tensor


def sample_inputs(node: Node, symbol_values: Sequence[int]) -> dict[Tensor, NDArray]:
    """Returns autotuning values for the inputs that cannot be random. Every sequence is at full length."""
    values: dict[Tensor | None, int | float | NDArray]
    if node.primitive is prims.ATTENTION:
        x = cached_attention_inputs(node)
        width, rows, shortest, longest = dims.evaluate_shape(
            (x.query.shape[1], *(node.attributes[name] for name in ("rows", "shortest", "longest"))),
            symbol_values,
        )
        # A sliding cache is timed as it is most of the time: evicting.
        tokens = max(min(longest, rows + width if node.attributes["settings"].slides else rows), shortest)
        values = {x.last: tokens - 1, x.counts: min(width, tokens), x.key_scales: 0.03, x.value_scales: 0.03}
        if x.positions is not None and x.cos is not None:
            values[x.positions] = np.arange(width) % dims.evaluate(x.cos.shape[0], symbol_values)
    else:
        values = {node.inputs[4]: dims.evaluate(node.operands[1].shape[1], symbol_values)}
    return {
        tensor: np.full(dims.evaluate_shape(tensor.shape, symbol_values), value, tensor.dtype)
        for tensor, value in values.items()
        if tensor is not None
    }
