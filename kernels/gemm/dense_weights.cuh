// Loads dense weights, stored K-major as [N, K], a copy that cuBLASLt and a tied embedding read too.
//
// quantized_weights.cuh and minifloat_weights.cuh define the same names, and a kernel is built on any one.
#pragma once

#include "common/mma.cuh"
#include "gemm/weight_layout.cuh"

using WeightsArgument = Ptr<const T>;
using WeightsPointer = const T*;

constexpr bool HAS_ONE_SCALE_PER_CHUNK = false;

// One step of a strip, in shared memory.
struct PackedStep {
  Words chunks[WARP];
};

struct Chunk {
  Words words;

  __device__ static Chunk of_lane(const PackedStep& packed) { return {packed.chunks[threadIdx.x % WARP]}; }

  __device__ Words unpack(int /*group*/) const { return words; }
};

// Loads one lane's chunks of a weight column from global memory into registers.
class Column {
 public:
  __device__ Column(const WeightsArgument& argument, i64 column)
      : weights(argument + column * K + lane_in_quad() * GROUP) {}

  __device__ void prefetch(int step) const {
    if (is_inside(step)) prefetch_to_l2(weights + step * STEP_K);
  }

  // WITHIN promises that the chunk does not pass the end of the column, where it would read as zeros.
  template <bool WITHIN>
  __device__ Chunk load(i64 step) const {
    if constexpr (K % GROUP == 0) {
      return {WITHIN || is_inside(step) ? stream_chunk(weights + step * STEP_K) : Words{}};
    } else {
      return {Elements<T>::load(weights - lane_in_quad() * GROUP, step * QUAD + lane_in_quad()).words};
    }
  }

 private:
  const T* weights;

  __device__ static bool is_inside(int step) { return step * STEP_K + lane_in_quad() * GROUP < K; }
};

// Copies a strip to shared memory step by step, with each lane of a warp. K must be in whole groups.
struct StripCopier {
  const Words* source;

  __device__ void start(const WeightsArgument& argument, i64 column, int step) {
    source = reinterpret_cast<const Words*>(argument + column * K) + step * QUAD + lane_in_quad();
  }

  // `step` is the next one. Past the end of the column, up to a whole pair of steps, it writes zeros.
  __device__ void copy(PackedStep& target, int step) {
    const bool is_inside = K % (2 * STEP_K) == 0 || step * QUAD + lane_in_quad() < K / GROUP;
    copy_async(&target.chunks[threadIdx.x % WARP], source, is_inside ? 16 : 0);
    source += QUAD;
  }
};

// STEPS steps of a strip in shared memory, which a bulk copy for each column fills. K must be in whole steps.
template <int STEPS>
struct StagedStrip {
  Words columns[STRIP][STEPS | 1][QUAD];  // an odd length puts neighbouring quads in different banks

  // Calls `copy(target, source, bytes)` for `count` steps from `step` on, of the strip from `column` on.
  // A column past the `last` repeats that.
  template <class Copy>
  __device__ void fill(WeightsPointer weights, u32 column, u32 last, int step, int count, Copy copy) {
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
      const T* const source = weights + step * STEP_K + u64(min(column + i, last)) * K;
      copy(columns[i], source, count * QUAD * sizeof(Words));
    }
  }

  __device__ Chunk chunk(int step) const { return {columns[quad_in_warp()][step][lane_in_quad()]}; }
};
