// What the formats that `ops/gemm/packing.py` packs have in common: integers, and narrow floats.
//
// A `PackedStep` is one step of a strip: a chunk for each lane of a warp, then their scales and the like.
// The steps of a strip follow each other, so a warp reads one unbroken stream, 512 bytes at a time. A word
// has its even values in its low half and the odd in its high half, so two neighbours unpack at once.
//
// Constants: BLOCK_SIZE, STEP_BYTES, and those of weight_layout.cuh.
#pragma once

#include "gemm/weight_layout.cuh"

constexpr int CHUNK_BLOCKS = ceil_div(CHUNK_K, BLOCK_SIZE);
constexpr int STEP_BLOCKS = ceil_div(STEP_K, BLOCK_SIZE);  // a longer block is repeated in each step
constexpr int WORD_VALUES = 32 / BITS;
constexpr u32 BOTH_HALVES = 0x00010001;

// Reinterprets a word as two half-precision numbers.
template <class Half>
__device__ inline auto as_pair(u32 word) {
  if constexpr (is_same<Half, f16>) {
    return bit_cast<__half2>(word);
  } else {
    return bit_cast<__nv_bfloat162>(word);
  }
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
