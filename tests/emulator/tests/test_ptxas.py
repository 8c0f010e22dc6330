"""Provokes each warning of ptxas, so that a change in its wording cannot silence the check."""

import pytest

from gpurt.backends.cuda.driver.compiler import compile_source

from ..ptxas import performance_warnings
from .hopper import PRELUDE

SOURCE = (
    PRELUDE
    + r"""
#define WGMMA(d) asm volatile( \
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;" \
    : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(descriptor))
extern "C" __global__ void BOUNDS run(volatile float* x, float4* y, u64 descriptor) {
  PTX("setmaxnreg.dec.sync.aligned.u32 REGISTERS");
  float4 d = y[threadIdx.x];
  FIRST;
  WGMMA(d);
  BETWEEN;
  WGMMA(d);
  WGMMA_COMMIT(); WGMMA_WAIT(0);
  y[threadIdx.x] = d;
  LAST;
}"""
)
RIGHT = {
    "BOUNDS": "__launch_bounds__(384, 1)",
    "REGISTERS": "40",
    "FIRST": "WGMMA_FENCE()",
    "BETWEEN": "",
    "LAST": "",
}
HOARD = """float kept[64];
#pragma unroll
  for (int i = 0; i < 64; i++) kept[i] = x[i];
#pragma unroll
  for (int i = 0; i < 64; i++) x[i] = kept[63 - i]"""


def objections_to(**changes: str) -> str:
    source = SOURCE
    for name, text in (RIGHT | changes).items():
        source = source.replace(name, text)
    return "\n".join(performance_warnings(compile_source(source, 90).log))


def test_a_sound_kernel_meets_none():
    assert objections_to() == ""


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"BOUNDS": ""}, "'setmaxnreg' ignored"),
        ({"FIRST": ""}, "warpgroup.arrive is injected"),
        ({"BETWEEN": "*x = d.x"}, "are serialized"),
        ({"LAST": HOARD}, "bytes spill"),
    ],
    ids=["setmaxnreg", "fence", "serialised", "spills"],
)
def test_an_objection_is_found(changes, words):
    assert words in objections_to(**changes)
