// Convolution as an implicit GEMM on the wgmma main loop, for a channels-last input in 16-byte vectors.
//
// The im2col matrix comes straight from the input: by TMA's im2col mode, or else by 16-byte cp.async,
// where a copy of no bytes makes the padding. Every size is an argument, so layers share their kernels.
//
// Constants: RANK, TRANSPOSED, and those of wgmma_mainloop.cuh.
#include "conv/wgmma_tiles.cuh"
#include "gemm/wgmma_dense.cuh"
#include "gemm/wgmma_mainloop.cuh"

class TmaIm2colLoader {
 public:
  using Argument = TensorMap;

  __device__ TmaIm2colLoader(const TensorMap& x, const Conv::Tile& tile)
      : x(x), tile(tile), first_channel(tile.group * tile.conv.inputs), stages(in_register(tile.stages)) {
    image = tile.find_window(origins, 0);
  }

  __device__ void load(Panel<TILE_M>* target, const Conv::TapCursor& k, Mbarrier& full) const {
    u16 offsets[RANK];
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) offsets[axis] = k.taps[axis] * tile.phases[axis].step;
    const int channel = SPLITS_K && k.stage >= stages ? -STAGE_K : first_channel + k.channel();
#pragma unroll
    for (int i = 0; i < PANELS; ++i) {
      copy_im2col(target + i, x, full, channel + i * PANEL_K, origins, image, offsets);
    }
  }

 private:
  const TensorMap& x;
  const Conv::Tile& tile;
  const int first_channel, stages;
  int origins[RANK], image;
};

class CpAsyncIm2colLoader {
 public:
  using Argument = Strided<const T, 2 + RANK>;

  __device__ CpAsyncIm2colLoader(const Argument& x, const Conv::Tile& tile) : tile(tile) {
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      lengths[axis] = tile.conv.window.axes[axis].input;
      strides[axis] = x.strides[2 + axis];
    }
    // Eight threads have the same rows, so they share out the divisions.
#pragma unroll
    for (int first = 0; first < ROWS; first += PANEL_VECTORS) {
      const Patch own = patch_of(x, first_copied_row() + (first + copied_vector()) * COPIED_ROWS);
#pragma unroll
      for (int i = 0; i < PANEL_VECTORS && first + i < ROWS; ++i) patches[first + i] = own.of_lane(i);
    }
  }

  __device__ void load(Panel<TILE_M>* target, const Conv::Cursor& k, Mbarrier& /*full*/) const {
    const u32 vector = k.stage * PANEL_VECTORS + copied_vector();
    u32 rest = vector, distances[RANK];  // from a patch's first tap
    const u32 channel = take_digit(rest, tile.conv.tap_vectors()) * VECTOR_K;
    i64 offset = channel;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      const AxisPhase& phase = tile.phases[axis];
      distances[axis] = (axis ? take_digit(rest, max(phase.taps, 1)) : rest) * phase.step;
      offset += int(distances[axis]) * strides[axis];
    }
    const bool is_in_k = vector < tile.k_vectors && (PACKS_TAPS || channel < tile.conv.inputs);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      bool exists = is_in_k;
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) {
        exists &= is_within(patches[i].origins[axis] + distances[axis], lengths[axis]);
      }
      copy_row(*target, i, global_pointer<const Vector>(patches[i].corner + offset * sizeof(T)), exists);
    }
  }

 private:
  static constexpr int ROWS = TILE_M / COPIED_ROWS;

  // The window of one output pixel.
  struct Patch {
    i64 corner;  // the address of its first tap, which may lie outside the input
    int origins[RANK];

    __device__ Patch of_lane(int lane) const {
      Patch patch{__shfl_sync(ALL_LANES, corner, lane, PANEL_VECTORS)};
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) {
        patch.origins[axis] = __shfl_sync(ALL_LANES, origins[axis], lane, PANEL_VECTORS);
      }
      return patch;
    }
  };

  const Conv::Tile& tile;
  int lengths[RANK];
  i64 strides[RANK];
  Patch patches[ROWS];

  // A row past the last repeats that.
  __device__ Patch patch_of(const Argument& x, int row) const {
    Patch patch;
    i64 offset = tile.find_window(patch.origins, min(row, tile.rows - 1)) * x.strides[0];
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) offset += patch.origins[axis] * strides[axis];
    patch.corner = x.data.address + (offset + i64(tile.group) * tile.conv.inputs) * sizeof(T);
    return patch;
  }
};

using InputLoader = Conditional<GATHERS, CpAsyncIm2colLoader, TmaIm2colLoader>;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wgmma_conv(const __grid_constant__ InputLoader::Argument x, const __grid_constant__ WeightMaps weights,
               const Conv conv, const Chain epilogue, const TileSplitK split_k, const u32 is_reversed,
               const Check stalled) {
  run_tiles<InputLoader>(x, weights, conv, epilogue, split_k, is_reversed, stalled);
}
