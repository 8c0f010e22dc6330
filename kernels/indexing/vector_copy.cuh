// For kernels that copy rows as raw bytes: picks the vector type at run time, so that one kernel serves all.
#pragma once

#include "common.cuh"

// Calls `copy.run<Vector>()` with a type of that size, which is a power of two up to 16.
template <int BYTES = 16, class Copy>
__device__ inline void dispatch_vector_type(int bytes, const Copy& copy) {
  if constexpr (BYTES > 1) {
    if (bytes < BYTES) return dispatch_vector_type<BYTES / 2>(bytes, copy);
  }
  if constexpr (BYTES >= 4) {
    copy.template run<Pack<u32, BYTES / 4>>();
  } else {
    copy.template run<Pack<u8, BYTES>>();
  }
}
