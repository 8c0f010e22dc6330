"""Picks the numpy function for a convolution, so that a small layer's time is not all Python."""

import functools
from collections.abc import Callable
from typing import Any

from gpurt import dims
from gpurt.dtypes import FLOAT32, NDArray
from gpurt.prims import Node
from gpurt.prims.blocked_convolution import im2col_convolve
from gpurt.prims.im2col import contiguous
from gpurt.prims.parallel_gemm import gemm


def bind_convolution(node: Node, fixed: dict[str, Any]) -> Callable[..., Any] | None:
    """Returns a function that takes symbolic attributes as keywords, or None to use the reference."""
    (x, weights, *_), (result,), attributes = node.operands, node.outputs, node.attributes
    is_empty = any(dims.same(each.size, 0) for each in (x, weights, result))
    if is_empty or x.dtype != FLOAT32 or attributes["transposed"]:
        return None
    is_pointwise = (
        all(size == 1 for size in (attributes["groups"], *attributes["kernel"], *attributes["strides"]))
        and all(dims.same(pad, 0) for pad in attributes["pads"])
        and dims.same_shape(x.shape[2:], result.shape[2:])
    )
    if not is_pointwise:
        return functools.partial(im2col_convolve, **{k: v for k, v in fixed.items() if k != "transposed"})
    return _convolve_one_pixel if dims.same(dims.product(x.shape[2:]), 1) else _convolve_pointwise


def _convolve_pointwise(x: NDArray, weights: NDArray, bias: NDArray | None, **_: Any) -> NDArray:
    """A 1 x 1 convolution, whose input is its own im2col matrix."""
    images, channels, *sizes = x.shape
    columns, matrix = contiguous(x).reshape(images, channels, -1), weights.reshape(-1, channels)
    return gemm(matrix, columns, None, None if bias is None else bias[:, None]).reshape(images, -1, *sizes)


def _convolve_one_pixel(x: NDArray, weights: NDArray, bias: NDArray | None, **_: Any) -> NDArray:
    """A 1 x 1 convolution of pooled images, as in squeeze-and-excite: one matmul for the whole batch."""
    images, channels, *sizes = x.shape
    y = gemm(x.reshape(images, channels), weights.reshape(-1, channels).T)
    if bias is not None:
        y += bias
    return y.reshape(images, -1, *sizes)
