// TMA loads through tensor maps, from sm_90 on. One thread starts the copy of a whole box into swizzled
// rows of shared memory, with zeros for what lies outside the array. An arrival at the barrier must announce
// the box's bytes. Coordinates go from the innermost axis outward.
#pragma once

#include "common/pipeline.cuh"

// A `__grid_constant__` parameter, which the host encodes.
struct alignas(64) TensorMap {
  char opaque[128];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

#define COPY_TENSOR(RANK, MODE, COORDINATES, OFFSETS, ...)                                        \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global." MODE                       \
               ".mbarrier::complete_tx::bytes [%0], [%1, " COORDINATES "], [%2]" OFFSETS ";"      \
               :                                                                                  \
               : "r"(shared_address(target)), "l"(&map), "r"(barrier.address()), __VA_ARGS__      \
               : "memory")

__device__ inline void copy_box(void* target, const TensorMap& map, Mbarrier& barrier, int x, int y) {
  COPY_TENSOR("2d", "tile", "{%3, %4}", "", "r"(x), "r"(y));
}

__device__ inline void copy_box(void* target, const TensorMap& map, Mbarrier& barrier, int x, int y, int z) {
  COPY_TENSOR("3d", "tile", "{%3, %4, %5}", "", "r"(x), "r"(y), "r"(z));
}

__device__ inline void prefetch_box_to_l2(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(x), "r"(y), "r"(z));
}

// One tap of successive windows, which go on through rows and images. The first has its corner at `origins`,
// and the tap lies `offsets` from there. These two list the spatial axes from the outermost.
template <int RANK>
__device__ inline void copy_im2col(void* target, const TensorMap& map, Mbarrier& barrier, int channel,
                                   const int (&origins)[RANK], int image, const u16 (&offsets)[RANK]) {
  if constexpr (RANK == 1) {
    COPY_TENSOR("3d", "im2col", "{%3, %4, %5}", ", {%6}", "r"(channel), "r"(origins[0]), "r"(image),
                "h"(offsets[0]));
  } else if constexpr (RANK == 2) {
    COPY_TENSOR("4d", "im2col", "{%3, %4, %5, %6}", ", {%7, %8}", "r"(channel), "r"(origins[1]),
                "r"(origins[0]), "r"(image), "h"(offsets[1]), "h"(offsets[0]));
  } else {
    COPY_TENSOR("5d", "im2col", "{%3, %4, %5, %6, %7}", ", {%8, %9, %10}", "r"(channel), "r"(origins[2]),
                "r"(origins[1]), "r"(origins[0]), "r"(image), "h"(offsets[2]), "h"(offsets[1]),
                "h"(offsets[0]));
  }
}
#undef COPY_TENSOR
