// The binary operator of a reduction, a scan or a scatter.
//
// Needs: OP, and its values SUM, PRODUCT, MAX, MIN and LOG_SUM_EXP.
#pragma once

#include "elementwise/scalar.cuh"

template <class T>
__device__ inline T combine(T a, T b) {
  if constexpr (OP == SUM) return a + b;
  if constexpr (OP == PRODUCT) return a * b;
  if constexpr (OP == MAX) return scalar::maximum(a, b);
  if constexpr (OP == MIN) return scalar::minimum(a, b);
  // Equal infinities have no difference.
  if constexpr (OP == LOG_SUM_EXP) return scalar::maximum(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b)));
}
