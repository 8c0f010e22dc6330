// Deals the thread blocks of a KV head to the packed sequences of a paged step, with no padding.
//
// The blocks of a head are its slots. Each sequence has consecutive ones: enough for its tiles of rows, and a
// share of the spare slots, for split-KV, in proportion to its length. Its first slot is a formula of two
// running sums, so a block finds its sequence by binary search and no kernel has to build a schedule.
// Rounding leaves a sequence at most one slot too many.
#pragma once

#include "attention/context.cuh"

// One slot, among those of its sequence. Past the last sequence's slots, `index` is `count` or more.
struct SequenceSlot {
  int entry;
  u32 first, index, count;
  u32 first_spare, spares;  // its share of the spare slots
};

class RaggedGrid {
 public:
  __device__ RaggedGrid(const Operands<i64>& x, u32 token_rows, u32 tile_rows)
      : x(x), token_rows(token_rows), tile_rows(tile_rows) {}

  __device__ u32 slots() const { return tile_slots_before(x.batch, x.width) + u32(paging_of(x).spare_slots); }

  __device__ SequenceSlot locate(u32 slot) const {
    const Paging<i64>& paging = paging_of(x);
    const float spares_per_block = __fdividef(u32(paging.spare_slots) + 0.5f, paging.blocks_before[x.batch]);
    const auto spares_before = [&](int entry) { return u32(paging.blocks_before[entry] * spares_per_block); };
    const auto first_slot = [&](int entry) {
      return tile_slots_before(entry, paging.starts[entry]) + spares_before(entry);
    };
    int low = 0;
#pragma unroll 1
    for (int high = x.batch; high - low > 1;) {
      const int middle = (low + high) / 2;
      const bool has_begun = first_slot(middle) <= slot;
      low = has_begun ? middle : low, high = has_begun ? high : middle;
    }
    const u32 first = first_slot(low), spare = spares_before(low);
    return {low, first, slot - first, first_slot(low + 1) - first, spare, spares_before(low + 1) - spare};
  }

 private:
  // A sequence of r rows needs 1 + (r - 1) / tile_rows tiles, and floors add up to no more than their sum's.
  __device__ u32 tile_slots_before(u32 entry, u32 tokens) const {
    const bool takes_one_tile_each = paging_of(x).most_tokens * token_rows <= tile_rows;
    return entry + (takes_one_tile_each ? 0 : (tokens * token_rows - entry) / tile_rows);
  }

  const Operands<i64>& x;
  const u32 token_rows, tile_rows;
};

// Locates a slot if the cache is PAGED. A sequence has `token_rows` rows per token, in tiles of `tile_rows`.
__device__ inline SequenceSlot sequence_slot(const Operands<i64>& x, u32 token_rows, u32 tile_rows,
                                             u32 slot) {
  return PAGED ? RaggedGrid(x, token_rows, tile_rows).locate(slot) : SequenceSlot{};
}
