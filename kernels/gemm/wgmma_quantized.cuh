// Quantized weights in the wgmma main loop (mixed-input GEMM). They stay packed in shared memory, and are
// dequantized into the registers of the A operand while the tensor cores multiply the ones before.
//
// Of each eight weights of a column, wgmma needs pair q in lane q of the column's quad. A packed word has a
// pair at the same place in its two halves, so all four lanes read the same words, and shift them by
// different amounts. K keeps its order, and the activations need no permutation.
#pragma once

#include "gemm/quantized_weights.cuh"
#include "gemm/wgmma_tiles.cuh"

constexpr int TILE_STRIPS = TILE_COLUMNS / STRIP;  // of one matrix
constexpr bool WEIGHTS_PASS_REGISTERS = true;
constexpr bool OVERLAPS_STAGES = is_half<T>;  // whether `start_stage` serves
constexpr int STEP_STAGES = STEP_K / STAGE_K;  // a stage that is shorter than a step still holds all of it
static_assert(STEP_STAGES * STAGE_K == STEP_K);

using WeightTile = PackedStep[MATRICES][TILE_STRIPS];

// Calls `visit(target, matrix, coordinates...)` for each of a stage's boxes of [steps, strips, a step].
template <class Visit>
__device__ inline void for_each_box(WeightTile& target, const TileExtent& tile, const FlatCursor& k,
                                    Visit visit) {
#pragma unroll
  for (int i = 0; i < MATRICES; ++i) {
    visit(target[i], i, 0, u32(tile.first_column) / STRIP, k.stage / STEP_STAGES);
  }
}

// A run of the weights of this lane's column, just as they were loaded.
class PackedRun {
 public:
  static constexpr int LENGTH = 32;

  // `first` is its first weight within the step.
  __device__ void load(const PackedStep& packed, u32 first) {
    const u32 column = quad_in_warp();
    words = reinterpret_cast<const decltype(words)*>(&packed.chunks[column * QUAD])[first / LENGTH];
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) {
      scales[i] = packed.scales[first / BLOCK_SIZE + i][column];
      zeros[i] = packed.zero(first / BLOCK_SIZE + i, column);
    }
  }

  // This lane's part of a group: two weights in half precision, or one float.
  __device__ u32 unpack(int group) const {
    const int block = group * GROUP / BLOCK_SIZE;
    return dequantize(values(group), zeros[block], scales[block]);
  }

 private:
  static constexpr int BLOCKS = ceil_div(LENGTH, BLOCK_SIZE);
  Pack<u32, LENGTH / WORD_VALUES> words;
  T scales[BLOCKS];
  decltype(PackedStep().zero(0, 0)) zeros[BLOCKS];

  // A word with this lane's values at the bottom of its halves.
  __device__ u32 values(int group) const {
    const u32 lane = lane_in_quad(), first_pair = group * GROUP % WORD_VALUES / 2;
    if constexpr (!is_half<T>) {
      return words[group * GROUP / WORD_VALUES] >> (first_pair + lane / 2) * BITS + lane % 2 * 16;
    } else if constexpr (BITS == 8) {
      const u32 low_byte = lane / 2 * 4 + lane % 2;  // of two words
      return __byte_perm(words[2 * group], words[2 * group + 1], low_byte | (low_byte + 2) << 8);
    } else {
      return words[group * GROUP / WORD_VALUES] >> (first_pair + lane) * BITS;
    }
  }

  template <class ZeroPoint>
  __device__ static u32 dequantize(u32 values, ZeroPoint zero, T scale) {
    if constexpr (UNPACKS_PAIRS) {
      return scaled_difference(biased(values, 0), biased(zero * BOTH_HALVES, 0), scale);
    } else {
      const auto weight = [&](u32 value) {
        return (as_float(value & VALUE_MASK) - as_float(zero)) * widen(scale);
      };
      const float first = weight(values);
      return is_half<T> ? pack_halves<T>(first, weight(values >> 16)) : __float_as_uint(first);
    }
  }
};

// This warp's two strips of a fragment.
__device__ inline const PackedStep* strips_of(const WeightTile& weights, int fragment) {
  constexpr int STRIPS = FRAGMENT_COLUMNS / STRIP;
  const u32 strip = thread_in_warpgroup() / WARP * 2;
  return &weights[strip / STRIPS][fragment * STRIPS + strip % STRIPS];
}

// This lane's part of a fragment of float32 weights, as wgmma's A operands for a stage.
__device__ inline void load_floats(u32 (&a)[SLICES][4], const WeightTile& weights, int stage, int fragment) {
  constexpr int GROUPS = PackedRun::LENGTH / GROUP;
#pragma unroll
  for (int strip = 0; strip < 2; ++strip) {
    PackedRun packed;
    packed.load(strips_of(weights, fragment)[strip], u32(stage) % STEP_STAGES * STAGE_K);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) a[group / 2][group % 2 * 2 + strip] = packed.unpack(group);
  }
}

// Starts a stage's wgmmas, and calls `release` once those of the stage before have ended.
template <class Release>
__device__ inline void start_stage(Sums& sums, const Panel<TILE_M>* x, const WeightTile& weights, int stage,
                                   int consumer, Release release) {
  constexpr int RUNS = STAGE_K / PackedRun::LENGTH;
  PackedRun packed[2 * FRAGMENTS];
  const auto load = [&](int run) {
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i) {
      const u32 first = u32(stage) % STEP_STAGES * STAGE_K + run * PackedRun::LENGTH;
      packed[i].load(strips_of(weights, first_fragment(consumer) + i / 2)[i % 2], first);
    }
  };

  load(0);
  // ptxas serialises the wgmmas if this loop is unrolled.
#pragma unroll 1
  for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 a[2][FRAGMENTS][4];
#pragma unroll
      for (int i = 0; i < 8 * FRAGMENTS; ++i) {
        const int slice = i / 4 % 2, fragment = i / 8;
        a[slice][fragment][i % 4] = packed[2 * fragment + i % 2].unpack(i % 8 / 2);
      }
      // After the last run, a needless load costs less than a test would.
      if (half == 0 || PANELS > 1) load(u32(2 * panel + half + 1) % RUNS);
      fence_registers(a);
      wgmma_fence();
      const Descriptor b = Descriptor(x) + (panel * sizeof(x[0]) + half * 2 * SLICE_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; ++i) {
        const int slice = i / FRAGMENTS, fragment = i % FRAGMENTS;
        wgmma<T>(sums[fragment], a[slice][fragment], b + slice * SLICE_BYTES);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (panel + half == 0) release();
    }
  }
}
