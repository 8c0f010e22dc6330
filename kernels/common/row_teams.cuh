// Row-wise reductions by a team: the group of threads that shares one row.
//
// A team is blockDim.x threads: a power of two up to a warp, with several rows to a block, or else the whole
// block. It reduces by shuffles, and then through shared memory.
#pragma once

#include "common.cuh"

// Calls visit(row, is_own) for this team's rows. A team that has run out of them repeats the last one and
// must store nothing. So a warp stays together, which its shuffles need to be fast.
template <class Visit>
__device__ inline void each_row(i64 rows, Visit visit) {
#pragma unroll 1
  for (i64 first = i64(blockIdx.x) * blockDim.y; first < rows; first += i64(gridDim.x) * blockDim.y) {
    visit(min(first + threadIdx.y, rows - 1), first + threadIdx.y < rows);
  }
}

// SIZE is 0 if the team's size is known only at launch.
template <int SIZE = 0>
class Team {
 public:
  __device__ static int size() { return SIZE ? SIZE : blockDim.x; }
  __device__ static int member() { return SIZE ? threadIdx.x % u32(size()) : threadIdx.x; }

  // Every member gets the result.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      if (distance < size()) value = combine(value, T(__shfl_xor_sync(ALL_LANES, +value, distance)));
    }
    if (size() <= WARP) return value;

    // Two buffers take turns, so that one barrier is enough.
    __shared__ T buffers[2][WARP];
    T* of_warp = buffers[turn ^= 1];
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll(SIZE ? WARP : 4)
    for (int warp = 1; warp < size() / WARP; ++warp) value = combine(value, of_warp[warp]);
    return value;
  }

  template <class T>
  __device__ T sum(T value) {
    return reduce(value, [](T a, T b) { return a + b; });
  }

 private:
  int turn = 0;
};
