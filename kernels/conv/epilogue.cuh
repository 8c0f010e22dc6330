// The epilogue of implicit_gemm.cu: turns a tile's accumulators into outputs in global memory.
//
// The sums get their bias, and pass through shared memory as `Result`. A thread then holds THREAD_CHANNELS
// channels of one pixel at a time, and runs the epilogue on them, indexed by [images, pixels, channels].
#pragma once

#include "conv/accumulators.cuh"

constexpr int WIDTH = 16 / sizeof(Result), ROW_VECTORS = TILE_N / WIDTH;
constexpr int ROW_THREADS = TILE_N / THREAD_CHANNELS;

using Results = Pack<Result, WIDTH>;

// The biases of a warp's channels, two to a lane. They are read before the main loop, which hides the wait.
class Biases {
 public:
  __device__ Biases(const Result* bias, const BlockTile& block) {
    const int first = Accumulators::warp_channel() + 2 * Accumulators::lane();
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      own[k] = bias && first + k < block.channels ? bias[block.first_channel + first + k] : Result{};
    }
  }

  // That of channel `Accumulators::channel(j) + k`.
  __device__ auto at(int j, int k) const {
    return __shfl_sync(ALL_LANES, widen(own[k]), Accumulators::lane() % 4 + 4 * j);
  }

 private:
  Result own[2];
};

class ResultTile {
 public:
  __device__ void fill(const Accumulators& tile, const Biases& biases) {
    using Pair = Pack<Result, 2>;
#pragma unroll
    for (int j = 0; j < Accumulators::FRAGMENTS_N; ++j) {
      const auto even = biases.at(j, 0), odd = biases.at(j, 1);
      const u32 channel = Accumulators::channel(j);
      Result* first = at(Accumulators::pixel(0), channel).elements + channel % WIDTH;
#pragma unroll
      for (int i = 0; i < Accumulators::FRAGMENTS_M; ++i) {
        const Accumulator* sums = tile.sums[i][j];
        *reinterpret_cast<Pair*>(first + 8 * i * TILE_N) =
            Pair{narrow<Result>(sums[0] + even), narrow<Result>(sums[1] + odd)};
      }
    }
  }

  // The vector that holds a channel. Rows are swizzled to avoid bank conflicts, every eighth row alike.
  __device__ Results& at(u32 row, u32 channel) {
    const u32 part = channel % THREAD_CHANNELS / WIDTH;  // each thread's second vector is in the second half
    const u32 vector = (channel / THREAD_CHANNELS ^ part) + part * ROW_THREADS;
    return vectors[row][vector ^ (ROW_VECTORS < 8 ? row / 2 % 4 : row % 4 * 2 + row / 4 % 2)];
  }

 private:
  Results vectors[TILE_M][ROW_VECTORS];
};

// One vector of channels at several pixels, as a `Position`, for operands that lie in whole vectors.
// A chain then has all their loads in flight at once, and reads an operand that has only channels once.
template <int AXES, int ELEMENTS>
struct Positions {
  static constexpr int ROWS = ELEMENTS / THREAD_CHANNELS, count = ELEMENTS;
  i64 images[ROWS], places[ROWS], channel;

  template <class Type, int OWN_AXES>
  __device__ Pack<Type, ELEMENTS> load(const Strided<const Type, OWN_AXES>& operand) const {
    Pack<Type, ELEMENTS> all;
    each_row(operand, [&](int row, const Type* address) {
      const auto vector = *reinterpret_cast<const Pack<Type, THREAD_CHANNELS>*>(address);
#pragma unroll
      for (int i = 0; i < THREAD_CHANNELS; ++i) all[row * THREAD_CHANNELS + i] = vector[i];
    });
    return all;
  }

  template <class Type>
  __device__ void store(const Strided<Type, AXES>& operand, const Pack<Type, ELEMENTS>& all) const {
    each_row(operand, [&](int row, Type* address) {
      Pack<Type, THREAD_CHANNELS> vector;
#pragma unroll
      for (int i = 0; i < THREAD_CHANNELS; ++i) vector[i] = all[row * THREAD_CHANNELS + i];
      *reinterpret_cast<Pack<Type, THREAD_CHANNELS>*>(address) = vector;
    });
  }

  template <class Type, int OWN_AXES, class Visit>
  __device__ void each_row(const Strided<Type, OWN_AXES>& operand, Visit visit) const {
    Type* first = operand.data + channel;
    i64 image_stride = 0, pixel_stride = 0;
    if constexpr (OWN_AXES == AXES) image_stride = operand.strides[0], pixel_stride = operand.strides[1];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      visit(row, first + images[row] * image_stride + places[row] * pixel_stride);
    }
  }
};

__device__ inline void run_vectorized(ResultTile& tile, const TileRows& rows, const BlockTile& block,
                                      const Chain& epilogue) {
  // The size of a chain tells how many operands it has, and so how many rows of them fit in registers.
  constexpr int MOST_AT_ONCE = sizeof(Chain) <= 6 * sizeof(Strided<T, 3>) ? 4 * WIDTH / THREAD_CHANNELS : 1;
  constexpr int APART = THREADS / ROW_THREADS;
  constexpr int AT_ONCE = TILE_M / APART < MOST_AT_ONCE ? TILE_M / APART : MOST_AT_ONCE;
  const int channel = threadIdx.x % ROW_THREADS * THREAD_CHANNELS;
  if (channel >= block.channels) return;
#pragma unroll 1
  for (int first = threadIdx.x / ROW_THREADS; first < TILE_M; first += AT_ONCE * APART) {
    int stand_in = -1;  // is done again in place of each row that is no pixel
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (rows.places[first + i * APART] >= 0) stand_in = first + i * APART;
    }
    if (stand_in < 0) continue;
    Positions<3, AT_ONCE * THREAD_CHANNELS> at;
    Result sums[AT_ONCE * THREAD_CHANNELS];
    at.channel = block.first_channel + channel;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int row = rows.places[first + i * APART] >= 0 ? first + i * APART : stand_in;
      at.images[i] = rows.images[row];
      at.places[i] = rows.places[row];
#pragma unroll
      for (int part = 0; part < THREAD_CHANNELS; part += WIDTH) {
        const Results vector = tile.at(row, channel + part);
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) sums[i * THREAD_CHANNELS + part + k] = vector[k];
      }
    }
    epilogue.run(at, sums);
  }
}

__device__ inline void run_strided(ResultTile& tile, const TileRows& rows, const BlockTile& block,
                                   const Chain& epilogue, bool is_planar) {
#pragma unroll 1
  for (u32 index = threadIdx.x; index < TILE_M * ROW_VECTORS; index += THREADS) {
    const int row = is_planar ? index % TILE_M : index / ROW_VECTORS;
    const int channel = (is_planar ? index / TILE_M : index % ROW_VECTORS) * WIDTH;
    if (rows.places[row] < 0 || channel >= block.channels) continue;
    const Results sums = tile.at(row, channel);
    const int first = block.first_channel + channel, count = min(block.channels - channel, WIDTH);
    epilogue.run(Position<3, WIDTH>{{rows.images[row], rows.places[row], first}, count}, sums.elements);
  }
}
