// For kernels that round their sums to half precision on the way to the epilogue.
#pragma once

// What to round in place of a sum. A `Chain` that scales its sums down has an overload that does a part of
// that first, so that they stay in range.
template <class Epilogue, class Sum>
__device__ inline Sum to_stage(const Epilogue&, Sum sum) {
  return sum;
}
