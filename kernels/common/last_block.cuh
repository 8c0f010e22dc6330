// Last-block reduction: several thread blocks publish partial results and count themselves with an atomic,
// and the last to arrive merges them.
#pragma once

#include "common.cuh"

// One thread calls this after a barrier with those that published. The counter wraps around to zero for the
// next launch.
__device__ inline bool arrives_last(u32* counter, u32 arrivals) {
  // It has one fence, and each waits for all the loads that the multiprocessor has in flight.
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(__cvta_generic_to_global(counter)), "r"(arrivals - 1)
               : "memory");
  return earlier == arrivals - 1;
}

// Whether every other block has published its results.
__device__ inline bool is_last_block(u32* counter, u32 blocks) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && threadIdx.y == 0 && arrives_last(counter, blocks));
}
