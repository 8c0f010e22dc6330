// A unit's recurrent sums on CUDA cores. LANES neighbouring threads share them, and take turns along K in
// chunks of WIDTH.
//
// Needs: those of layer.cuh; LANES, WIDTH.
#pragma once

#include "recurrent/layer.cuh"

constexpr int CHUNKS = ceil_div(HIDDEN, LANES * WIDTH);  // of each thread

// Where along K one of this thread's chunks starts.
__device__ inline int chunk_start(int chunk) { return (chunk * LANES + threadIdx.x % LANES) * WIDTH; }

__device__ inline void accumulate(Real& sum, const Pack<Real, WIDTH> weights, const Pack<Real, WIDTH> h) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sum = fma(weights[i], h[i], sum);
}

// Gives each of a unit's threads the totals of a phase's gates.
template <int PHASE>
__device__ inline void sum_over_lanes(Gates& sums) {
#pragma unroll
  for (int i = 0; i < GATE_COUNT<PHASE>; ++i) {
    sums[FIRST_GATE<PHASE> + i] = warp_sum<LANES>(sums[FIRST_GATE<PHASE> + i]);
  }
}
