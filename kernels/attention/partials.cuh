// Split-KV partial results of decode.cu, and their log-sum-exp merge: over a block's warps, then over blocks.
#pragma once

#include "attention/online_softmax.cuh"

// Four channels of one row, with the row max, and the row sum relative to that.
struct Partial {
  float4 output = {};
  float row_max = LOWEST, row_sum = 0;

  __device__ void add(const Partial& other) {
    const float weight = fast_exp2(other.row_max - row_max);
    output.x += weight * other.output.x;
    output.y += weight * other.output.y;
    output.z += weight * other.output.z;
    output.w += weight * other.output.w;
    row_sum += weight * other.row_sum;
  }

  __device__ Pack<T, 4> normalized(const HeadContext& ctx, int head) const {
    const float factor = normalizer(ctx, head, row_max, row_sum);
    return {narrow<T>(output.x * factor), narrow<T>(output.y * factor), narrow<T>(output.z * factor),
            narrow<T>(output.w * factor)};
  }
};

// One query row's unnormalised output over a part of the keys.
struct PartialRow {
  float4 output[HEAD_DIM / 4];
  float2 max_and_sum;

  __device__ Partial read(int channel) const {
    return {output[channel / 4], max_and_sum.x, max_and_sum.y};
  }

  __device__ void write(int channel, const Partial& partial) {
    output[channel / 4] = partial.output;
    if (channel == 0) max_and_sum = {partial.row_max, partial.row_sum};
  }
};

// Moves a warp's first `count` rows out of its registers.
template <class Softmax>
__device__ inline void store_partials(const Softmax& softmax, PartialRow* rows, int count) {
#pragma unroll
  for (int down = 0; down < Softmax::DOWN; ++down) {
    const float row_sum = softmax.whole_row_sum(down);
    const int row = softmax.output.row(down);
    if (row >= count) continue;
    float2* pairs = reinterpret_cast<float2*>(rows[row].output);
#pragma unroll
    for (int across = 0; across < HEAD_DIM / 8; ++across) {
      const float(&pair)[2] = softmax.output.pair(down, across);
      pairs[softmax.output.column(across) / 2] = {pair[0], pair[1]};
    }
    if (softmax.output.column(0) == 0) rows[row].max_and_sum = {softmax.row_max[down], row_sum};
  }
}

// Copies other blocks' partial results into shared memory, in one round trip.
__device__ inline void gather_partials(PartialRow* target, const PartialRow* source, int count) {
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count * sizeof(PartialRow) / sizeof(uint4); i += THREADS) {
    copy_async(reinterpret_cast<uint4*>(target) + i, reinterpret_cast<const uint4*>(source) + i);
  }
  commit_copies();
  await_copies();
  __syncthreads();
}

// Merges `read(0)` to `read(count - 1)` in a fixed order, with AT_ONCE reads in flight.
template <int AT_ONCE, class Read>
__device__ inline Partial merge_partials(int count, Read read) {
  Partial sum;
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE) {
    Partial parts[AT_ONCE], raised;
    raised.row_max = sum.row_max;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i < count) parts[i] = read(first + i);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) raised.row_max = fmaxf(raised.row_max, parts[i].row_max);
    raised.add(sum);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) raised.add(parts[i]);
    sum = raised;
  }
  return sum;
}

// Calls `visit(row, channel)` for every four channels of `rows` rows, spread over the block's threads.
template <class Visit>
__device__ inline void for_each_quad(int rows, Visit visit) {
#pragma unroll 1
  for (u32 index = 4 * threadIdx.x; index < rows * HEAD_DIM; index += 4 * THREADS) {
    visit(index / HEAD_DIM, index % HEAD_DIM);
  }
}
