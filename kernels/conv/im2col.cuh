// Fills the stages of implicit_gemm.cu with tiles of the weights and of the input's im2col matrix.
//
// A loader's `fetch` starts a step, and its `store` ends it once the block has multiplied an earlier one.
#pragma once

#include "common/mma.cuh"
#include "conv/tile.cuh"

static_assert(IM2COL == COPIED_CHANNELS || IM2COL == GATHERED_CHANNELS || IM2COL == GATHERED_TAPS);

// One step of K, for each pixel or for each channel. Rows are swizzled, so that eight
// neighbouring vectors cover each bank once, whether they lie along a row or down a column.
template <int ROWS>
class SharedTile {
 public:
  // In row `first + 8 * eights`. Every eighth row is swizzled alike, so a constant `eights` costs nothing.
  __device__ Vector& at(u32 first, u32 vector, int eights = 0) {
    const u32 swizzled = vector ^ first / (8 / STAGE_VECTORS) % STAGE_VECTORS;
    return (vectors[first] + swizzled)[eights * 8 * STAGE_VECTORS];
  }

 private:
  static_assert(STAGE_VECTORS == 4 || STAGE_VECTORS == 8);
  Vector vectors[ROWS][STAGE_VECTORS];
};

struct Stage {
  SharedTile<TILE_M> x;
  SharedTile<TILE_N> weights;
};

// An iterator over K, which moves STRIDE vectors at a time. Its digits carry, so a move divides nothing.
template <int STRIDE>
class KIterator {
 public:
  int digits[RANK + 1];  // a tap along each axis, and then an input, in vectors

  __device__ KIterator(const BlockTile& block, int offset) {
    to_digits(digits, block.first_vector + offset, block);
    to_digits(stride, STRIDE, block);
  }

  __device__ bool is_valid(const BlockTile& block) const { return digits[0] < block.extents[0]; }

  __device__ void advance(const BlockTile& block) {
    bool carries = false;
#pragma unroll
    for (int axis = RANK; axis >= 0; --axis) {
      digits[axis] += stride[axis] + carries;
      carries = axis > 0 && digits[axis] >= block.extents[axis];
      if (carries) digits[axis] -= block.extents[axis];
    }
  }

  // From the first tap to this one, in the input. It may wrap around past the end of K.
  __device__ int distance(int axis, const BlockTile& block) const {
    return u32(digits[axis]) * (axis == LAST ? VECTOR_TAPS : 1) * block.phases[axis].step;
  }

 private:
  int stride[RANK + 1];

  __device__ static void to_digits(int (&digits)[RANK + 1], u32 vectors, const BlockTile& block) {
#pragma unroll
    for (int axis = RANK; axis > 0; --axis) {
      const u32 extent = max(block.extents[axis], 1);
      digits[axis] = vectors % extent;
      vectors /= extent;
    }
    digits[0] = vectors;
  }
};

// The input of a block's group, with its changing sizes read.
struct Input {
  const T* data;
  i64 image_stride, channel_stride, strides[RANK];
  int lengths[RANK];
  Padding padding;

  __device__ Input(const ConvArguments& conv, const BlockTile& block) : padding(conv.zero_point) {
    image_stride = conv.x.strides[0];
    channel_stride = IM2COL == COPIED_CHANNELS ? 1 : i64(conv.x.strides[1]);
    data = conv.x.data + i64(block.group) * conv.inputs * channel_stride;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      strides[axis] = conv.x.strides[2 + axis];
      lengths[axis] = conv.window.axes[axis].input;
    }
  }

  // From a pixel's first tap to the vector that `k` has reached.
  template <int STRIDE>
  __device__ i64 offset(const KIterator<STRIDE>& k, const BlockTile& block) const {
    i64 offset = k.digits[RANK] * VECTOR_CHANNELS * channel_stride;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) offset += k.distance(axis, block) * strides[axis];
    return offset;
  }
};

// The window of one pixel.
struct Patch {
  const T* corner;  // its first tap, which may lie outside the input
  int origins[RANK];

  __device__ static Patch of(int row, const TileRows& rows, const Input& x) {
    Patch patch{x.data + rows.images[row] * x.image_stride};
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      patch.origins[axis] = rows.origins[axis][row];
      patch.corner += patch.origins[axis] * x.strides[axis];
    }
    // Hides the terms of the address, or the compiler would add them up again at each step.
    patch.corner = global_pointer<const T>(reinterpret_cast<i64>(patch.corner));
    return patch;
  }

  // Whether `k` has reached the input and not its padding, as far as the first AXES axes say.
  template <int AXES = RANK, int STRIDE>
  __device__ bool reads(const KIterator<STRIDE>& k, const BlockTile& block, const Input& x) const {
    bool is_inside = k.is_valid(block);
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      is_inside &= is_within(u32(origins[axis]) + k.distance(axis, block), x.lengths[axis]);
    }
    return is_inside;
  }
};

// In an asynchronous copy, a thread keeps to one column of a tile, and neighbouring threads lie along a row.
constexpr int COPIED_ROWS = THREADS / STAGE_VECTORS;
__device__ inline u32 copied_column() { return threadIdx.x % STAGE_VECTORS; }
__device__ inline u32 copied_row(int i) { return threadIdx.x / STAGE_VECTORS + i * COPIED_ROWS; }

