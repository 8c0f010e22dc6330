// The wgmma main loop's tile shapes, swizzled shared-memory panels and persistent tile scheduler.
//
// A tile is TILE_M rows of activations by TILE_N columns of weights. The weights are wgmma's A operand, in
// fragments of 64 columns, and the activations are its B. So quantized weights can come from registers, and a
// tile can have any multiple of 16 rows. With two matrices of weights, each fills half of every fragment.
//
// Constants: T, MATRICES, TILE_M, TILE_N, FRAGMENT_N, PANELS, PANEL_K, CONSUMERS (warpgroups), TEAM (those
// that share a tile), PING_PONG, SLICE_BYTES (of K, in one wgmma), USED_SLICES, GATHERS (cp.async loads the
// activations, not TMA), SPLITS_K, SPLITS_TF32, KEEPS_WEIGHTS.
#pragma once

#include "common/wgmma.cuh"
#include "common/tensor_map.cuh"

constexpr int FRAGMENTS = TILE_N / TEAM / FRAGMENT_N;  // of one consumer
constexpr int TILE_COLUMNS = TILE_N / MATRICES, FRAGMENT_COLUMNS = FRAGMENT_N / MATRICES;  // of the result

using Vector = uint4;
constexpr int VECTOR_K = sizeof(Vector) / sizeof(T);
constexpr int PANEL_VECTORS = SWIZZLE_BYTES / sizeof(Vector);
constexpr int STAGE_K = PANELS * PANEL_K;
static_assert(PANEL_K == PANEL_VECTORS * VECTOR_K);
constexpr int SLICES = SWIZZLE_BYTES / SLICE_BYTES;
static_assert(USED_SLICES <= SLICES);  // after those, a panel has only zeros

using Sums = float[FRAGMENTS][TILE_M / 2];

__device__ inline u32 thread_in_warpgroup() { return threadIdx.x % WARPGROUP; }

// The first of a consumer's fragments in its tile.
__device__ inline int first_fragment(int consumer) { return consumer % TEAM * FRAGMENTS; }

// Rows of 128 bytes, swizzled.
template <int ROWS>
struct alignas(SWIZZLE_PERIOD) Panel {
  char bytes[ROWS * SWIZZLE_BYTES];

  __device__ Vector& at(u32 row, u32 vector) {
    return *reinterpret_cast<Vector*>(bytes + swizzled(row, vector));
  }
};

// With GATHERS, a producer thread copies the same vector of every 16th row of a panel.
constexpr int COPIED_ROWS = WARPGROUP / PANEL_VECTORS;
__device__ inline u32 copied_vector() { return thread_in_warpgroup() % PANEL_VECTORS; }
__device__ inline u32 first_copied_row() { return thread_in_warpgroup() / PANEL_VECTORS; }

// Starts this thread's copy `i` into a panel. Where the source does not exist, it writes zeros.
template <int ROWS>
__device__ inline void copy_row(Panel<ROWS>& panel, int i, const Vector* source, bool exists) {
  const u32 target = shared_address(&panel.at(first_copied_row(), copied_vector()));
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
               :
               : "r"(target + i * COPIED_ROWS * SWIZZLE_BYTES), "l"(source), "r"(u32(exists))
               : "memory");
}

struct WeightMaps {
  TensorMap of_matrix[MATRICES];
};

// The part of the result that a tile holds. An operation derives its own tile from this.
struct TileExtent {
  int first_row, rows;
  int first_column, columns;
  int stages;  // that cover K
};

// An iterator over the stages of a K that is one run of channels.
struct FlatCursor {
  int stage;

  __device__ FlatCursor(const TileExtent&, int stage) : stage(stage) {}

  __device__ void advance() { ++stage; }
  __device__ int channel() const { return stage * STAGE_K; }
  __device__ int tap() const { return 0; }
};

// A unit of work is one split of one tile's K. Blocks take units in turn, and tiles are numbered down and
// then across bands of rows. So the tiles in flight form a rough square, whose operands stay in L2.
// Every other kernel goes in reverse, and so starts on the rows that the one before it has left in L2.
class TileSchedule {
 public:
  const u32 row_tiles, column_tiles, splits;
  const bool is_reversed;

  struct Unit {
    u32 tile, split;
    int first_row, column_tile;
  };

  __device__ TileSchedule(u32 rows, u32 column_tiles, u32 least_splits, u32 most_splits, bool is_reversed)
      : row_tiles(ceil_div<u32>(rows, TILE_M)),
        column_tiles(column_tiles),
        splits(!SPLITS_K
                   ? 1
                   : max(least_splits, min(gridDim.x / max(row_tiles * column_tiles, 1u), most_splits))),
        is_reversed(is_reversed) {}

  __device__ u32 units() const { return row_tiles * column_tiles * splits; }

  __device__ Unit operator[](u32 index) const {
    if (is_reversed) index = units() - 1 - index;
    const u32 tile = index / splits, band_tiles = BAND * column_tiles;
    const u32 band = tile / band_tiles, within = tile % band_tiles;
    const u32 height = min(row_tiles - band * BAND, BAND);
    return {tile, index - tile * splits, int(band * BAND + within % height) * TILE_M, int(within / height)};
  }

  // The first stage of a split. Each has at least one, if need be past the end of K.
  __device__ int first_stage(const TileExtent& tile, u32 split) const {
    return max(u32(tile.stages), splits) * split / splits;
  }

 private:
  static constexpr u32 BAND = KEEPS_WEIGHTS ? 1 : TILE_M > TILE_N ? 8 : 16;  // row tiles
};
