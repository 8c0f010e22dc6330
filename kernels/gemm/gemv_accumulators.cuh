// A warp's float32 accumulators for a GEMV tile, on tensor cores or CUDA cores. Quad `q` of the warp holds
// column `q` of both strips.
#pragma once

#include "common/mma.cuh"
#include "gemm/gemv_prologue.cuh"

// A strip's results lie row by row, the even rows first. That is the order of the lanes that hold them, so
// storing them meets no bank twice.
constexpr int STRIP_RESULTS = ROWS * STRIP;
constexpr int EVEN_ROWS = ceil_div(ROWS, 2);

__device__ inline u32 result_of(u32 row) { return (row % 2 * EVEN_ROWS + row / 2) * STRIP + quad_in_warp(); }

__device__ inline u32 row_of(u32 result) {
  const u32 place = result / STRIP % ROWS;
  return place % EVEN_ROWS * 2 + place / EVEN_ROWS;
}

// Half precision on tensor cores. The rows are the B operand, eight at a time, so eight cost what one does.
template <class Half>
class MmaAccumulators {
 public:
  // `staged` is the lane's group in the first row.
  __device__ void add(const Words& low, const Words& high, const Words* staged) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const Words x = staged[(octet * 8 + quad_in_warp()) % ROWS * STAGED_ROW_GROUPS];
      mma<Half>(even[octet][0], even[octet][1], {low[0], high[0], low[1], high[1]}, x[0], x[1]);
      mma<Half>(odd[octet][0], odd[octet][1], {low[2], high[2], low[3], high[3]}, x[2], x[3]);
    }
  }

  __device__ void store(float* low, float* high) const {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i / 2, row = octet * 8 + lane_in_quad() * 2 + i % 2;
        const float sum = even[octet][half][i % 2] + odd[octet][half][i % 2];
        if (row < ROWS) (half ? high : low)[result_of(row)] = sum;
      }
    }
  }

 private:
  static constexpr int OCTETS = ceil_div(ROWS, 8);
  // Two sets, so that an `mma` need not wait for the one before.
  float even[OCTETS][2][2] = {}, odd[OCTETS][2][2] = {};
};

// Reduces each row's sum over the lanes of a quad, and stores it, for both strips.
__device__ inline void store_quad_sums(const float (&sums)[ROWS][2], float* low, float* high) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_sum<QUAD>(sums[row][half]);
      if (lane_in_quad() == 0) (half ? high : low)[result_of(row)] = sum;
    }
  }
}

// CUDA cores: for float32, which a tensor core would round, and bfloat16 where no tensor core supports it.
class FmaAccumulators {
 public:
  __device__ void add(const Words& low, const Words& high, const Words* staged) {
    const Elements<T> weights[2] = {{low}, {high}};
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Elements<T> x{staged[row * STAGED_ROW_GROUPS]};
#pragma unroll
      for (int i = 0; i < GROUP; ++i) {
        sums[row][0] += widen(weights[0][i]) * widen(x[i]);
        sums[row][1] += widen(weights[1][i]) * widen(x[i]);
      }
    }
    __syncwarp();  // keeps the compiler from reading later groups' activations early, and spilling them
  }

  __device__ void store(float* low, float* high) const { store_quad_sums(sums, low, high); }

 private:
  float sums[ROWS][2] = {};
};

// Quantized weights and one row. Scaling each weight would cost more time than reading it, so the tensor
// cores multiply the raw values, and each chunk's sum is scaled once. The four lanes of a quad have chunks with
// different scales, so their sums must stay apart: lane t's activations go into column 2t of the B
// operand, and the rest is zero. That is a column that lane t gets back.
template <class Half, class QuantizedChunk>
class ChunkAccumulators {
 public:
  __device__ void add(const QuantizedChunk& low, const QuantizedChunk& high, const Words* staged) {
    const bool has_activations = quad_in_warp() == 2 * lane_in_quad();
    float even[2][2] = {}, odd[2][2] = {};
#pragma unroll
    for (int group = 0; group < GROUPS_PER_CHUNK; ++group) {
      Words& x = activations[group];
      if (has_activations) x = staged[group * QUAD];
      const Words a = low.unscaled(group), b = high.unscaled(group);
      mma<Half>(even[0], even[1], {a[0], b[0], a[1], b[1]}, x[0], x[1]);
      mma<Half>(odd[0], odd[1], {a[2], b[2], a[3], b[3]}, x[2], x[3]);
    }
    sums[0][0] += (even[0][0] + odd[0][0]) * low.scale();
    sums[0][1] += (even[1][0] + odd[1][0]) * high.scale();
  }

  __device__ void store(float* low, float* high) const { store_quad_sums(sums, low, high); }

 private:
  Words activations[GROUPS_PER_CHUNK] = {};  // a member, so that the zeros are written only once
  float sums[ROWS][2] = {};
};

constexpr bool SCALES_CHUNKS = has_tensor_cores<T> && HAS_ONE_SCALE_PER_CHUNK && ROWS == 1;

template <class Type>
__device__ inline auto zero_accumulators() {
  if constexpr (SCALES_CHUNKS) {
    return ChunkAccumulators<Type, Chunk>();
  } else if constexpr (has_tensor_cores<Type>) {
    return MmaAccumulators<Type>();
  } else {
    return FmaAccumulators();
  }
}

// Without tensor cores a group is much code for each row, and unrolling it only spills registers.
constexpr int UNROLLED_GROUPS = has_tensor_cores<T> || ROWS == 1 ? GROUPS_PER_CHUNK : 1;

// Accumulates one K step of a tile. `x` is the lane's first group of that step, in the first staged row.
template <class Accumulators>
__device__ inline void multiply_step(const Chunk& low, const Chunk& high, const Words* x,
                                     Accumulators& sums) {
  if constexpr (SCALES_CHUNKS) {
    sums.add(low, high, x);
  } else {
#pragma unroll(UNROLLED_GROUPS)
    for (int group = 0; group < GROUPS_PER_CHUNK; ++group) {
      sums.add(low.unpack(group), high.unpack(group), x + group * QUAD);
    }
  }
}
