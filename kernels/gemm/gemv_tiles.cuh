// The GEMV kernels' tile scheduler: which output columns a block owns, and how its sums reach the epilogue.
//
// Constants: MATRICES, and those of the headers. The header of the weights' format comes first.
#pragma once

#include "gemm/gemv_accumulators.cuh"
#include "gemm/split_k.cuh"

constexpr int TILE_COLUMNS = TILE / MATRICES;
constexpr int TILE_RESULTS = ROWS * TILE_COLUMNS;

// One result's sum for each matrix.
using Totals = Pack<float, MATRICES>;

struct AllWeights {
  WeightsArgument of_matrix[MATRICES];
};

// The tiles of one of `blocks` blocks. The first blocks take those that are left over.
struct BlockTiles {
  i64 columns, first_column;
  u32 count;

  __device__ BlockTiles(i64 columns, u32 block, u32 blocks) : columns(columns) {
    const u32 all_tiles = ceil_div<u64>(columns, TILE_COLUMNS);
    const u32 fewest = all_tiles / blocks, left_over = all_tiles % blocks;
    first_column = i64(block * fewest + min(block, left_over)) * TILE_COLUMNS;
    count = fewest + (block < left_over);
  }

  // A column of a tile's first or second strip. One that is past the last repeats that.
  __device__ i64 column(u32 tile, u32 strip, u32 column_in_strip) const {
    return min(first_column + (tile * TILE_COLUMNS + strip * (TILE_COLUMNS - STRIP) + column_in_strip),
               columns - 1);
  }

  // Calls `epilogue(row, column, totals)` for each result, of which `of_block(result)` has this block's sums.
  template <class Split, class Sums, class Epilogue>
  __device__ void store(int rows, const Split& split, Sums of_block, Epilogue epilogue) const {
    const auto store_one = [&](u32 result, const Totals& totals) {
      const int row = row_of(result);
      const i64 column = first_column + result / STRIP_RESULTS * STRIP + result % STRIP;
      if (row < rows && column < columns) epilogue(row, column, totals);
    };
    split.template reduce<MATRICES>(count * TILE_RESULTS, TILE_RESULTS, of_block, store_one);
  }
};
