// Tensor maps, in the layout that driver/tensor_maps.py gives them, and the boxes that they describe.
#pragma once
#include "machine.h"

struct TensorMap {
  static constexpr u32 MAGIC = 0x70616d74, MAX_RANK = 5;

  u64 address;
  u32 magic;
  u8 rank, element_bytes, rounds_to_tf32, is_im2col;
  u64 strides[MAX_RANK - 1];  // in bytes, from the second axis on. The innermost axis comes first.
  u32 sizes[MAX_RANK];
  u16 box[MAX_RANK];  // for im2col, the channels and the pixels
  u8 steps[MAX_RANK];
  u8 swizzle_bytes;
  s16 lower[MAX_RANK - 2], upper[MAX_RANK - 2];  // im2col's corners

  u32 row_bytes() const { return box[0] * element_bytes; }

  u32 rows() const {
    u32 count = box[1];
    for (u32 axis = 2; axis < rank && !is_im2col; axis++) count *= box[axis];
    return count;
  }

  // The last position of an im2col window along a spatial axis.
  s64 last_window(u32 axis) const { return s64{sizes[axis]} - 1 + upper[axis - 1]; }

  // Steps to the next row of the box that starts at `first`.
  void advance(s64* at, const s64* first) const {
    for (u32 axis = 1; axis < rank; axis++) {
      at[axis] += steps[axis];
      if (axis + 1 == rank) return;
      if (is_im2col ? at[axis] <= last_window(axis) : at[axis] < first[axis] + box[axis]) return;
      at[axis] = is_im2col ? lower[axis - 1] : first[axis];
    }
  }

  // Where a row's element 0 lies, or 0 if the row is outside the tensor.
  u64 row_address(const s64* at, const s64* offsets) const {
    u64 row = address;
    for (u32 axis = 1; axis < rank; axis++) {
      s64 position = at[axis] + offsets[axis];
      if (position < 0 || position >= sizes[axis]) return 0;
      row += position * strides[axis - 1];
    }
    return row;
  }

  u32 swizzled(u32 at) const { return swizzle_bytes ? at ^ (at / 128 * 16 & (swizzle_bytes - 1)) : at; }
};
