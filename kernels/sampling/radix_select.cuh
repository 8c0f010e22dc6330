// Radix select within a thread block: finds the k-th largest value without sorting, a byte at a time.
//
// Needs: WARPS, of a block.
#pragma once

#include "common/sort_keys.cuh"

// A key without ties: larger for a larger value, and then for a lower index. NaN is the highest.
using Rank = u64;

__device__ inline Rank rank_of(float value, u32 index) { return Rank(key_of(value)) << 32 | ~index; }

__device__ inline float value_of(Rank rank) {
  const u32 order = rank >> 32;
  return __uint_as_float(order ^ (i32(~order) >> 31 | 1u << 31));
}

__device__ inline int index_of(Rank rank) { return ~u32(rank); }

__device__ inline Rank higher(Rank a, Rank b) { return a > b ? a : b; }

// Every thread gets the result.
template <class T, class Combine>
__device__ inline T block_reduce(T value, Combine combine) {
  static_assert(WARPS == WARP);
  __shared__ T of_warps[WARPS];
  value = warp_reduce(value, combine);
  __syncthreads();
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  return warp_reduce(of_warps[threadIdx.x % WARP], combine);
}

// Returns the item in which the running sum of `weight_of` passes `target`, which becomes what is left of
// it there. Rounding never leads to an item of no weight. One warp calls it, and narrows down 32 ways a step.
template <class Number, class WeightOf>
__device__ inline int search_prefix_sum(int count, Number& target, WeightOf weight_of) {
  const int lane = threadIdx.x % WARP;
  int first = 0;
  while (count > 1) {
    const int run = ceil_div(count, WARP), end = min((lane + 1) * run, count);
    Number own = 0;
#pragma unroll 8
    for (int i = lane * run; i < end; ++i) own += weight_of(first + i);
    Number sum = own;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
      const Number earlier = __shfl_up_sync(ALL_LANES, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    const u32 weighty = __ballot_sync(ALL_LANES, own > 0);
    const u32 passing = weighty & __ballot_sync(ALL_LANES, sum > target);
    const int chosen = passing ? __ffs(passing) - 1 : 31 - __clz(weighty | 1);
    target -= __shfl_sync(ALL_LANES, sum - own, chosen);
    first += chosen * run;
    count = min(run, count - chosen * run);
  }
  return first;
}

constexpr int BINS = 256;

// Counts the ranks that begin as `bound` does by their next byte, from the highest down.
struct Histogram {
  Rank bound;
  int shift;
  int* sizes;

  __device__ void add(Rank rank) const {
    const Rank byte = (rank ^ bound) >> shift;
    if (byte < BINS) atomicAdd(&sizes[BINS - 1 - byte], 1);
  }
};

// Returns a threshold that exactly `count` ranks reach, of those that the block adds in `fill(histogram)`. It
// is found a byte at a time, until a whole bin is needed.
template <class Fill>
__device__ inline Rank radix_select(int count, Fill fill) {
  __shared__ int sizes[BINS];
  __shared__ int chosen_bin, spare;
  Rank bound = 0;
  for (int shift = 56;; shift -= 8) {
    __syncthreads();
    if (threadIdx.x < BINS) sizes[threadIdx.x] = 0;
    __syncthreads();
    fill(Histogram{bound, shift, sizes});
    __syncthreads();
    if (threadIdx.x < WARP) {
      int above = count - 1;
      const int bin = search_prefix_sum(BINS, above, [&](int i) { return sizes[i]; });
      if (threadIdx.x == 0) chosen_bin = bin, spare = sizes[bin] - (above + 1);
    }
    __syncthreads();
    bound |= Rank(BINS - 1 - chosen_bin) << shift;
    if (spare == 0 || shift == 0) return bound;
    count = sizes[chosen_bin] - spare;
  }
}
