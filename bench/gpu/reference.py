"""Runs the benchmarks' graphs in float64, reading weights from disk. It shares no arithmetic with gpurt."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpurt.llm.writer.precision import Array
from tests.support.attention_cases import INPUTS as ATTENTION_INPUTS
from tests.support.attention_reference import group_query_attention

_COLUMNS_AT_ONCE = 64  # of a weight matrix: 8 billion weights do not fit in memory as float64


def checked_error(actual: Array, expected: Array, dtype: np.dtype[Any], layers: int = 1) -> float:
    """Returns the worst ‖actual - expected‖ / ‖expected‖ of a row. Raises if it exceeds rounding."""
    if actual.shape != expected.shape:
        raise AssertionError(f"the result has shape {actual.shape}, not {expected.shape}")
    difference = actual.astype(np.float64) - expected
    error = float((np.linalg.norm(difference, axis=-1) / np.linalg.norm(expected, axis=-1)).max())
    # Exact operators that round their results cost a decoder about eps * sqrt(layers), and rounded
    # weights as much again. In float32 long sums matter more, yet TF32 must not pass.
    limit = max(4 * float(ml_dtypes.finfo(dtype).eps), 2e-5) * layers**0.5
    if not error <= limit:
        raise AssertionError(f"wrong answer: the relative error is {error:.2g}, and the limit {limit:.2g}")
    return error


def mapped_weights(path: Path) -> dict[str, Array]:
    """The external weights of a model, as views of their file."""
    mapped = functools.cache(lambda name: np.asarray(np.memmap(path.with_name(name), np.uint8, "r")))
    weights = {}
    for tensor in onnx.load(path, load_external_data=False).graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        data = mapped(place["location"])[int(place["offset"]) :][: int(place["length"])]
        weights[tensor.name] = data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(
            tensor.dims
        )
    return weights


def evaluate(path: Path, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
    """Computes `outputs` in float64, running only the nodes that they need. Value caches are BNSH."""
    nodes, needed = [], set(outputs)
    for node in reversed(onnx.load(path, load_external_data=False).graph.node):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(filter(None, node.input))
    values: dict[str, Any] = {"": None, **mapped_weights(path), **feeds}
    for node in reversed(nodes):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        results = _OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        results = results if isinstance(results, tuple) else (results,)
        values.update((name, result) for name, result in zip(node.output, results, strict=False) if name)
    return [values[name] for name in outputs]


def _wide(x: Array) -> Array:
    return np.asarray(x, np.float64)


def _matmul_in_chunks(x: Array, columns: int, weights: Callable[[slice], Array]) -> Array:
    """Returns x @ W, where `weights` returns a slice of W's columns. Widening them is most of the work."""
    rows = _wide(x).reshape(-1, x.shape[-1])

    def part(start: int) -> Array:
        # einsum leaves BLAS out, whose own threads would fight these.
        return np.asarray(np.einsum("mk,kn->mn", rows, weights(slice(start, start + _COLUMNS_AT_ONCE))))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.hstack(list(pool.map(part, range(0, columns, _COLUMNS_AT_ONCE)))).reshape(*x.shape[:-1], -1)


def _matmul(x: Array, matrix: Array) -> Array:
    if matrix.ndim > 2:
        return _wide(x) @ _wide(matrix)
    return _matmul_in_chunks(x, matrix.shape[1], lambda columns: _wide(matrix[:, columns]))


