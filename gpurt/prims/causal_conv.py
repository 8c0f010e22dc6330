"""A depthwise convolution over time, which carries its last inputs from one run to the next."""

from collections.abc import Collection

import numpy as np

from gpurt.dtypes import NDArray
from gpurt.prims.tape import record
from gpurt.prims.tensor import Primitive, Tensor

_STATE = 3  # among the operands


def _causal_conv_reference(
    x: NDArray,
    weight: NDArray,
    bias: NDArray | None,
    state: NDArray,
    *,
    dilation: int,
    silu: bool,
    transposed: bool,
    in_place: Collection[int],
) -> tuple[NDArray, NDArray]:
    length = x.shape[1]
    samples = np.concatenate([state.mT if transposed else state, x], 1, dtype=np.float32)
    first = samples.shape[1] - length - (len(weight) - 1) * dilation
    y = np.zeros(x.shape, np.float32)
    for tap, factors in enumerate(weight.astype(np.float32, copy=False)):
        start = first + tap * dilation
        y += samples[:, start : start + length] * factors
    if bias is not None:
        y += bias.astype(np.float32, copy=False)
    if silu:
        y /= 1 + np.exp(-y)
    present = state if 1 in in_place else np.empty(state.shape, state.dtype)
    (present.mT if transposed else present)[...] = samples[:, length:]
    return y.astype(x.dtype, copy=False), present


CAUSAL_CONV = Primitive("causal_conv", _causal_conv_reference, updates={1: _STATE})


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    dilation: int,
    silu: bool,
    transposed: bool,
) -> tuple[Tensor, ...]:
    """Returns the output and the next state, for `x` [batch, length, channels], `weight` [taps, channels].

    The state is the samples before `x`, oldest first: [batch, held, channels], or [batch, channels, held] if
    `transposed`. It holds at least as many as the taps reach back. Sums are in float32.
    """
    results = [(x.dtype, x.shape), (state.dtype, state.shape)]
    operands = [x, weight, bias, state]
    return record(CAUSAL_CONV, operands, results, dilation=dilation, silu=silu, transposed=transposed)
