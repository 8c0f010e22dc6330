// Fast integer division and remainder, for turning a flat index into coordinates.
#pragma once

#include "common.cuh"

// Out of line, since few tensors need it and its code is long.
__device__ __noinline__ inline u64 long_quotient(u64 dividend, u64 divisor) { return dividend / divisor; }

// Divides `index` by `extent` in place, and returns the remainder. Most fit 32 bits, which is far cheaper.
__device__ inline i64 divmod(i64& index, i64 extent) {
  const i64 above = (index | extent) >> 32 ? long_quotient(index, extent) : u32(index) / u32(extent);
  const i64 coordinate = index - above * extent;
  index = above;
  return coordinate;
}

// A divisor with a precomputed reciprocal, so that each division costs a multiplication.
class FastDivmod {
 public:
  FastDivmod() = default;
  __device__ FastDivmod(i64 extent) : extent(extent), inverse(0xffffffff / max(u32(extent), 1u)) {}

  // For an extent that has 32 bits too.
  __device__ u32 divmod(u32& index) const {
    const u32 estimate = __umulhi(index, inverse), rest = index - estimate * u32(extent);
    const bool is_short = rest >= u32(extent);  // by one at most
    index = estimate + is_short;
    return is_short ? rest - u32(extent) : rest;
  }

  __device__ i64 divmod(i64& index) const {
    const i64 whole = index;
    if ((index | extent) >> 32) return whole - (index = long_quotient(whole, extent)) * extent;
    u32 above = index;
    const u32 coordinate = divmod(above);
    index = above;
    return coordinate;
  }

 private:
  i64 extent;
  u32 inverse;
};
