// Dense weights in the wgmma main loop. TMA loads them from tensor maps of [taps, N, channels], where a GEMM
// has one tap.
//
// This header and wgmma_quantized.cuh define the same names, and a kernel is built on either.
#pragma once

#include "gemm/wgmma_tiles.cuh"

constexpr bool WEIGHTS_PASS_REGISTERS = SPLITS_TF32;
constexpr bool OVERLAPS_STAGES = !SPLITS_TF32;  // whether `start_stage` serves

using WeightTile = Panel<TILE_N>[PANELS];

// Calls `visit(target, matrix, coordinates...)` for each of a stage's boxes.
template <class Cursor, class Visit>
__device__ inline void for_each_box(WeightTile& target, const TileExtent& tile, const Cursor& k,
                                    Visit visit) {
  constexpr int BOX = MATRICES > 1 ? FRAGMENT_COLUMNS : TILE_N, BOXES = TILE_N / BOX;
#pragma unroll
  for (int i = 0; i < PANELS * BOXES; ++i) {
    const int panel = i / BOXES, box = i % BOXES;
    visit(target[panel].bytes + box * sizeof(Panel<BOX>), box % MATRICES, k.channel() + panel * PANEL_K,
          tile.first_column + box / MATRICES * BOX, k.tap());
  }
}

// This lane's part of a fragment of float32 weights, as wgmma's A operands for a stage.
__device__ inline void load_floats(u32 (&a)[SLICES][4], const WeightTile& weights, int /*stage*/,
                                   int fragment) {
  const u32 lane = threadIdx.x % WARP, row = fragment * FRAGMENT_N + thread_in_warpgroup() / WARP * 16;
#pragma unroll
  for (int i = 0; i < SLICES; ++i) {
    load_matrices(a[i], weights[0].bytes + swizzled(row + lane % 16, 2 * i + lane / 16));
  }
}

// Starts a stage's wgmmas, and calls `release` once those of the stage before have ended.
template <class Release>
__device__ inline void start_stage(Sums& sums, const Panel<TILE_M>* x, const WeightTile& weights,
                                   int /*stage*/, int consumer, Release release) {
  const Descriptor a = Descriptor(&weights) + first_fragment(consumer) * sizeof(Panel<FRAGMENT_N>), b(x);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < PANELS * USED_SLICES; ++step) {
    const int panel = step / USED_SLICES, offset = step % USED_SLICES * SLICE_BYTES;
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      wgmma<T>(sums[i], a + (panel * sizeof weights[0] + i * sizeof(Panel<FRAGMENT_N>) + offset),
               b + (panel * sizeof x[0] + offset));
    }
  }
  wgmma_commit();
  wgmma_wait<1>();
  release();
}
