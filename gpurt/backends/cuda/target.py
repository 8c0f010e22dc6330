"""The GPU's features and limits, and the session's settings, that decide which kernels it can run."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpurt.backends.cuda.kernel import CudaKernel

_RESERVED_SHARED_BYTES = 1024  # which the system takes for each block
_SHARED_GRANULE_BYTES = 128


class Feature(enum.StrEnum):
    """A hardware feature that only some GPUs have. Lowerings never compare architecture numbers."""

    ASYNC_COPY = "cp.async"
    BF16_MMA = "bfloat16 mma"
    TF32_MMA = "TF32 mma"
    FAST_TF32 = "fast TF32"  # several times float32's rate; consumer GPUs run it no faster
    WGMMA = "wgmma"  # with setmaxnreg
    BULK_COPY = "bulk copies"  # with mbarrier's byte counts
    DEPENDENT_LAUNCH = "dependent launch"
    TCGEN05 = "tcgen05"  # only cuBLASLt reaches the peak of these tensor cores


# A session uses these only after `autotune.self_test` has seen them work on its GPU.
SELF_TESTED = frozenset({Feature.WGMMA, Feature.BULK_COPY, Feature.DEPENDENT_LAUNCH})


@dataclass(frozen=True)
class TuningResult:
    """The autotuner's result for one problem: the best candidate's name, timings and rejections."""

    winner: str
    microseconds: Mapping[str, float] = field(default_factory=dict)
    rejected: Mapping[str, str] = field(default_factory=dict)  # with the reason
    is_final: bool = True  # False if there was no time to compare the winner with others


@dataclass(frozen=True)
class CudaTarget:
    """The GPU that a plan is lowered for, with the session's precision options and tuning results."""

    name: str
    architecture: int  # 90 for sm_90
    multiprocessors: int
    max_shared_bytes: int  # of one block, with the opt-in
    l2_bytes: int = 0
    use_tf32: bool = False  # float32 GEMMs may round their operands to 10 bits, for tensor cores
    use_float16: bool = False  # float32 plans go through `passes.float16` first
    is_private: bool = False  # no cubin may be written to disk
    # Features that the GPU has and the session must not use, with the reason.
    disabled: Mapping[Feature, str] = field(default_factory=dict, compare=False)
    # A compiled model's cubins, by source. Plans keep to these where they can.
    precompiled: Mapping[str, bytes] | None = field(default=None, compare=False)
    tuned: Mapping[str, TuningResult] = field(default_factory=dict, compare=False)  # by tuning key

    def can_launch(self, kernel: CudaKernel) -> bool:
        """Whether the kernel is available: always, except that a compiled model must hold its cubin."""
        return self.precompiled is None or kernel.source in self.precompiled

    @property
    def exclusive_shared_bytes(self) -> int:
        """The least shared memory with which two blocks do not fit on one multiprocessor."""
        return self.shared_bytes_beside(0) // 2 + _SHARED_GRANULE_BYTES

    def shared_bytes_beside(self, taken: int) -> int:
        """Returns the shared memory left for a block on an SM where another block has `taken`."""
        return self.max_shared_bytes - taken - _RESERVED_SHARED_BYTES

    def has(self, feature: Feature) -> bool:
        return feature in features_of(self.architecture) and feature not in self.disabled


@functools.cache
def features_of(architecture: int) -> frozenset[Feature]:
    present = {
        **dict.fromkeys((Feature.ASYNC_COPY, Feature.BF16_MMA, Feature.TF32_MMA), architecture >= 80),
        **dict.fromkeys((Feature.BULK_COPY, Feature.DEPENDENT_LAUNCH), architecture >= 90),
        Feature.FAST_TF32: architecture in (80, 90, 100, 103),
        Feature.WGMMA: architecture == 90,
        Feature.TCGEN05: architecture in (100, 103, 110),
    }
    return frozenset(feature for feature, is_present in present.items() if is_present)


@functools.cache
def target_of_device(device_id: int) -> CudaTarget:
    """Queries a GPU's architecture and limits."""
    from cupy.cuda import runtime

    properties = runtime.getDeviceProperties(device_id)
    return CudaTarget(
        name=properties["name"].decode(),
        architecture=properties["major"] * 10 + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        max_shared_bytes=properties["sharedMemPerBlockOptin"],
        l2_bytes=properties["l2CacheSize"],
    )