template <int ROWS>
__device__ inline T* copy_target(SharedTile<ROWS>& tile, int i) {
  return tile.at(copied_row(0), copied_column(), i * COPIED_ROWS / 8).elements;
}

class WeightLoader {
 public:
  __device__ WeightLoader(const ConvArguments& conv, const BlockTile& block) : row_vectors(1) {
#pragma unroll
    for (int axis = 0; axis <= RANK; ++axis) row_vectors *= conv.k_extent(axis);
    first_row = conv.weights + i64(block.first_channel + copied_row(0)) * row_vectors;
  }

  __device__ void fetch(Stage& stage, const KIterator<STAGE_VECTORS>& k, const ConvArguments& conv,
                        const BlockTile& block) const {
    u32 vector = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const AxisPhase& phase = block.phases[axis];
      vector = (vector + phase.first_tap + k.digits[axis] * phase.period) * conv.k_extent(axis + 1);
    }
    const Vector* source = first_row + (vector + k.digits[RANK]);
    const int rows = k.is_valid(block) ? block.channels : 0;
#pragma unroll
    for (int i = 0; i < TILE_N / COPIED_ROWS; ++i, source += i64(COPIED_ROWS) * row_vectors) {
      copy_async(copy_target(stage.weights, i), source->elements, int(copied_row(i)) < rows ? 16 : 0);
    }
  }

 private:
  const Vector* first_row;
  u32 row_vectors;
};

// Loads a channels-last input by 16-byte cp.async. A copy of no bytes writes zeros.
class CopyingLoader {
 public:
  __device__ CopyingLoader(const ConvArguments& conv, const BlockTile& block, const TileRows& rows)
      : x(conv, block), weights(conv, block), k(block, copied_column()) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) patches[i] = Patch::of(copied_row(i), rows, x);
  }

  __device__ void fetch(Stage& stage, const ConvArguments& conv, const BlockTile& block) {
    const i64 offset = x.offset(k, block);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const bool is_inside = patches[i].reads(k, block, x);
      if (sizeof(T) == 1 && !is_inside) {
        *reinterpret_cast<uint4*>(copy_target(stage.x, i)) = x.padding.vector();
      } else {
        copy_async(copy_target(stage.x, i), patches[i].corner + offset, is_inside ? 16 : 0);
      }
    }
    weights.fetch(stage, k, conv, block);
    k.advance(block);
  }

  __device__ void store(Stage&) const {}

 private:
  static constexpr int ROWS = TILE_M / COPIED_ROWS;
  const Input x;
  const WeightLoader weights;
  KIterator<STAGE_VECTORS> k;
  Patch patches[ROWS];
};

// Loads any other input through registers, one pixel per thread. The lanes of a warp have neighbouring
// pixels, so their reads coalesce in NCHW or with few channels.
class GatheringLoader {
 public:
  __device__ GatheringLoader(const ConvArguments& conv, const BlockTile& block, const TileRows& rows)
      : x(conv, block),
        weights(conv, block),
        patch(Patch::of(row(), rows, x)),
        copying(block, copied_column()),
        gathering(block, column(0)) {}

  __device__ void fetch(Stage& stage, const ConvArguments& conv, const BlockTile& block) {
    weights.fetch(stage, copying, conv, block);
    copying.advance(block);
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      const T* source = patch.corner + x.offset(gathering, block);
      if constexpr (IM2COL == GATHERED_TAPS) {
        gather_taps(held[i], source, block, conv.window.axes[LAST]);
      } else {
        const int left = conv.inputs - gathering.digits[RANK] * VECTOR_K;
        const int count = patch.reads(gathering, block, x) ? left : 0;
#pragma unroll
        for (int j = 0; j < VECTOR_K; ++j, source += x.channel_stride) {
          held[i][j] = j < count ? *source : x.padding.element();
        }
      }
      gathering.advance(block);
    }
  }

  __device__ void store(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) stage.x.at(row(), column(i)) = held[i];
  }

 private:
  static constexpr int SHARERS = THREADS / TILE_M, COLUMNS = STAGE_VECTORS / SHARERS;  // of a row
  const Input x;
  const WeightLoader weights;
  const Patch patch;
  KIterator<STAGE_VECTORS> copying;
  KIterator<SHARERS> gathering;
  Vector held[COLUMNS];

  __device__ static u32 row() { return threadIdx.x % TILE_M; }
  __device__ static u32 column(int i) { return threadIdx.x / TILE_M + i * SHARERS; }

  __device__ void gather_taps(Vector& taps, const T* source, const BlockTile& block, const Axis& axis) const {
    const int left = axis.taps - gathering.digits[LAST] * VECTOR_K;
    const int count = patch.reads<LAST>(gathering, block, x) ? left : 0;
    const u32 first = u32(patch.origins[LAST]) + gathering.distance(LAST, block), step = axis.dilation;
    const i64 stride = step * x.strides[LAST];
#pragma unroll
    for (int k = 0; k < VECTOR_K; ++k, source += stride) {
      taps[k] = k < count && is_within(first + k * step, x.lengths[LAST]) ? *source : x.padding.element();
    }
  }
};

__device__ inline auto make_loader(const ConvArguments& conv, const BlockTile& block, const TileRows& rows) {
  if constexpr (IM2COL == COPIED_CHANNELS) {
    return CopyingLoader(conv, block, rows);
  } else {
    return GatheringLoader(conv, block, rows);
  }
}
