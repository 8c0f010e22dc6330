// Checks a step's sequence lengths and block table once, so that no layer's attention has to read the whole
// table. gpurt/prims/attention/block_table.py defines the inputs and the outputs.
//
// It is one thread block. Its warps take a sequence each to find the last unmapped block, and the first warp
// then sums the sequences' blocks and reports the first bad length.
//
// Constants: THREADS, NOWHERE.

#include "common.cuh"

struct Sequences {
  const i32 *starts, *past_lengths;
  i64 batch, tokens, longest;
  u32 block_size;

  __device__ bool has_valid_start(int sequence) const {
    const i64 start = starts[sequence], next = starts[sequence + 1];
    return start < next && (sequence > 0 || start == 0) && (sequence + 1 < batch || next == tokens);
  }

  // The blocks that hold a sequence after this step, or 0 if its lengths are bad.
  __device__ int blocks(int sequence) const {
    const i64 past = past_lengths[sequence], end = past + starts[sequence + 1] - starts[sequence];
    return has_valid_start(sequence) && past >= 0 && end <= longest ? ceil_div<u32>(end, block_size) : 0;
  }
};

__device__ inline int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % WARP >= distance) value += before;
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    scan_block_table(Ptr<const i32> starts, Ptr<const i32> past_lengths, Ptr<const i32> table_at,
                     Ptr<i32> blocks_before_at, Ptr<i32> mapped_from_at, Size batch, Size table_width,
                     Size tokens, Size blocks, Size block_size, Size longest, Check bad_starts,
                     Check bad_past) {
  const i64 width = table_width;
  const u32 cache_blocks = min(i64(blocks), i64(NOWHERE)), lane = threadIdx.x % WARP;
  const i64 most_tokens = min(i64(longest), width * block_size);
  const Sequences sequences{starts, past_lengths, batch, tokens, most_tokens, u32(block_size)};
  const i32* table = table_at;
  i32 *blocks_before = blocks_before_at, *mapped_from = mapped_from_at;
  await_previous_kernel();

  for (int sequence = threadIdx.x / WARP; sequence < sequences.batch; sequence += THREADS / WARP) {
    const int used = sequences.blocks(sequence);
    int first_mapped = 0;
#pragma unroll 4
    for (int block = lane; block < used; block += WARP) {
      if (u32(table[sequence * width + block]) >= cache_blocks) first_mapped = block + 1;
    }
    first_mapped = warp_reduce(first_mapped, [](int a, int b) { return max(a, b); });
    if (lane == 0) mapped_from[sequence] = used ? first_mapped * sequences.block_size : NOWHERE;
  }

  if (threadIdx.x >= WARP) return;
  if (lane == 0) blocks_before[0] = 0;
  for (int first = 0, total = 0; first < sequences.batch; first += WARP) {
    const int sequence = first + lane;
    const bool exists = sequence < sequences.batch;
    const int used = exists ? sequences.blocks(sequence) : 0, sum = total + warp_inclusive_sum(used);
    if (exists) blocks_before[sequence + 1] = sum;
    total = __shfl_sync(ALL_LANES, sum, WARP - 1);
    if (lane + 1 != __ffs(__ballot_sync(ALL_LANES, exists && !used))) continue;
    if (sequences.has_valid_start(sequence)) {
      bad_past.fail(sequences.past_lengths[sequence]);
    } else {
      bad_starts.fail(sequences.starts[sequence + (sequence > 0 || sequences.starts[0] == 0)]);
    }
  }
}
