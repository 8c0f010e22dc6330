// Loads and dequantizes block-quantized weights, `(value - zero) * scale`, packed by `ops/gemm/packing.py`.
//
// A `PackedStep` is one step of a strip: a chunk for each lane of a warp, then their scales and zero points.
// The steps of a strip follow each other, so a warp reads one unbroken stream, 512 bytes at a time.
//
// With 4 bits, memory delivers some 25 weights a cycle to a multiprocessor that issues 128 instructions, so
// unpacking must take very few. A word has its even values in its low half and the odd in its high half.
// So in half precision two neighbours unpack at once, and nothing is converted: one instruction masks them
// and puts them under an exponent at which their lowest bit counts one, a subtraction of the zero point under
// the same exponent leaves exactly `value - zero`, and a multiplication scales that.
//
// Constants: BLOCK_SIZE, HAS_ZEROS, the type Zero (u8 or T), STEP_BYTES, and those of weight_layout.cuh.
#pragma once

#include "common/mma.cuh"
#include "gemm/weight_layout.cuh"

constexpr int CHUNK_BLOCKS = ceil_div(CHUNK_K, BLOCK_SIZE);
constexpr int STEP_BLOCKS = ceil_div(STEP_K, BLOCK_SIZE);  // a longer block is repeated in each step
constexpr int WORD_VALUES = 32 / BITS;
constexpr u32 VALUE_MASK = (1 << BITS) - 1;
constexpr u32 BOTH_HALVES = 0x00010001;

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
using WeightsArgument = Ptr<const PackedStep>;
using WeightsPointer = const PackedStep*;
static_assert(sizeof(PackedStep) == STEP_BYTES);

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

// Reinterprets a word as two half-precision numbers.
template <class Half>
__device__ inline auto as_pair(u32 word) {
  if constexpr (is_same<Half, f16>) {
    return bit_cast<__half2>(word);
  } else {
    return bit_cast<__nv_bfloat162>(word);
  }
}

// `(a - b) * scale`, on pairs.
template <class Half>
__device__ inline u32 scaled_difference(u32 a, u32 b, Half scale) {
  using Pair = decltype(as_pair<Half>(a));
  return bit_cast<u32>((as_pair<Half>(a) - as_pair<Half>(b)) * Pair(scale, scale));
}

// `values[index]`, which with an index that is not a constant would move the array out of registers.
template <class Element, int N>
__device__ inline Element pick(const Element (&values)[N], int index) {
  Element picked = values[0];
#pragma unroll
  for (int i = 1; i < N; ++i) {
    if (index == i) picked = values[i];
  }
  return picked;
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

  // `value - zero`, which is exact. It takes HAS_ONE_SCALE_PER_CHUNK.
  template <class Half = T>
  __device__ Words integers(u32 group) const {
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

// Loads one lane's chunks of a weight column from global memory into registers.
class Column {
 public:
  __device__ Column(const WeightsArgument& argument, i64 column, u32 lane = lane_in_quad())
      : steps(argument + u64(column) / STRIP * ALL_STEPS), slot(u64(column) % STRIP * QUAD + lane) {}

  __device__ void prefetch(int step) const {
    if (!is_inside(step)) return;
    prefetch_to_l2(&steps[step].chunks[slot]);
    prefetch_to_l2(&steps[step].scales[slot % STEP_BLOCKS]);
  }

  // WITHIN promises that the chunk does not pass the end of the column, where it would read as zeros.
  template <bool WITHIN>
  __device__ Chunk load(i64 step) const {
    if (!WITHIN && !is_inside(step)) return {};
    return Chunk::with_scales(stream_chunk(&steps[step].chunks[slot]), steps[step], slot);
  }

 private:
  const PackedStep* steps;
  u32 slot;  // among the chunks of a `PackedStep`

  __device__ bool is_inside(int step) const { return step * STEP_K + slot % QUAD * CHUNK_K < K; }
};

// Copies the strip that holds a column to shared memory step by step, with each lane of a warp.
struct StripCopier {
  const Words* source;

  __device__ void start(const WeightsArgument& argument, i64 column, int step) {
    const PackedStep* const packed = argument + u64(column) / STRIP * ALL_STEPS + step;
    source = reinterpret_cast<const Words*>(packed) + threadIdx.x % WARP;
  }

  __device__ void copy(PackedStep& target, int /*step*/) {
    constexpr int PIECES = sizeof(PackedStep) / sizeof(Words);
    Words* const place = reinterpret_cast<Words*>(&target) + threadIdx.x % WARP;
#pragma unroll
    for (int first = 0; first < PIECES; first += WARP) {
      if (first + threadIdx.x % WARP < PIECES) copy_async(place + first, source + first);
    }
    source += PIECES;
  }
};

// STEPS steps of a strip in shared memory, which one bulk copy fills.
template <int STEPS>
struct StagedStrip {
  PackedStep steps[STEPS];

  // Calls `copy(target, source, bytes)` for `count` steps from `step` on, of the strip from `column` on.
  template <class Copy>
  __device__ void fill(WeightsPointer weights, u32 column, u32 /*last*/, int step, int count, Copy copy) {
    copy(steps, weights + u64(column / STRIP) * ALL_STEPS + step, count * sizeof(PackedStep));
  }

  __device__ Chunk chunk(int step) const { return Chunk::of_lane(steps[step]); }
};
