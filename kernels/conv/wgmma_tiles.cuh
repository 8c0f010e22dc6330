// A convolution as an `Operation` of the wgmma main loop.
//
// The rows of the GEMM are the output pixels of the whole batch, and its K is the taps times a group's input
// channels. Each group, and each phase of a transposed convolution, has column tiles of its own.
#pragma once

#include "conv/phase.cuh"
#include "gemm/wgmma_tiles.cuh"

// Whether a stage may hold several taps. Otherwise each tap's channels are filled to whole stages.
constexpr bool PACKS_TAPS = GATHERS && !TRANSPOSED;
constexpr int STAGE_VECTORS = PANELS * PANEL_VECTORS;
static_assert(PANELS == 1 || !GATHERS);

// Returns `number % base`, and divides `number` by `base`.
__device__ inline u32 take_digit(u32& number, u32 base) {
  const u32 digit = number % base;
  number /= base;
  return digit;
}

struct Conv {
  Ptr<const Result> biases;
  Window window;
  Size images;
  Fixed groups, outputs, inputs;  // the last two are those of one group
  Fixed weights_are_constant;

  // Of the longest phase.
  __device__ int rows() const {
    int pixels = i64(images);
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) pixels *= count_of(window.axes[axis]);
    return pixels;
  }

  __device__ int column_tiles() const {
    int tiles = groups * ceil_div<u32>(outputs, TILE_N);
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) tiles *= phases_of(window.axes[axis]);
    return tiles;
  }

  __device__ bool has_constant_weights() const { return weights_are_constant; }

  // The 16-byte vectors of K that one filter tap takes.
  __device__ u32 tap_vectors() const {
    return PACKS_TAPS ? u32(inputs) / VECTOR_K : ceil_div<u32>(inputs, STAGE_K) * STAGE_VECTORS;
  }

  struct Tile;
  class TapCursor;
  using Cursor = Conditional<PACKS_TAPS, FlatCursor, TapCursor>;
};

struct Conv::Tile : TileExtent {
  static constexpr int AXES = 3;  // the chain's are [images, pixels, channels]
  static constexpr bool HAS_BIAS = true;

  const Conv& conv;
  AxisPhase phases[RANK];
  u32 counts[RANK], plane = 1;  // the phase's outputs along each axis, and in an image
  u32 group, k_vectors;

  __device__ Tile(const Conv& conv, int row, u32 column_tile) : conv(conv), k_vectors(conv.tap_vectors()) {
    const bool is_plain = !TRANSPOSED && conv.groups == 1;
    const u32 within = is_plain ? column_tile : take_digit(column_tile, ceil_div<u32>(conv.outputs, TILE_N));
    group = is_plain ? 0 : TRANSPOSED ? take_digit(column_tile, conv.groups) : column_tile;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      const Axis& along = conv.window.axes[axis];
      phases[axis] = AxisPhase::of(along, take_digit(column_tile, phases_of(along)));
      counts[axis] = ceil_div<u32>(along.output - phases[axis].index, TRANSPOSED ? along.stride : 1);
      plane *= counts[axis];
      k_vectors *= phases[axis].taps;
    }
    first_row = row;
    rows = min(int(conv.images * plane) - first_row, TILE_M);  // none at all, in a short phase
    first_column = group * conv.outputs + within * TILE_N;
    columns = min(conv.outputs - int(within * TILE_N), TILE_N);
    stages = ceil_div<u32>(k_vectors, STAGE_VECTORS);
  }

  // Writes where a row's window starts in the input, and returns the row's image.
  __device__ u32 find_window(int (&origins)[RANK], int row) const {
    u32 rest = first_row + row;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      origins[axis] = phases[axis].origin + take_digit(rest, counts[axis]) * phases[axis].stride;
    }
    return rest;
  }

  __device__ void locate(i64 (&coordinates)[AXES], int row, int column) const {
    u32 rest = first_row + row;
    i64 pixel = 0;
    if constexpr (HAS_EVEN_ROWS) {  // the images follow each other, and count as one
      pixel = rest, rest = 0;
    } else if constexpr (TRANSPOSED) {
      i64 stride = 1;
#pragma unroll
      for (int axis = LAST; axis >= 0; --axis) {
        const Axis& along = conv.window.axes[axis];
        pixel += (phases[axis].index + take_digit(rest, counts[axis]) * along.stride) * stride;
        stride *= along.output;
      }
    } else {
      pixel = take_digit(rest, plane);
    }
    coordinates[0] = rest;
    coordinates[1] = pixel;
    coordinates[2] = u32(first_column + column);
  }

  __device__ Result bias(int column) const {
    const Result* const biases = conv.biases;
    return biases && column < columns ? biases[first_column + column] : Result{};
  }
};

// An iterator over K, for a layout in which each filter tap has whole stages.
class Conv::TapCursor {
 public:
  int stage;
  int taps[RANK] = {};  // of the phase

  __device__ TapCursor(const Tile& tile, int stage) : stage(stage), tile(tile) {
    const u32 tap_stages = tile.conv.tap_vectors() / STAGE_VECTORS;
    if (stage >= tile.stages) {  // past the end, where all is zero
      first_channel = tap_stages * STAGE_K;
    } else if (stage > 0) {
      u32 rest = stage;
      first_channel = take_digit(rest, tap_stages) * STAGE_K;
#pragma unroll
      for (int axis = LAST; axis >= 0; --axis) taps[axis] = take_digit(rest, tile.phases[axis].taps);
    }
  }

  __device__ void advance() {
    ++stage;
    if ((first_channel += STAGE_K) < tile.conv.inputs) return;
    first_channel = 0;
    bool carries = true;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) {
      taps[axis] += carries;
      carries = taps[axis] == tile.phases[axis].taps;
      if (carries) taps[axis] = 0;
    }
  }

  __device__ int channel() const { return first_channel; }

  // Among all the weights' taps.
  __device__ int tap() const {
    int index = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const AxisPhase& phase = tile.phases[axis];
      index = index * tile.conv.window.axes[axis].taps + phase.first_tap + taps[axis] * phase.period;
    }
    return index;
  }

 private:
  const Tile& tile;
  int first_channel = 0;
};
