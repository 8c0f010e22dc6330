// The K-major weight layout of the GEMV and `mma.sync` GEMM, and the matching order of their activations.
//
//   group   16 bytes of T along K: what a lane multiplies at once
//   chunk   16 bytes of one column's weights as they are stored: what a lane loads at once. It is one group
//           of dense weights, or several of quantized ones
//   step    the neighbouring chunks that the four lanes of a quad take
//   strip   eight columns, one for each quad of a warp
//   tile    two strips, which are the A operand of `mma`. With two matrices, it has a strip of each
//
// It does not matter to a tensor core which part of K a lane has, as long as the lane brings the same
// part of the activations. So weights go from memory to `mma` without changing lanes.
//
// Constants: T, K, BITS (of one weight), GROUP, STRIP, TILE, and STEP_K (a column's weights in one step).
#pragma once

#include "common/mma.cuh"

constexpr int QUAD = 4;
constexpr int CHUNK_K = STEP_K / QUAD;
constexpr int GROUPS_PER_CHUNK = CHUNK_K / GROUP;
constexpr int STEP_GROUPS = QUAD * GROUPS_PER_CHUNK;
constexpr int ALL_STEPS = ceil_div(K, STEP_K);
static_assert(GROUP * sizeof(T) == 16 && STRIP * QUAD == WARP && TILE == 2 * STRIP && CHUNK_K * BITS == 128);

__device__ inline u32 lane_in_quad() { return threadIdx.x % QUAD; }
__device__ inline u32 quad_in_warp() { return threadIdx.x % WARP / QUAD; }

// Where this lane finds a group in a staged row. Those that a quad reads together are neighbours.
__device__ inline u32 staged_position(int step, int group_in_chunk) {
  return step * STEP_GROUPS + group_in_chunk * QUAD + lane_in_quad();
}

// Which group of a row is staged at a position.
__device__ inline u32 group_staged_at(u32 position) {
  const u32 within = position % STEP_GROUPS;
  return position - within + within % QUAD * GROUPS_PER_CHUNK + within / QUAD;
}

// Kept as words, since the compiler would give each half-precision element a register of its own.
using Words = Pack<u32, 4>;

template <class To, class From>
__device__ inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Loads 16 bytes of weights past L1, since they are read only once. The load is not marked read-only, which
// would let the assembler move it past a `__syncwarp`.
__device__ inline Words stream_chunk(const void* source) {
  Words words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(__cvta_generic_to_global(source)));
  return words;
}

// GROUP elements of a vector of K, in any type.
template <class Element>
struct Elements {
  Pack<u32, GROUP * sizeof(Element) / 4> words;

  // Past the end of the vector, they are zeros.
  __device__ static Elements load(const Element* vector, int group) {
    if constexpr (K % GROUP == 0) {
      return group < K / GROUP ? reinterpret_cast<const Elements*>(vector)[group] : Elements{};
    } else {
      Pack<Element, GROUP> pack;
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        pack[i] = group * GROUP + i < K ? vector[group * GROUP + i] : narrow<Element>(0.f);
      }
      return bit_cast<Elements>(pack);
    }
  }

  __device__ Element operator[](int i) const { return bit_cast<Pack<Element, GROUP>>(words)[i]; }
};
