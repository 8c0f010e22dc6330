// Loads and dequantizes float8 and float4 weights, `value * scale * column scale`, on any GPU.
//
// A pair is decoded with no conversion unit. Its exponent and fraction bits move to where half precision has
// them, which is right for subnormals too, and a multiplication makes up the difference of the biases. E4M3's
// NaN would come out finite, so packing moves it to the block's scale.
//
// Constants: the types StoredValue and Scale, HAS_COLUMN_SCALES, and those of packed_layout.cuh.
#pragma once

#include "gemm/packed_layout.cuh"

// NVFP4's product of a value and its block's scale has six bits, so half precision holds it exactly.
constexpr bool SCALES_EXACTLY = BITS == 4 && is_same<Scale, float8_e4m3fn>;
// Only float16 shares E5M2's infinities.
constexpr bool HAS_ONE_SCALE_PER_CHUNK =
    is_half<T> && (SCALES_EXACTLY || CHUNK_BLOCKS == 1) && !is_same<StoredValue, float8_e5m2>;

template <bool WITH_COLUMN_SCALES>
struct PackedStepOf {
  Words chunks[WARP];
  Scale scales[STEP_BLOCKS][STRIP];

  __device__ float column_scale(int /*column*/) const { return 1; }
};

template <>
struct PackedStepOf<true> {  // with a base class, a compiler could pad the scales
  Words chunks[WARP];
  Scale scales[STEP_BLOCKS][STRIP];
  float column_scales[STRIP];

  __device__ float column_scale(int column) const { return column_scales[column]; }
};

using PackedStep = PackedStepOf<HAS_COLUMN_SCALES>;

// Returns, exactly, the two values whose codes are at the top of the halves of `word`.
template <class Half, class Stored = StoredValue>
__device__ inline auto decode_pair(u32 word) {
  constexpr int WIDTH = is_same<Stored, float4_e2m1fn> ? 4 : 8;
  constexpr int EXPONENT_BITS = WIDTH == 4 ? 2 : is_same<Stored, float8_e5m2> ? 5 : 4;
  constexpr int HALF_EXPONENT_BITS = is_same<Half, f16> ? 5 : 8, SHIFT = HALF_EXPONENT_BITS - EXPONENT_BITS;
  constexpr u32 HALF_BIAS = (1 << (HALF_EXPONENT_BITS - 1)) - 1;
  constexpr u32 SIGNS = 0x8000 * BOTH_HALVES, MAGNITUDES = (0x8000 - (0x10000 >> WIDTH)) * BOTH_HALVES;
  constexpr u32 FACTOR = (2 * HALF_BIAS - Stored::BIAS) << (15 - HALF_EXPONENT_BITS);
  const u32 moved = (word & SIGNS) | (word >> SHIFT & MAGNITUDES >> SHIFT);
  return as_pair<Half>(moved) * as_pair<Half>(FACTOR * BOTH_HALVES);
}

// 16 bytes of values with their scales, just as they were loaded: any arithmetic would wait for the load.
struct Chunk {
  Words words;
  Scale scales[CHUNK_BLOCKS];
  float column_scale;

  // `words` are chunk `slot` of the step.
  __device__ static Chunk with_scales(const Words& words, const PackedStep& packed, u32 slot) {
    Chunk chunk{words};
#pragma unroll
    for (int i = 0; i < CHUNK_BLOCKS; ++i) {
      chunk.scales[i] = packed.scales[slot % QUAD * CHUNK_K / BLOCK_SIZE + i][slot / QUAD];
    }
    chunk.column_scale = packed.column_scale(slot / QUAD);
    return chunk;
  }

  __device__ static Chunk of_lane(const PackedStep& packed) {
    const Words words = packed.chunks[threadIdx.x % WARP];
    return with_scales(words, packed, threadIdx.x % WARP);
  }

  __device__ Words unpack(u32 group) const {
    const float factor = block_scale(group) * (HAS_COLUMN_SCALES ? column_scale : 1);
    Words weights;
#pragma unroll
    for (int i = 0; i < GROUP / 2; ++i) {
      const float2 values = __half22float2(decode_pair<f16>(pair_on_top(group, i)));
      if constexpr (is_half<T>) {
        weights[i] = pack_halves<T>(values.x * factor, values.y * factor);
      } else {
        weights[2 * i] = __float_as_uint(values.x * factor);
        weights[2 * i + 1] = __float_as_uint(values.y * factor);
      }
    }
    return weights;
  }

  // With HAS_ONE_SCALE_PER_CHUNK, a weight is `unscaled`, which is exact, times this.
  __device__ float scale() const {
    return (SCALES_EXACTLY ? 1 : block_scale(0)) * (HAS_COLUMN_SCALES ? column_scale : 1);
  }

  template <class Half = T>
  __device__ Words unscaled(u32 group) const {
    Words pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto pair = decode_pair<Half>(pair_on_top(group, i));
      if constexpr (SCALES_EXACTLY) pair = pair * scale_pair<Half>(group);
      pairs[i] = bit_cast<u32>(pair);
    }
    return pairs;
  }

 private:
  __device__ Scale stored_scale(u32 group) const { return pick(scales, group * GROUP / BLOCK_SIZE); }

  // An E4M3 scale in both halves, with no branch.
  template <class Half, class E4M3 = Scale>
  __device__ auto scale_pair(u32 group) const {
    const E4M3 scale = stored_scale(group);
    const u32 pair = bit_cast<u32>(decode_pair<Half, E4M3>(scale.code * (BOTH_HALVES << 8)));
    return as_pair<Half>((scale.code & 0x7f) == 0x7f ? 0x7fff * BOTH_HALVES : pair);
  }

  template <class StoredScale = Scale>
  __device__ float block_scale(u32 group) const {
    if constexpr (is_same<StoredScale, float8_e4m3fn>) {
      return __low2float(scale_pair<f16, StoredScale>(group));
    } else {
      return widen(stored_scale(group));
    }
  }

  // A word with a group's pair `i` at the top of its halves.
  __device__ u32 pair_on_top(u32 group, int i) const {
    const u32 first = group * GROUP + 2 * i;
    return pick(words.elements, first / WORD_VALUES) << (16 - BITS - first % WORD_VALUES / 2 * BITS);
  }
};

#include "gemm/packed_loaders.cuh"
