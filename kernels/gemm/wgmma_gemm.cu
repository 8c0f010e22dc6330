// Hopper's GEMM, `epilogue(x @ weights)` for more than eight rows: persistent and warp-specialised, with TMA
// loads and wgmma. This file has its tiles and loaders, and wgmma_mainloop.cuh the pipeline.
//
// The rows of x are whole 16-byte vectors. Their number is read at run time, so one launch serves any.
//
// Constants: K, and those of wgmma_mainloop.cuh.
#include "gemm/wgmma_mainloop.cuh"

struct Gemm {
  Size all_rows;
  Value<int> all_columns;  // of one matrix

  __device__ int rows() const { return i64(all_rows); }
  __device__ int column_tiles() const { return ceil_div<u32>(all_columns.value, TILE_COLUMNS); }
  __device__ static bool has_constant_weights() { return true; }

  struct Tile : TileExtent {
    static constexpr int AXES = 2;
    static constexpr bool HAS_BIAS = false;  // it is one of the chain's operands

    __device__ Tile(const Gemm& gemm, int row, int column_tile) {
      first_row = row;
      rows = min(gemm.rows() - first_row, TILE_M);
      first_column = column_tile * TILE_COLUMNS;
      columns = min(gemm.all_columns.value - first_column, TILE_COLUMNS);
      stages = ceil_div(K, STAGE_K);
    }

    __device__ void locate(i64 (&coordinates)[AXES], int row, int column) const {
      coordinates[0] = u32(first_row + row);
      coordinates[1] = u32(first_column + column);
    }
  };

  using Cursor = FlatCursor;
};

class TmaRowLoader {
 public:
  using Argument = TensorMap;

  __device__ TmaRowLoader(const TensorMap& x, const TileExtent& tile) : x(x), first_row(tile.first_row) {}

  __device__ void load(Panel<TILE_M>* target, const FlatCursor& k, Mbarrier& full) const {
#pragma unroll
    for (int i = 0; i < PANELS; ++i) copy_box(target + i, x, full, k.channel() + i * PANEL_K, first_row);
  }

 private:
  const TensorMap& x;
  const int first_row;
};

class CpAsyncRowLoader {
 public:
  using Argument = Ptr<const Vector>;

  __device__ CpAsyncRowLoader(const Argument& x, const TileExtent& tile)
      : source(x + i64(tile.first_row + first_copied_row()) * K_VECTORS + copied_vector()),
        rows_left(tile.rows - first_copied_row()) {}

  __device__ void load(Panel<TILE_M>* target, const FlatCursor& k, Mbarrier& /*full*/) const {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int first = (k.stage * PANELS + panel) * PANEL_VECTORS;
      const int rows = first + copied_vector() < K_VECTORS ? rows_left : 0;
#pragma unroll
      for (int i = 0; i < TILE_M / COPIED_ROWS; ++i) {
        copy_row(target[panel], i, source + first + i * COPIED_ROWS * K_VECTORS, i * COPIED_ROWS < rows);
      }
    }
  }

 private:
  static constexpr int K_VECTORS = ceil_div(K, VECTOR_K);
  const Vector* const source;
  const int rows_left;
};

using InputLoader = Conditional<GATHERS, CpAsyncRowLoader, TmaRowLoader>;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wgmma_gemm(const __grid_constant__ InputLoader::Argument x, const __grid_constant__ WeightMaps weights,
               const Gemm gemm, const Chain epilogue, const TileSplitK split_k, const u32 is_reversed,
               const Check stalled) {
  run_tiles<InputLoader>(x, weights, gemm, epilogue, split_k, is_reversed, stalled);
}
