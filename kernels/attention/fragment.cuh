// An accumulator fragment: a warp's matrix of floats in registers, in the tensor cores' layout.
#pragma once

#include "common/mma.cuh"

// It is made of 8x8 blocks. Lane 4r + c holds columns 2c and 2c + 1 of row r of every block.
template <int ROWS, int COLUMNS>
struct Fragment {
  static constexpr int DOWN = ROWS / 8, ACROSS = COLUMNS / 8;
  using Pair = float[2];
  float cells[2 * DOWN * ACROSS] = {};  // with 16 rows, in wgmma's order

  __device__ static int row(int down) { return 8 * down + threadIdx.x % WARP / 4; }
  __device__ static int column(int across) { return 8 * across + threadIdx.x % 4 * 2; }

  __device__ Pair& pair(int down, int across) { return reinterpret_cast<Pair*>(cells)[across * DOWN + down]; }
  __device__ const Pair& pair(int down, int across) const {
    return reinterpret_cast<const Pair*>(cells)[across * DOWN + down];
  }

  // Moves every cell eight columns to the left.
  __device__ void shift_left() {
#pragma unroll
    for (int i = 2 * DOWN; i < 2 * DOWN * ACROSS; ++i) cells[i - 2 * DOWN] = cells[i];
  }

  // Whether this lane's cells are all finite. Zero times an infinity or a NaN is NaN.
  __device__ bool is_finite() const {
    float zero = 0;
#pragma unroll
    for (int i = 0; i < 2 * DOWN * ACROSS; ++i) zero = fmaf(cells[i], 0, zero);
    return zero == 0;
  }

  // Calls `visit(offset, cell)` for this lane's cells of `row(down)`. Offsets count from `column(0)`, which
  // makes them constants that take no registers.
  template <class Visit>
  __device__ void for_each_in_row(int down, Visit visit) {
#pragma unroll
    for (int across = 0; across < ACROSS; ++across) {
      visit(8 * across, pair(down, across)[0]);
      visit(8 * across + 1, pair(down, across)[1]);
    }
  }
};
