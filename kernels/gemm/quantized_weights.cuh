// Loads and dequantizes block-quantized weights, `(value - zero) * scale`, packed by `ops/gemm/packing.py`.
//
// With 4 bits, memory delivers some 25 weights a cycle to a multiprocessor that issues 128 instructions, so
// unpacking must take very few. In half precision nothing is converted: one instruction masks a pair and
// puts it under an exponent at which its lowest bit counts one, a subtraction of the zero point under the
// same exponent leaves exactly `value - zero`, and a multiplication scales that.
//
// Constants: HAS_ZEROS, the type Zero (u8 or T), and those of packed_layout.cuh.
#pragma once

#include "common/mma.cuh"
#include "gemm/packed_layout.cuh"

constexpr u32 VALUE_MASK = (1 << BITS) - 1;

constexpr int MANTISSA_BITS = is_same<T, f16> ? 10 : 7;
constexpr int EXPONENT_BIAS = is_same<T, f16> ? 15 : 127;
constexpr bool UNPACKS_PAIRS = is_half<T> && BITS <= MANTISSA_BITS && is_same<Zero, u8>;
constexpr int MANTISSA_VALUES = UNPACKS_PAIRS ? MANTISSA_BITS / BITS : 1;

constexpr bool HAS_ONE_SCALE_PER_CHUNK = UNPACKS_PAIRS && CHUNK_BLOCKS == 1;

// A zero point as a register holds it: a byte is widened.
__device__ inline u32 as_loaded(u8 zero) { return zero; }
__device__ inline T as_loaded(T zero) { return zero; }

template <bool WITH_ZEROS>
struct PackedStepOf {
  Words chunks[WARP];
  T scales[STEP_BLOCKS][STRIP];

  __device__ u32 zero(int /*block*/, int /*column*/) const { return 1 << (BITS - 1); }
};

template <>
struct PackedStepOf<true> : PackedStepOf<false> {
  Zero zeros[STEP_BLOCKS][STRIP];

  __device__ auto zero(int block, int column) const { return as_loaded(zeros[block][column]); }
};

using PackedStep = PackedStepOf<HAS_ZEROS>;

// Converts to float without the slow conversion unit: under the exponent of 2^23, a bit counts one.
template <class Number>
__device__ inline float as_float(Number number) {
  if constexpr (is_same<Number, T>) {
    return widen(number);
  } else {
    return __uint_as_float(0x4b000000 | number) - 0x1p23f;
  }
}

// Returns, in each half, the value at bit `place` plus a power of two that depends only on `place`.
__device__ inline u32 biased(u32 values, int place) {
  const u32 mask = (VALUE_MASK << place) * BOTH_HALVES;
  const u32 exponent = ((EXPONENT_BIAS + MANTISSA_BITS - place) << MANTISSA_BITS) * BOTH_HALVES;
  u32 result;  // `values & mask | exponent`, of which the compiler would make two instructions
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(values), "r"(mask), "r"(exponent));
  return result;
}

// `(a - b) * scale`, on pairs.
template <class Half>
__device__ inline u32 scaled_difference(u32 a, u32 b, Half scale) {
  using Pair = decltype(as_pair<Half>(a));
  return bit_cast<u32>((as_pair<Half>(a) - as_pair<Half>(b)) * Pair(scale, scale));
}

// 16 bytes of quantized values with their scales and zero points, just as they were loaded: any arithmetic
// would have to wait for the load.
struct Chunk {
  Words words;
  T scales[CHUNK_BLOCKS];
  decltype(PackedStep().zero(0, 0)) zeros[CHUNK_BLOCKS];

  // `words` are chunk `slot` of the step.
  __device__ static Chunk with_scales(const Words& words, const PackedStep& packed, u32 slot) {
    Chunk chunk{words};
#pragma unroll
    for (int i = 0; i < CHUNK_BLOCKS; ++i) {
      const int block = slot % QUAD * CHUNK_K / BLOCK_SIZE + i;
      chunk.scales[i] = packed.scales[block][slot / QUAD];
      chunk.zeros[i] = packed.zero(block, slot / QUAD);
    }
    return chunk;
  }

  __device__ static Chunk of_lane(const PackedStep& packed) {
    const Words words = packed.chunks[threadIdx.x % WARP];
    return with_scales(words, packed, threadIdx.x % WARP);
  }

  __device__ Words unpack(u32 group) const {
    const u32 block = group * GROUP / BLOCK_SIZE;
    return unpack(group * GROUP, pick(zeros, block), pick(scales, block));
  }

  // With HAS_ONE_SCALE_PER_CHUNK, a weight is `unscaled`, which is exact, times this.
  __device__ float scale() const { return widen(scales[0]); }

  template <class Half = T>
  __device__ Words unscaled(u32 group) const {
    return each_pair(group * GROUP, zeros[0], [](u32 values, u32 points) {
      return bit_cast<u32>(as_pair<Half>(values) - as_pair<Half>(points));
    });
  }

 private:
  // A word with values `first + i` and the next at bit `place` of its halves. Both numbers are even.
  __device__ u32 pair_at(u32 first, u32 i, int place) const {
    const u32 word = pick(words.elements, first / WORD_VALUES + i / WORD_VALUES);
    return word >> first % WORD_VALUES / 2 * BITS >> (i % WORD_VALUES / 2 * BITS - place);
  }

  // `combine(values, zero points)` for each pair of the group from `first` on. Both have the same bias.
  template <class Combine>
  __device__ Words each_pair(u32 first, u32 zero, Combine combine) const {
    Words pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = i % MANTISSA_VALUES * BITS;  // a value that is inside the mantissa needs no shift
      const u32 values = pair_at(first, 2 * i, place), points = zero * (BOTH_HALVES << place);
      pairs[i] = combine(biased(values, place), biased(points, place));
    }
    return pairs;
  }

  template <class ZeroPoint, class Scale>
  __device__ Words unpack(u32 first, ZeroPoint zero, Scale scale) const {
    if constexpr (UNPACKS_PAIRS) {
      return each_pair(first, zero, [&](u32 a, u32 b) { return scaled_difference(a, b, scale); });
    } else {
      Pack<T, GROUP> weights;
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        const u32 value = pair_at(first, i - i % 2, 0) >> i % 2 * 16 & VALUE_MASK;
        weights[i] = narrow<T>((as_float(value) - as_float(zero)) * widen(scale));
      }
      return bit_cast<Words>(weights);
    }
  }
};

#include "gemm/packed_loaders.cuh"
