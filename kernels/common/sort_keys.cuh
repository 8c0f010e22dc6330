// Radix-sort keys: maps numbers to unsigned integers of the same order. -0 equals 0, and NaN is the largest.
#pragma once

#include "common.cuh"

template <class Bits>
__device__ inline Bits key_of_float(Bits bits) {
  constexpr int TOP = 8 * sizeof(Bits) - 1;
  return bits ^ (-(bits >> TOP) | Bits(1) << TOP);
}

template <class Number>
__device__ inline auto key_of(Number x) {
  if constexpr (is_same<Number, float>) {
    return x != x ? ~0u : key_of_float<u32>(x == 0 ? 0 : __float_as_uint(x));
  } else if constexpr (is_same<Number, double>) {
    return x != x ? ~0ull : key_of_float<u64>(x == 0 ? 0 : __double_as_longlong(x));
  } else if constexpr (sizeof(Number) == 8) {
    return u64(x) ^ u64(Number(-1) < 0) << 63;
  } else {
    return u32(x) ^ u32(Number(-1) < Number(0)) << 31;
  }
}