def _matmul_int4(x: Array, codes: Array, scales: Array, *, K: int, N: int, **_: int) -> Array:
    pairs = np.column_stack([np.arange(256) % 16, np.arange(256) // 16]) - 8.0  # the two values in each byte

    def weights(columns: slice) -> Array:
        blocks = pairs.take(codes[columns], axis=0)
        blocks *= _wide(scales[columns])[..., None, None]
        return blocks.reshape(len(blocks), -1)[:, :K].T

    return _matmul_in_chunks(x, N, weights)


def _rms_norm(x: Array, gain: Array, *, epsilon: float, **_: int) -> Array:
    x = _wide(x)
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * _wide(gain))


def _skip_norm(x: Array, skip: Array, gain: Array, *, epsilon: float) -> tuple[Array | None, ...]:
    total = _wide(x) + _wide(skip)
    return _rms_norm(total, gain, epsilon=epsilon), None, None, total


def _attention(*inputs: Array | None, **attributes: float) -> tuple[Array, ...]:
    named = {name: x for name, x in zip(ATTENTION_INPUTS, inputs, strict=False) if x is not None}
    for table in ("cos_cache", "sin_cache"):  # they are far longer than the context, and slow to widen
        named[table] = named[table][: named["total_sequence_length"].item()]
    return tuple(group_query_attention(named, attributes)[:3])


def _windows(
    x: Array, size: Sequence[int], pads: Sequence[int], strides: Sequence[int], fill: float
) -> Array:
    """Returns sliding windows as [images, channels, height, width, *size], for symmetric pads."""
    padded = np.pad(_wide(x), [(0, 0)] * 2 + [pads[:2]] * 2, constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))[:, :, :: strides[0], :: strides[1]]


def _conv(x: Array, weight: Array, bias: Array, *, pads: Sequence[int], strides: Sequence[int]) -> Array:
    windows = _windows(x, weight.shape[2:], pads, strides, 0)
    return np.asarray(
        np.einsum("nchwij,ocij->nohw", windows, _wide(weight), optimize=True) + bias[:, None, None]
    )


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(_wide(x) / 2)) / 2)


def _two_way_lstm(x: Array, w: Array, r: Array, b: Array, *, hidden_size: int, direction: bytes) -> Array:
    y = np.empty((len(x), 2, x.shape[1], hidden_size))
    for way, times in enumerate([range(len(x)), range(len(x))[::-1]]):
        projected, recurrent = _wide(x) @ _wide(w[way]).T + sum(np.split(_wide(b[way]), 2)), _wide(r[way]).T
        h = c = np.zeros(y.shape[2:])
        for time in times:
            admit, emit, keep, new = np.split(projected[time] + h @ recurrent, 4, axis=1)
            c = _sigmoid(keep) * c + _sigmoid(admit) * np.tanh(new)
            y[time, way] = h = _sigmoid(emit) * np.tanh(c)
    return y


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: _wide(a) + _wide(b),
    "Cast": lambda x, to: np.asarray(x, helper.tensor_dtype_to_np_dtype(to)),
    "Constant": lambda value: numpy_helper.to_array(value),
    "Conv": _conv,
    "Div": lambda a, b: _wide(a) / _wide(b),
    "Erf": np.vectorize(math.erf),
    "Flatten": lambda x: x.reshape(len(x), -1),
    "Gather": lambda table, indices, axis=0: table[(slice(None),) * axis + (indices,)],
    "Gemm": lambda x, weight, bias, transB: _matmul(x, weight.T) + bias,
    "GlobalAveragePool": lambda x: x.mean((2, 3)),
    "GroupQueryAttention": _attention,
    "LSTM": _two_way_lstm,
    "MatMul": _matmul,
    "MatMulNBits": _matmul_int4,
    "MaxPool": lambda x, kernel_shape, **window: _windows(x, kernel_shape, **window, fill=-np.inf).max(
        (4, 5)
    ),
    "Mul": lambda a, b: _wide(a) * _wide(b),
    "Pow": lambda a, b: _wide(a) ** _wide(b),
    "ReduceMean": lambda x, axes: _wide(x).mean(tuple(axes), keepdims=True),
    "ReduceSum": lambda x, axes, keepdims: x.sum(tuple(axes), keepdims=bool(keepdims)),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]),
    "Shape": lambda x: np.array(x.shape),
    "Sigmoid": _sigmoid,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "Softmax": _softmax,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
