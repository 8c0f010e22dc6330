// Dequantizes 4-bit values through a lookup table (a codebook), with a scale for each block of them.
//
// Stores are most of the traffic, so each thread does one coalesced vector store. The table is in shared
// memory, with its entries in different banks, so lookups have no bank conflicts.
//
// Needs: T, LEVELS, BLOCK_SIZE, and CODES, the values for one thread.
#include "common.cuh"

extern "C" __global__ void dequantize_codebook(Ptr<const u8> packed_at, Ptr<const T> scales_at,
                                               Ptr<const float> levels_at, Ptr<T> result_at, Size size) {
  __shared__ float table[LEVELS];
  await_previous_kernel();
  const u8* const packed = packed_at;
  const T* const scales = scales_at;
  const float* const levels = levels_at;
  T* const result = result_at;
  if (threadIdx.x < LEVELS) table[threadIdx.x] = levels[threadIdx.x];
  __syncthreads();

  for (i64 first = thread_index() * CODES, end = size; first < end; first += thread_count() * CODES) {
    const int count = min(end - first, i64(CODES));
    const Pack<u8, CODES / 2> bytes = load_pack<CODES / 2>(packed + first / 2, ceil_div(count, 2));
    const float scale = widen(scales[first / BLOCK_SIZE]);
    Pack<T, CODES> values;
#pragma unroll
    for (int i = 0; i < CODES; ++i) {
      const int code = i % 2 == 0 ? bytes[i / 2] >> 4 : bytes[i / 2] & 15;
      values[i] = narrow<T>(table[code] * scale);
    }
    store_pack(result + first, values, count);
  }
}
