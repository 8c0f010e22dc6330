// FlashAttention's two GEMMs for one warp, S = QK^T and O += PV, from tiles in shared memory.
//
// Each has a form for tensor cores and one for CUDA cores, for float32 and for bfloat16 on sm_75.
// Both keep their sums in the layout of a tensor-core accumulator, so the code around them is the same.
//
// Constants: USES_TF32, which puts float32 on tensor cores too. It is rounded, unless SPLITS_TF32 makes that
// 3xTF32. Then a sum that is not finite may be wrong, and the caller must compute it again on CUDA cores.
#pragma once

#include "attention/fragment.cuh"
#include "attention/tiles.cuh"

constexpr bool USES_TENSOR_CORES = has_tensor_cores<T> || USES_TF32,
               ROUNDS_TO_TF32 = USES_TF32 && !SPLITS_TF32;
constexpr int MMA_K = 2 * CHUNK_OF<T>;  // of one instruction

// The line and offset that this lane passes to ldmatrix, within 16 lines of two chunks, in either order.
struct LdmatrixLane {
  int line, offset;
  __device__ static LdmatrixLane down_then_across() {
    return {int(threadIdx.x % 16), int(threadIdx.x / 16 % 2) * CHUNK_OF<T>};
  }
  __device__ static LdmatrixLane across_then_down() {
    return {int(threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8), int(threadIdx.x / 8 % 2) * CHUNK_OF<T>};
  }
};

__device__ inline void load_operand(u32 (&matrices)[4], const T* line) {
  load_matrices(matrices, line);
  if constexpr (ROUNDS_TO_TF32) round_to_tf32(matrices);
}

// A warp's ROWS rows of a tile of queries. If it HOLDS them, the tensor cores take them from registers.
template <int ROWS, int TILE_ROWS, bool HOLDS = false>
class WarpQueries {
 public:
  static constexpr int FRAGMENTS = ceil_div(ROWS, 16);

  __device__ WarpQueries(const RowTile<TILE_ROWS>& tile, int first_row) : tile(tile), first_row(first_row) {
    if constexpr (HOLDS) {
#pragma unroll
      for (int step = 0; step < PADDED_DIM / MMA_K; ++step) load(held[step], step * MMA_K);
    }
  }

  __device__ const T& at(int row, int channel) const { return tile.at(first_row + row, channel); }

  // The A operands for one step.
  __device__ void fragments(u32 (&left)[FRAGMENTS][4], int channel) const {
    if constexpr (HOLDS) {
      memcpy(left, held[channel / MMA_K], sizeof left);
    } else {
      load(left, channel);
    }
  }

 private:
  __device__ void load(u32 (&left)[FRAGMENTS][4], int channel) const {
    const LdmatrixLane a = LdmatrixLane::down_then_across();
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) load_operand(left[i], &at(16 * i + a.line, channel + a.offset));
  }

  const RowTile<TILE_ROWS>& tile;
  const int first_row;
  u32 held[HOLDS ? PADDED_DIM / MMA_K : 1][FRAGMENTS][4];
};

// Rounding the probabilities to half precision can move a result by a unit in its last place. With narrow
// heads the tensor cores wait for the exponentials, so they have time for a second PV with what was rounded
// away.
constexpr bool ADDS_REMAINDERS = !HAS_CACHE && HEAD_DIM <= 32;

template <bool ON_TENSOR_CORES>
struct WarpGemmsOn;

// In 3xTF32 no step waits for another. Unrolled, the compiler would start more than it has registers for.
template <>
struct WarpGemmsOn<true> {
  // scores += queries keys[first_key...]'
  template <int ROWS, int KEYS, class Queries>
  __device__ static void qk(Fragment<ROWS, KEYS>& scores, const Queries& queries, const KeyTile& keys,
                            int first_key) {
    const LdmatrixLane b = LdmatrixLane::across_then_down();
#pragma unroll(SPLITS_TF32 ? 2 : PADDED_DIM / MMA_K)
    for (int channel = 0; channel < PADDED_DIM; channel += MMA_K) {
      u32 left[ROWS / 16][4];
      queries.fragments(left, channel);
#pragma unroll
      for (int key = 0; key < KEYS; key += 16) {
        u32 right[4];
        load_operand(right, &keys.at(first_key + key + b.line, channel + b.offset));
        accumulate(scores, key, left, right);
      }
    }
  }

  // output += probabilities values[first_key...]
  template <int ROWS, int KEYS>
  __device__ static void pv(Fragment<ROWS, PADDED_DIM>& output, const Fragment<ROWS, KEYS>& probs,
                            const ValueTile& values, int first_key) {
    if constexpr (USES_TF32) {
      pv_tf32(output, probs, values, first_key);
    } else {
      pv_half(output, probs, values, first_key);
    }
  }

