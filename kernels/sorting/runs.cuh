// What the two kernels of the merge sort share.
//
// An element is sorted as a key, which orders as an unsigned integer, and its position in the row. Ties go to
// the lower position, so no two entries are equal, and any correct sort of them is stable.
#pragma once

#include "common.cuh"

// A row as sorted runs, each of `span` neighbouring elements. Only the first `wanted` of the whole row are
// asked for, so no run keeps more than that.
struct Runs {
  i64 length, span, wanted;

  __device__ i64 count() const { return ceil_div(length, span); }
  __device__ i64 stride() const { return min(min(span, length), wanted); }
  __device__ i64 size_of(i64 run) const { return min(stride(), length - run * span); }
};
