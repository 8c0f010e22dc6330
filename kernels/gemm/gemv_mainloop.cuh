// The main loop of gemv.cu and experts.cu: a few rows times weights that go straight to registers, once.
//
// A warp streams a tile, 16 bytes a lane, and issues a batch of STEPS steps of loads before it uses one: the
// 16 warps of a multiprocessor have up to 128 KB in flight. The first weights travel to L2 during the
// prologue. Loading them into registers would not overlap: the assembler gives those loads and the prologue's
// one scoreboard, and waits for all.
//
// The tiles are dealt evenly to the blocks, and the `k_warps` warps of a tile share its K, batch by batch in
// turn (sliced-K). At the end a thread adds up their sums for one result, always in the same order.
//
// Constants: STEPS, and those of gemv_tiles.cuh.
#pragma once

#include "gemm/gemv_tiles.cuh"

constexpr int BATCHES = ceil_div(ALL_STEPS, STEPS);
constexpr int BATCH_GROUPS = STEPS * STEP_GROUPS;
constexpr int PANEL_BATCHES = ceil_div(PANEL_GROUPS, BATCH_GROUPS);
constexpr int PREFETCHED_STEPS = STEPS < 4 ? STEPS : 4;  // enough to keep memory busy for a prologue
constexpr bool HAS_WHOLE_BATCHES = K == BATCHES * STEPS * STEP_K;
static_assert(PANELS == 1 || PANEL_GROUPS % BATCH_GROUPS == 0, "a batch lies in one panel");

// One thread's part of the loop. The constructor and `prefetch` read only weights, so they may overlap the
// previous kernel.
template <class Split>
class GemvMainloop {
 public:
  // The matrices start at column `first_weights` of `weights`.
  __device__ GemvMainloop(const AllWeights& weights, i64 first_weights, const BlockTiles& tiles, u32 k_warps)
      : tiles(tiles),
        k_warps(k_warps),
        tile(threadIdx.x / WARP / k_warps),
        slice(threadIdx.x / WARP % k_warps),
        low(weights.of_matrix[0], first_weights + tiles.column(tile, 0, quad_in_warp())),
        high(weights.of_matrix[MATRICES - 1], first_weights + tiles.column(tile, 1, quad_in_warp())) {}

  __device__ void prefetch() const {
    if (first_batch() >= Split::end(BATCHES)) return;
#pragma unroll
    for (int i = 0; i < PREFETCHED_STEPS; ++i) {
      low.prefetch(first_batch() * STEPS + i);
      high.prefetch(first_batch() * STEPS + i);
    }
  }

  // Calls `epilogue(row, column, totals)` for the block's columns.
  template <class Epilogue>
  __device__ void run(const Activations& activations, const Split& split, Epilogue epilogue) const {
    extern __shared__ Words staged[];
    __shared__ float results[MATRICES][WARPS * TILE_RESULTS];  // by slice of K, and then by tile

    activations.compute_statistics();
    auto sums = zero_accumulators<T>();
    const int begin = Split::begin(BATCHES), end = Split::end(BATCHES);
    int batch = first_batch();
#pragma unroll 1
    for (int first = begin; first < end;) {
      const int panel = PANELS == 1 ? 0 : first / PANEL_BATCHES;
      const int panel_end = PANELS == 1 ? end : min((panel + 1) * PANEL_BATCHES, end);
      if (first > begin) __syncthreads();
      activations.stage(panel, first * BATCH_GROUPS, panel_end * BATCH_GROUPS, staged);
#pragma unroll 1
      for (; batch < panel_end; batch += k_warps) multiply(batch, panel, staged, sums);
      first = panel_end;
    }
    const int count = tiles.count * TILE_RESULTS, own = slice * count + tile * TILE_RESULTS;
    if (has_tile()) sums.store(&results[0][own], &results[MATRICES - 1][own + TILE_RESULTS - STRIP_RESULTS]);
    __syncthreads();

    const auto of_block = [&](int result) {
      Totals totals{};
#pragma unroll 4
      for (int each = 0; each < k_warps; ++each) {
#pragma unroll
        for (int i = 0; i < MATRICES; ++i) totals[i] += results[i][each * count + result];
      }
      return totals;
    };
    tiles.store(activations.rows, split, of_block, epilogue);
  }

 private:
  const BlockTiles tiles;
  const u32 k_warps, tile, slice;
  const Column low, high;  // of each, the lane takes one chunk in a step

  // A warp without a tile only helps in the prologue.
  __device__ bool has_tile() const { return tile < tiles.count; }
  __device__ int first_batch() const { return has_tile() ? Split::begin(BATCHES) + slice : BATCHES; }

  template <class Accumulators>
  __device__ void multiply(int batch, int panel, const Words* staged, Accumulators& sums) const {
    const i64 first = batch * STEPS;  // in 64 bits, steps become constant offsets
    Chunk lows[STEPS], highs[STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      lows[i] = low.load<HAS_WHOLE_BATCHES>(first + i);
      highs[i] = high.load<HAS_WHOLE_BATCHES>(first + i);
    }
    __syncwarp();  // keeps the assembler from putting off some of the loads to save registers
    const Words* const x = staged + staged_position((batch - panel * PANEL_BATCHES) * STEPS, 0);
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      if (ALL_STEPS % STEPS != 0 && batch * STEPS + i >= ALL_STEPS) break;
      multiply_step(lows[i], highs[i], x + i * STEP_GROUPS, sums);
    }
  }
};
