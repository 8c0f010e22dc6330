// Turns a flat index into coordinates.
#pragma once

#include "common.cuh"

// Takes the last coordinate off a flat index. Most indices fit 32 bits, where division is far cheaper.
__device__ inline i64 peel(i64& index, i64 extent) {
  const i64 above = (index | extent) >> 32 ? index / extent : i64(u32(index) / u32(extent));
  const i64 coordinate = index - above * extent;
  index = above;
  return coordinate;
}

// An extent that many indices are divided by, each at the cost of a multiplication.
class Divisor {
 public:
  Divisor() = default;
  __device__ Divisor(u32 extent) : extent(extent), inverse(0xffffffff / extent) {}

  __device__ u32 peel(u32& index) const {
    const u32 estimate = __umulhi(index, inverse), rest = index - estimate * extent;
    const bool is_short = rest >= extent;  // by one at most
    index = estimate + is_short;
    return is_short ? rest - extent : rest;
  }

 private:
  u32 extent, inverse;
};
