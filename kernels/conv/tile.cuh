// The tile of the implicit GEMM that a thread block owns. M is the output pixels of the whole batch, N the
// output channels of a group, and K the filter taps times the input channels of a group.
//
// K is counted in vectors of 16 bytes. A vector holds neighbouring input channels at one
// tap, or else, for a layer with very few channels, neighbouring taps of one channel.
//
// Constants: T, Result, RANK, TRANSPOSED, IM2COL with its values, TILE_M, TILE_N, STAGE_VECTORS, VECTOR_K.
#pragma once

#include "conv/phase.cuh"

using Vector = Pack<T, VECTOR_K>;
static_assert(sizeof(Vector) == 16);

constexpr int VECTOR_CHANNELS = IM2COL == GATHERED_TAPS ? 1 : VECTOR_K;
constexpr int VECTOR_TAPS = VECTOR_K / VECTOR_CHANNELS;
static_assert(!TRANSPOSED || VECTOR_TAPS == 1, "neighbouring taps are in different phases");

struct ConvArguments {
  Strided<const T, 2 + RANK> x;
  Ptr<const Vector> weights;  // [groups, outputs, taps..., inputs], with the last two counted in vectors
  Ptr<const Result> bias;
  Window window;
  Size images;
  Fixed groups, outputs, inputs;  // the last two are those of one group
  Ptr<const T> zero_point;

  // The extents of K: the taps along each axis, and then the inputs.
  __device__ int k_extent(int axis) const {
    if (axis == RANK) return ceil_div<u32>(inputs, VECTOR_CHANNELS);
    return ceil_div<u32>(window.axes[axis].taps, axis == LAST ? VECTOR_TAPS : 1);
  }
};

// The grid's x picks a phase, a group and a tile of its outputs. Its z picks a split of K.
struct BlockTile {
  AxisPhase phases[RANK];
  int counts[RANK], extents[RANK + 1];  // of the phase's output, and of its K
  i64 pixels;                           // of the phase, over the whole batch
  int group, first_channel, channels;
  int first_vector, vectors;

  __device__ explicit BlockTile(const ConvArguments& conv) {
    u32 rest = blockIdx.x;
    const auto take = [&](u32 extent) {
      const u32 digit = rest % extent;
      rest /= extent;
      return digit;
    };
    const int first_output = take(ceil_div<u32>(conv.outputs, TILE_N)) * TILE_N;
    group = take(conv.groups);
    first_channel = group * conv.outputs + first_output;
    channels = min(conv.outputs - first_output, TILE_N);
    pixels = conv.images;
    int k = extents[RANK] = conv.k_extent(RANK);
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      const Axis& along = conv.window.axes[axis];
      phases[axis] = AxisPhase::of(along, take(phases_of(along)));
      pixels *= counts[axis] = count_of(along);
      k *= extents[axis] = TRANSPOSED ? phases[axis].taps : conv.k_extent(axis);
    }
    if (rest > 0) pixels = 0;  // the grid has room for more phases than this run has
    const int share = ceil_div<u32>(ceil_div<u32>(k, STAGE_VECTORS), gridDim.z) * STAGE_VECTORS;
    first_vector = blockIdx.z * share;
    vectors = max(min(share, k - first_vector), 0);
  }
};

// The pixels of one tile. Each takes divisions, so one thread works it out, and shared memory keeps it.
struct TileRows {
  i64 images[TILE_M];
  i64 places[TILE_M];         // in the flattened output plane, or -1 for a row of the tile that is no pixel
  int origins[RANK][TILE_M];  // where the first tap lies in the input

  __device__ void locate_pixel(int row, i64 index, const BlockTile& block, const Window& window) {
    bool exists = index < block.pixels;
    i64 place = 0, stride = 1;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      const AxisPhase& phase = block.phases[axis];
      const int along = divmod(index, block.counts[axis]), length = window.axes[axis].output;
      const int position = TRANSPOSED ? phase.index + along * window.axes[axis].stride : along;
      origins[axis][row] = phase.origin + along * phase.stride;
      exists &= position < length;
      place += position * stride;
      stride *= length;
    }
    images[row] = index;
    places[row] = exists ? place : -1;
    if (!exists) origins[0][row] = TRANSPOSED ? -1 : int(window.axes[0].input);  // so every tap is padding
  }
};
