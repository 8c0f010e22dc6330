"""Finds the peak rates that steps are compared with: a GPU's from its attributes, the CPU's by timing."""

import timeit
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

import gpurt
from gpurt.cli.terminal import CUDA
from gpurt.roofline import DevicePeaks

_UNCACHED_SHAPE = (1 << 14, 1 << 12)  # 268 MB of float32
_GEMM_SIZE = 1024
_REPEATS = 4


def gpu_of(session: gpurt.InferenceSession) -> gpurt.OrtEpDevice:
    """Returns the device of the session's CUDA provider."""
    ordinal = session.get_provider_options()[CUDA].get("device_id", "0")
    gpus = (each for each in gpurt.get_ep_devices() if each.ep_name == CUDA)
    return next(each for each in gpus if int(each.ep_options["device_id"]) == int(ordinal))


def measure_cpu_peaks(threads: int) -> DevicePeaks:
    """Times BLAS on a large GEMV and GEMM, and a copy. With 0 `threads`, BLAS has its default number."""
    matrix = np.ones(_UNCACHED_SHAPE, np.float32)
    first, second = np.split(matrix, 2)
    rates = {}
    with threadpool_limits(threads or None):
        streaming = min(
            _best_seconds(lambda: matrix @ matrix[0]), _best_seconds(lambda: np.copyto(first, second))
        )
        for dtype in ("float32", "float64"):
            square = np.ones((_GEMM_SIZE, _GEMM_SIZE), dtype)
            rates[dtype] = 2 * _GEMM_SIZE**3 / _best_seconds(square.__matmul__, square)
    return DevicePeaks("this CPU", matrix.nbytes / streaming, rates)


def _best_seconds(function: Callable[..., object], *arguments: object) -> float:
    return min(timeit.repeat(lambda: function(*arguments), repeat=_REPEATS, number=1))
