"""A GPU's peak bandwidth and arithmetic rates, from its attributes or from a typical card's data sheet."""

from typing import NamedTuple

from gpurt.backends.cuda.target import Feature, features_of
from gpurt.roofline import DevicePeaks

_CLOCK_KHZ, _MULTIPROCESSORS, _MEMORY_CLOCK_KHZ, _BUS_BITS = 13, 16, 36, 37  # cudaDeviceAttr
_SPLIT_TF32_MMAS = 3  # that a float32 product takes on tensor cores


class TypicalGpu(NamedTuple):
    name: str
    multiprocessors: int
    megahertz: int
    gigabytes_per_second: int
    # Dense FLOPs for each multiprocessor and clock, with float32 sums. GeForce cards reach half of `float16`.
    float16: int
    float32: int
    float64: int


_TYPICAL = {
    75: TypicalGpu("T4", 40, 1590, 320, 1024, 128, 4),
    80: TypicalGpu("A100", 108, 1410, 2039, 2048, 128, 128),
    86: TypicalGpu("A10", 72, 1695, 600, 1024, 256, 4),
    87: TypicalGpu("AGX Orin", 16, 1300, 205, 2048, 256, 4),
    89: TypicalGpu("L40S", 142, 2520, 864, 1024, 256, 4),
    90: TypicalGpu("H100", 132, 1830, 3350, 4096, 256, 256),
    100: TypicalGpu("B200", 148, 1860, 8000, 8192, 256, 128),
    120: TypicalGpu("RTX PRO 6000", 188, 2617, 1792, 1024, 256, 4),
}


def typical_gpu(architecture: int) -> TypicalGpu:
    """Returns a common card of the architecture, or of the nearest earlier one that is listed."""
    return _TYPICAL[max(each for each in _TYPICAL if each <= architecture)]


def typical_peaks(architecture: int) -> DevicePeaks:
    gpu = typical_gpu(architecture)
    rates = _arithmetic_rates(architecture, gpu.multiprocessors * gpu.megahertz * 1e6)
    return DevicePeaks(gpu.name, gpu.gigabytes_per_second * 1e9, rates)


def device_peaks(name: str, architecture: int, device_id: int) -> DevicePeaks:
    from cupy.cuda import runtime

    def attribute(number: int) -> int:
        return int(runtime.deviceGetAttribute(number, device_id))

    rates = _arithmetic_rates(architecture, attribute(_MULTIPROCESSORS) * attribute(_CLOCK_KHZ) * 1e3)
    bandwidth = 2 * attribute(_MEMORY_CLOCK_KHZ) * 1e3 * attribute(_BUS_BITS) / 8  # on both clock edges
    # A GPU that shares the host's memory may report no clock for it.
    return DevicePeaks(name, bandwidth or typical_peaks(architecture).bytes_per_second, rates)


def _arithmetic_rates(architecture: int, clocks_per_second: float) -> dict[str, float]:
    """Returns FLOPs per second by operand type, given the clocks of all multiprocessors together."""
    gpu, features = typical_gpu(architecture), features_of(architecture)
    tf32 = gpu.float16 / 2 if Feature.TF32_MMA in features else gpu.float32
    per_clock = {
        "float64": gpu.float64,
        "float32": max(gpu.float32, tf32 / _SPLIT_TF32_MMAS),
        "tf32": tf32,
        "float16": gpu.float16,
        "bfloat16": gpu.float16 if Feature.BF16_MMA in features else gpu.float32,
        "int8": 2 * gpu.float16,
    }
    return {name: rate * clocks_per_second for name, rate in per_clock.items()}
