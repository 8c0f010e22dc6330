// Split-K with a deterministic reduction, for the GEMV and the `mma.sync` GEMM. Where a GEMM's output tiles
// would leave multiprocessors idle, the thread blocks along y each take a part of K. Each writes its partial
// sums to a workspace, and the last to finish adds them in a fixed order and runs the epilogue.
//
// The wgmma main loop and conv/implicit_gemm.cu reduce in the same way, from their own register layouts.
#pragma once

#include "common/last_block.cuh"

struct SplitK {
  Ptr<float> partials;  // [blocks along x, splits, capacity, the sums of an element]
  Ptr<u32> counters;

  // The range of `count` units of K that this block takes.
  __device__ static int begin(int count) { return count * blockIdx.y / gridDim.y; }
  __device__ static int end(int count) { return count * (blockIdx.y + 1) / gridDim.y; }

  // Calls `epilogue(element, sums)` for `count` elements, of which `own(element)` gives this block's sums.
  template <int N, class Own, class Epilogue>
  __device__ void reduce(int count, int capacity, Own own, Epilogue epilogue) const {
    using Sums = Pack<float, N>;
    const u32 splits = gridDim.y;
    Sums* const published = reinterpret_cast<Sums*>(&partials[0]) + blockIdx.x * splits * capacity;
    if (splits > 1) {
      for (int element = threadIdx.x; element < count; element += blockDim.x) {
        published[blockIdx.y * capacity + element] = own(element);
      }
      if (!is_last_block(counters + blockIdx.x, splits)) return;
    }
    for (int element = threadIdx.x; element < count; element += blockDim.x) {
      Sums sums{};
      if (splits == 1) {
        sums = own(element);
      } else {
#pragma unroll 4
        for (u32 split = 0; split < splits; ++split) {
          const Sums part = published[split * capacity + element];
#pragma unroll
          for (int i = 0; i < N; ++i) sums[i] += part[i];
        }
      }
      epilogue(element, sums);
    }
  }
};

// For a kernel whose blocks always take all of K.
struct NoSplitK {
  __device__ static int begin(int /*count*/) { return 0; }
  __device__ static int end(int count) { return count; }

  template <int N, class Own, class Epilogue>
  __device__ void reduce(int count, int /*capacity*/, Own own, Epilogue epilogue) const {
    for (int element = threadIdx.x; element < count; element += blockDim.x) epilogue(element, own(element));
  }
};
