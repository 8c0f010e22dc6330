// FlashAttention's two GEMMs on wgmma, S = QK^T and O += PV, and the swizzled tiles that they read.
#pragma once

#include "attention/fragment.cuh"
#include "attention/tiles.cuh"
#include "common/wgmma.cuh"

constexpr int WGMMA_K = 16;
static_assert(WARPGROUP_ROWS == 16 * WARPGROUP / WARP);

// A tile's memory, as PaddedLines. Lines are cut into panels, each as wide as the swizzle.
template <class Element, int LINES, int LENGTH>
struct alignas(SWIZZLE_PERIOD) SwizzledLines {
  static constexpr u32 WIDTH = SWIZZLE_BYTES / sizeof(Element), PANEL_BYTES = LINES * SWIZZLE_BYTES;
  static constexpr u32 CHUNK = CHUNK_OF<Element>, PITCH = WIDTH, PERIOD = SWIZZLE_PERIOD / SWIZZLE_BYTES;
  char panels[LENGTH / WIDTH][PANEL_BYTES];

  __device__ Element& at(u32 line, u32 offset) {
    char* chunk = panels[offset / WIDTH] + swizzled(line, offset % WIDTH / CHUNK);
    return reinterpret_cast<Element*>(chunk)[offset % CHUNK];
  }

  // The wgmma descriptor of a K step that runs along the lines (K-major), from line `first` on.
  __device__ Descriptor along(int step, int first = 0) const {
    const u32 k = step * WGMMA_K;
    return Descriptor(panels[0] + first * SWIZZLE_BYTES) +
           (k / WIDTH * PANEL_BYTES + k % WIDTH * sizeof(Element));
  }

  // The wgmma descriptor of a K step that runs across the lines (MN-major).
  __device__ Descriptor across(int step) const {
    return Descriptor(panels, PANEL_BYTES) + step * WGMMA_K * SWIZZLE_BYTES;
  }
};

template <class Element, int LINES, int LENGTH>
struct SwizzledLinesWithSpares : SwizzledLines<Element, LINES, LENGTH> {
  Element spares[LINES][CHUNK_OF<Element>];

  __device__ Element& spare(int line) { return spares[line][0]; }
};

template <int ROWS>
using SwizzledRows = RowTile<ROWS, T, HEAD_DIM, SwizzledLines>;
template <bool TRANSPOSED>
struct SwizzledValues : SwizzledRows<TILE_KEYS> {};
template <>
struct SwizzledValues<true> : ColumnTile<TILE_KEYS, T, HEAD_DIM, SwizzledLinesWithSpares> {};

// Each warp has 16 of the warpgroup's rows.
using WarpScores = Fragment<16, TILE_KEYS>;
using WarpOutput = Fragment<16, PADDED_DIM>;

// P, rounded: the A operand of each step of PV.
struct Probabilities {
  u32 steps[TILE_KEYS / WGMMA_K][4];

  __device__ void round_from(const WarpScores& scores) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; ++i) {
      steps[i / 4][i % 4] = pack_halves<T>(scores.cells[2 * i], scores.cells[2 * i + 1]);
    }
  }
};

// Each of these starts one group of wgmmas, which the caller waits for.
template <int ROWS>
__device__ inline void start_qk(WarpScores& scores, const SwizzledRows<ROWS>& queries, int first_row,
                                const SwizzledRows<TILE_KEYS>& keys) {
  fence_registers(scores.cells);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < ceil_div(HEAD_DIM, WGMMA_K); ++step) {
    wgmma<T>(scores.cells, queries.lines.along(step, first_row), keys.lines.along(step), step > 0);
  }
  wgmma_commit();
}

template <bool TRANSPOSED>
__device__ inline void start_pv(WarpOutput& output, Probabilities& probs,
                                const SwizzledValues<TRANSPOSED>& values) {
  fence_registers(output.cells), fence_registers(probs.steps);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < TILE_KEYS / WGMMA_K; ++step) {
    // BNHS is the layout that wgmma takes as it is, and BNSH the one that it transposes.
    const Descriptor b = TRANSPOSED ? values.lines.along(step) : values.lines.across(step);
    wgmma<T, !TRANSPOSED>(output.cells, probs.steps[step], b);
  }
  wgmma_commit();
}