 private:
  // TF32 needs keys c and c + 4 in the lane that has 2c and 2c + 1. A sum may take its keys in any order, so
  // the probabilities stay where they are and the values are read to match.
  template <int ROWS, int KEYS>
  __device__ static void pv_tf32(Fragment<ROWS, PADDED_DIM>& output, Fragment<ROWS, KEYS> probs,
                                 const ValueTile& values, int first_key) {
#pragma unroll(SPLITS_TF32 ? 1 : KEYS / 8)
    for (int across = 0; across < KEYS / 8; ++across) {
      u32 left[ROWS / 16][4];
#pragma unroll
      for (int i = 0; i < ROWS / 16; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) left[i][j] = __float_as_uint(probs.pair(2 * i + j % 2, 0)[j / 2]);
        if constexpr (ROUNDS_TO_TF32) round_to_tf32(left[i]);
      }
      probs.shift_left();  // registers have no index
      const int key = first_key + probs.column(across);
#pragma unroll
      for (int channel = 0; channel < PADDED_DIM; channel += 16) {
        u32 right[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          right[j] = __float_as_uint(values.at(key + j % 2, channel + probs.row(j / 2)));
        }
        if constexpr (ROUNDS_TO_TF32) round_to_tf32(right);
        accumulate(output, channel, left, right);
      }
    }
  }

  template <int ROWS, int KEYS>
  __device__ static void pv_half(Fragment<ROWS, PADDED_DIM>& output, const Fragment<ROWS, KEYS>& probs,
                                 const ValueTile& values, int first_key) {
#pragma unroll
    for (int key = 0; key < KEYS; key += 16) {
      u32 left[ROWS / 16][4], remainders[ROWS / 16][4];
#pragma unroll
      for (int down = 0; down < ROWS / 8; ++down) {
#pragma unroll
        for (int across = 0; across < 2; ++across) {
          const float(&pair)[2] = probs.pair(down, key / 8 + across);
          const auto lost = [](float p) { return p - widen(narrow<T>(p)); };
          left[down / 2][2 * across + down % 2] = pack_halves<T>(pair[0], pair[1]);
          remainders[down / 2][2 * across + down % 2] = pack_halves<T>(lost(pair[0]), lost(pair[1]));
        }
      }
#pragma unroll
      for (int channel = 0; channel < PADDED_DIM; channel += 16) {
        u32 right[4];
        if constexpr (TRANSPOSED_VALUES) {
          const LdmatrixLane b = LdmatrixLane::across_then_down();
          load_matrices(right, &values.at(first_key + key + b.offset, channel + b.line));
        } else {
          const LdmatrixLane b = LdmatrixLane::down_then_across();
          load_matrices<true>(right, &values.at(first_key + key + b.line, channel + b.offset));
        }
        accumulate(output, channel, left, right);
        if constexpr (ADDS_REMAINDERS) accumulate(output, channel, remainders, right);
      }
    }
  }

  // Adds one MMA step to the sums' 16 columns from `column` on.
  template <int ROWS, int COLUMNS, class Half = T>
  __device__ static void accumulate(Fragment<ROWS, COLUMNS>& sums, int column,
                                    const u32 (&left)[ROWS / 16][4], const u32 (&right)[4]) {
#pragma unroll
    for (int i = 0; i < ROWS / 16; ++i) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        auto &top = sums.pair(2 * i, column / 8 + j), &bottom = sums.pair(2 * i + 1, column / 8 + j);
        if constexpr (SPLITS_TF32) {
          mma_3xtf32(top, bottom, split_tf32(left[i]), split_tf32(right), 2 * j);  // each split is made once
        } else {
          mma<Half>(top, bottom, left[i], right[2 * j], right[2 * j + 1]);
        }
      }
    }
  }
};

template <>
struct WarpGemmsOn<false> {
  template <int ROWS, int KEYS, class Queries>
  __device__ static void qk(Fragment<ROWS, KEYS>& scores, const Queries& queries, const KeyTile& keys,
                            int first_key) {
#pragma unroll 2
    for (int channel = 0; channel < HEAD_DIM; channel += 4) {
#pragma unroll
      for (int down = 0; down < ROWS / 8; ++down) {
        const Pack<T, 4> query = pack_at<4>(&queries.at(scores.row(down), channel));
        scores.for_each_in_row(down, [&](int offset, float& score) {
          const Pack<T, 4> key = pack_at<4>(&keys.at(first_key + scores.column(0) + offset, channel));
#pragma unroll
          for (int i = 0; i < 4; ++i) score += widen(query[i]) * widen(key[i]);
        });
      }
    }
  }

  // Takes two keys by two channels at a time, which is two loads in either layout.
  template <int ROWS, int KEYS>
  __device__ static void pv(Fragment<ROWS, PADDED_DIM>& output, const Fragment<ROWS, KEYS>& probs,
                            const ValueTile& values, int first_key) {
    constexpr int FLIP = TRANSPOSED_VALUES;
#pragma unroll
    for (int block = 0; block < KEYS / 8; ++block) {
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {
        const int key = first_key + 8 * block + 2 * holder;
        float pairs[ROWS / 8][2];
#pragma unroll
        for (int i = 0; i < ROWS / 4; ++i) {
          pairs[i / 2][i % 2] = __shfl_sync(ALL_LANES, probs.pair(i / 2, block)[i % 2], holder, 4);
        }
#pragma unroll
        for (int across = 0; across < HEAD_DIM / 8; ++across) {
          const int channel = output.column(across);
          const Pack<T, 2> square[2] = {pack_at<2>(&values.at(key, channel)),
                                        pack_at<2>(&values.at(key + 1 - FLIP, channel + FLIP))};
#pragma unroll
          for (int down = 0; down < ROWS / 8; ++down) {
#pragma unroll
            for (int cell = 0; cell < 4; ++cell) {
              const int k = cell / 2, c = cell % 2;
              output.pair(down, across)[c] += pairs[down][k] * widen(FLIP ? square[c][k] : square[k][c]);
            }
          }
        }
      }
    }
  }
};

using WarpGemms = WarpGemmsOn<USES_TENSOR_CORES>;
