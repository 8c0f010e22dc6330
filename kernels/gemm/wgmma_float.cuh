// float32 in the wgmma main loop: as TF32, or with SPLITS_TF32 at float32's accuracy (3xTF32, mma.cuh).
//
// Tensor cores would cut an operand's last 13 bits off. A tensor map rounds to TF32 as it copies. Otherwise
// the consumers take the weights through registers, and the producer rewrites the activations in shared
// memory, each thread the vectors that it gathered.
//
// Tensor cores also truncate their sums. So in 3xTF32 each stage starts from zero and adds its small terms
// first, and CUDA cores keep the totals. They also redo a stage whose sums are not finite, so that infinities
// and NaNs are those of float32.
//
// wgmma_dense.cuh or wgmma_quantized.cuh comes before this file.
#pragma once

#include "gemm/wgmma_tiles.cuh"

constexpr int X_PANELS = SPLITS_TF32 ? 2 : PANELS;  // the high and the low parts

// The producer's work on a stage whose copies have landed.
__device__ inline void convert_to_tf32(Panel<TILE_M> (&x)[X_PANELS]) {
#pragma unroll 4
  for (int i = 0; i < TILE_M / COPIED_ROWS; ++i) {
    const u32 row = first_copied_row() + i * COPIED_ROWS;
    Vector &high = x[0].at(row, copied_vector()), &low = x[X_PANELS - 1].at(row, copied_vector());
    const Vector loaded = high;
    u32 bits[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    if constexpr (SPLITS_TF32) {
      const SplitTf32<4> parts = split_tf32(bits);
      high = {parts.high[0], parts.high[1], parts.high[2], parts.high[3]};
      // A value that cannot be split stays in place of its low part, for `unsplit`.
#pragma unroll
      for (int j = 0; j < 4; ++j) bits[j] = isfinite(__uint_as_float(parts.high[j])) ? parts.low[j] : bits[j];
    } else {
      round_to_tf32(bits);
    }
    low = {bits[0], bits[1], bits[2], bits[3]};
  }
}

// Exactly the activation that was copied.
__device__ inline float unsplit(const Panel<TILE_M> (&x)[X_PANELS], u32 row, u32 k) {
  const u32 offset = swizzled(row, k / 4) + k % 4 * sizeof(float);
  const float high = *reinterpret_cast<const float*>(x[0].bytes + offset);
  const float low = *reinterpret_cast<const float*>(x[X_PANELS - 1].bytes + offset);
  return isfinite(high) ? (high + low) * (1 / SPLIT_TF32_SCALE) : low;
}

// `a` has a fragment's weights: two registers for each four of K, which lie across a quad.
__device__ inline void add_on_cuda_cores(float (&sums)[TILE_M / 2], u32 (&a)[SLICES][4],
                                         const Panel<TILE_M> (&x)[X_PANELS]) {
#pragma unroll 1
  for (int k = 0; k < SLICES * 8; ++k) {
    const u32 top = __shfl_sync(ALL_LANES, a[0][0], k, 4), bottom = __shfl_sync(ALL_LANES, a[0][1], k, 4);
#pragma unroll
    for (int i = 0; i < TILE_M / 2; ++i) {
      const float activation = unsplit(x, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
      sums[i] = fmaf(activation, __uint_as_float(i / 2 % 2 ? bottom : top), sums[i]);
    }
    if (k % 4 < 3) continue;
#pragma unroll
    for (int i = 2; i < 4 * SLICES; ++i) a[(i - 2) / 4][(i - 2) % 4] = a[i / 4][i % 4];
  }
}

// Adds a stage to one fragment's sums.
__device__ inline void add_3xtf32(float (&sums)[TILE_M / 2], const Panel<TILE_M> (&x)[X_PANELS],
                                  const WeightTile& tile, int stage, int fragment) {
  u32 a[SLICES][4];
  load_floats(a, tile, stage, fragment);
  SplitTf32<4> weights[SLICES];
#pragma unroll
  for (int i = 0; i < SLICES; ++i) {
    weights[i] = split_tf32(a[i]);
    fence_registers(weights[i].high), fence_registers(weights[i].low);
  }
  const Descriptor high(x), low = high + sizeof(x[0]);
  float run[TILE_M / 2];
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < SLICES; ++i) {
    wgmma<float>(run, weights[i].low, high + i * SLICE_BYTES, i > 0);
    wgmma<float>(run, weights[i].high, low + i * SLICE_BYTES);
  }
#pragma unroll
  for (int i = 0; i < SLICES; ++i) wgmma<float>(run, weights[i].high, high + i * SLICE_BYTES);
  wgmma_commit();
  wgmma_wait();
  fence_registers(run);

  float zeros[4] = {};  // or NaN
#pragma unroll
  for (int i = 0; i < TILE_M / 2; ++i) zeros[i % 4] = fmaf(run[i], 0, zeros[i % 4]);
  if (__builtin_expect(__all_sync(ALL_LANES, zeros[0] + zeros[1] + (zeros[2] + zeros[3]) == 0), true)) {
    constexpr float UNSCALE = 1 / (SPLIT_TF32_SCALE * SPLIT_TF32_SCALE);
#pragma unroll
    for (int i = 0; i < TILE_M / 2; ++i) sums[i] = fmaf(run[i], UNSCALE, sums[i]);
  } else {
    load_floats(a, tile, stage, fragment);
    add_on_cuda_cores(sums, a, x);
  }
}

// Multiplies a stage to its end. Meanwhile the other consumer prepares its next.
__device__ inline void multiply_floats(Sums& sums, const Panel<TILE_M> (&x)[X_PANELS],
                                       const WeightTile& weights, int stage, int consumer) {
  const int first = first_fragment(consumer);
  if constexpr (SPLITS_TF32) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) add_3xtf32(sums[i], x, weights, stage, first + i);
  } else {
    u32 a[FRAGMENTS][SLICES][4];
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      load_floats(a[i], weights, stage, first + i);
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) round_to_tf32(a[i][slice]);
    }
    fence_registers(a);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < SLICES * FRAGMENTS; ++i) {
      const int slice = i / FRAGMENTS, fragment = i % FRAGMENTS;
      wgmma<float>(sums[fragment], a[fragment][slice], Descriptor(x) + slice * SLICE_BYTES);
    }
    wgmma_commit();
    wgmma_wait();
  }
}
