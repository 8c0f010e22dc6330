// A window that slides over the spatial axes of [images, channels, ...], as in gpurt/prims/sliding_window.py.
//
// Positions along one axis have 32 bits, which the host guarantees. Offsets in memory have 64.
//
// Constants: RANK, the number of spatial axes.
#pragma once

#include "common/divmod.cuh"

constexpr int LAST = RANK - 1;

// An argument that is the same in every run of a plan. Unlike a `Size`, it takes no load and no register.
struct Fixed {
  i64 value, no_slot;
  __device__ operator int() const { return value; }
};

struct Axis {
  Size input, output;
  Fixed taps, stride, dilation;
  Size pad;
};

struct Window {
  Axis axes[RANK];
};

__device__ inline bool is_within(int position, int length) { return u32(position) < u32(length); }

// Steps through a box in C order, and returns false when it is back at the start.
template <class Extent>
__device__ inline bool advance(int (&index)[RANK], Extent extent) {
#pragma unroll
  for (int axis = LAST; axis >= 0; --axis) {
    if (++index[axis] < extent(axis)) return true;
    index[axis] = 0;
  }
  return false;
}
