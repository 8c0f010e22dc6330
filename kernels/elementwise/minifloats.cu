// Dequantizes a matrix of float8 or packed float4 values, with a scale for each row and each of its blocks.
//
// Stores are most of the traffic, so each thread takes a few neighbouring values of one row, and does one
// coalesced vector load and store. They share a scale unless the blocks are an odd size.
//
// Needs: T, Stored and its BITS, Scale, BLOCK_SIZE, and VALUES, the values for one thread.
#include "common.cuh"

constexpr int PER_BYTE = 8 / BITS;

extern "C" __global__ void dequantize_minifloats(Ptr<const u8> packed_at, Ptr<const Scale> scales_at,
                                                 Ptr<const float> row_scales_at, Ptr<T> result_at,
                                                 Size row_count, Size row_length) {
  await_previous_kernel();
  const u8* const packed = packed_at;
  const Scale* const scales = scales_at;
  const float* const row_scales = row_scales_at;
  T* const result = result_at;
  const i64 rows = row_count, k = row_length;
  const i64 tasks_per_row = ceil_div(k, i64(VALUES)), blocks = ceil_div(k, i64(BLOCK_SIZE));

  for (i64 task = thread_index(); task < rows * tasks_per_row; task += thread_count()) {
    const i64 row = task / tasks_per_row, column = task % tasks_per_row * VALUES, first = row * k + column;
    const int count = min(k - column, i64(VALUES));
    const auto bytes = load_pack<VALUES / PER_BYTE>(packed + first / PER_BYTE, count / PER_BYTE);
    const float row_scale = row_scales[row];
    Pack<T, VALUES> values;
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      const i64 block = (BLOCK_SIZE % VALUES == 0 ? column : column + min(i, count - 1)) / BLOCK_SIZE;
      Stored value;
      value.code = bytes[i / PER_BYTE] >> (i % PER_BYTE * BITS) & ((1 << BITS) - 1);
      values[i] = narrow<T>(widen(value) * (widen(scales[row * blocks + block]) * row_scale));
    }
    store_pack(result + first, values, count);
  }
}
