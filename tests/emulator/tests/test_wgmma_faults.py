"""One `wgmma`, which is right until it is given a bug's number. The fault must name the bug's line."""

import cupy
import numpy as np
import pytest

from .. import expect_fault
from .hopper import PRELUDE
from .support import hopper_kernel, marked_line, synchronize

AT_THE_WGMMA, ANYWHERE = "THE_WGMMA", "*"  # what ptxas removes has no line
# Each bug's name in the kernel, its fault, and the mark of its line if that is not the name.
BUGS = {
    "READ_IN_FLIGHT": ("read of a wgmma's accumulator while it is in flight", None),
    "WRITE_IN_FLIGHT": ("write of a wgmma's accumulator while it is in flight", ANYWHERE),
    "WRITE_A_IN_FLIGHT": ("write of a wgmma's A operand while it is in flight", ANYWHERE),
    "STORE_IN_FLIGHT": ("which a wgmma of warpgroup 0 may still be reading", None),
    "NO_COMMIT": ("read of a wgmma's accumulator", "THE_RESULT"),
    "WAIT_LEAVES_IT": ("read of a wgmma's accumulator", "THE_RESULT"),
    "EXIT_IN_FLIGHT": ("exits with this wgmma in flight", AT_THE_WGMMA),
    "NO_FENCE": ("missing wgmma.fence before the warpgroup's first", AT_THE_WGMMA),
    "A_AFTER_FENCE": ("missing wgmma.fence: a register of its A operand", AT_THE_WGMMA),
    "SUM_AFTER_FENCE": ("missing wgmma.fence: a register of its accumulator", AT_THE_WGMMA),
    "NO_PROXY_FENCE": ("missing fence.proxy.async", AT_THE_WGMMA),
    "ONE_WARP_FENCES": ("missing fence.proxy.async", AT_THE_WGMMA),
    "FENCE_AFTER_BARRIER": (None, None),  # in the readers, which serves as well
    "NO_BARRIER": ("missing barrier", AT_THE_WGMMA),
    "UNALIGNED_WARPGROUP": ("divergent or unaligned warpgroup", ANYWHERE),
    "THREE_WARPS": ("warpgroup: warp 3 exits without running this", "THE_FENCE"),
    "HALF_A_WARP": ("divergent warp", "THE_FENCE"),
    "WARPS_DIFFER": ("other descriptors", AT_THE_WGMMA),
    "LANES_DIFFER": ("different descriptors", AT_THE_WGMMA),
    "OFF_THE_PATTERN": ("misaligned descriptor", AT_THE_WGMMA),
    "BASE_OFFSET": ("base offset, .* is not modelled", AT_THE_WGMMA),
    "SUMS_AS_A": ("another kind of use of a wgmma's accumulator while it is in flight", ANYWHERE),
    "PAST_THE_END": ("out-of-bounds wgmma's read", AT_THE_WGMMA),
}
SOURCE = (
    f"""{PRELUDE} enum {{ NONE, {", ".join(BUGS)} }};
"""
    + r"""
#define IF(name, text, value) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p " text "; }" : "+r"(value) : "r"(int(bug == name)))
#define CHANGE(name, value) IF(name, "mov.b32 %0, %%laneid", value)
#define COMPUTE(name, value) IF(name, "not.b32 %0, %0", value)
KERNEL run(float* y, int bug) {
  __shared__ __align__(1024) u32 b[256];
  constexpr u32 ONES = 0x3c003c00;
  int t = threadIdx.x;
  b[t] = ONES;
  if (bug == ONE_WARP_FENCES ? t < 32 : bug != NO_PROXY_FENCE && bug != FENCE_AFTER_BARRIER) FENCE_PROXY();
  if (bug != NO_BARRIER) __syncthreads();
  if (bug == FENCE_AFTER_BARRIER) FENCE_PROXY();
  int first = bug == UNALIGNED_WARPGROUP ? 32 : 0;
  if (t < first || t >= first + 128 - 32 * (bug == THREE_WARPS) - 16 * (bug == HALF_A_WARP)) return;
  u64 descriptor = 1ull << 62 | 64ull << 32 | SHARED(b) / 16;
  descriptor += 2 * (bug == WARPS_DIFFER && t >= 64) + 2 * (bug == LANES_DIFFER && t % 2);
  descriptor += 8 * (bug == OFF_THE_PATTERN) + 64 * (bug == PAST_THE_END) + (u64(bug == BASE_OFFSET) << 49);
  u32 d[4] = {}, a[4] = {ONES, ONES, ONES, ONES};
  PIN(d); PIN(a);
  if (bug != NO_FENCE) WGMMA_FENCE();  // THE_FENCE
  COMPUTE(A_AFTER_FENCE, a[1]);
  COMPUTE(SUM_AFTER_FENCE, d[1]);
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]),
                 "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])
               : "l"(descriptor));  // THE_WGMMA
  if (bug == SUMS_AS_A) {
    asm volatile("{ .reg .b32 e<4>; wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
                 "{e0, e1, e2, e3}, {%0, %1, %2, %3}, %4, 0, 1, 1, 0; }"
                 :: "r"(d[0]), "r"(d[1]), "r"(d[2]), "r"(d[3]), "l"(descriptor));
  }
  if (bug != NO_COMMIT) WGMMA_COMMIT();
  if (bug == EXIT_IN_FLIGHT) return;
  COMPUTE(READ_IN_FLIGHT, d[0]);  // READ_IN_FLIGHT
  CHANGE(WRITE_IN_FLIGHT, d[2]);
  CHANGE(WRITE_A_IN_FLIGHT, a[3]);
  if (bug == STORE_IN_FLIGHT) b[t] = 0;  // STORE_IN_FLIGHT
  if (bug == WAIT_LEAVES_IT) WGMMA_WAIT(1); else WGMMA_WAIT(0);
  PIN(d); PIN(a);
  y[t] = __uint_as_float(d[0]) + __uint_as_float(d[3]);  // THE_RESULT
}"""
)


def launch(run, bug: str | None, threads: int = 256) -> np.ndarray:
    y = cupy.empty(160, "f4")
    run((1,), (threads,), (y, np.int32([None, *BUGS].index(bug))))
    synchronize()
    return y.get()[:128]


@pytest.mark.parametrize("bug", [None, "FENCE_AFTER_BARRIER"])
def test_the_writers_or_the_readers_may_fence(bug):
    assert launch(hopper_kernel(SOURCE), bug).tolist() == [32] * 128


@pytest.mark.emulated
@pytest.mark.parametrize("bug", [name for name, (pattern, _) in BUGS.items() if pattern])
def test_the_fault_is_reported_with_its_line(bug):
    pattern, mark = BUGS[bug]
    line = r"\d+" if mark == ANYWHERE else marked_line(SOURCE, f"// {mark or bug}")
    run = hopper_kernel(SOURCE)
    for _ in range(3):
        with expect_fault(rf"{pattern}.*, in kernel run at test.cu:{line} "):
            launch(run, bug)


@pytest.mark.emulated
def test_a_block_must_hold_the_whole_warpgroup():
    with expect_fault("warpgroup: the block ends before warp 3"):
        launch(hopper_kernel(SOURCE), None, threads=96)
