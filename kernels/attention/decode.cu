// Decode attention (flash-decoding): one new token, split-KV, with the KV cache's update in the same launch.
// It is memory-bound, so it reads the KV cache exactly once.
//
// - A block serves all the query heads of a key/value head, as the rows of one small matrix. On tensor cores
//   the spare rows cost nothing, and the arithmetic is a small fraction of the time that the loads take.
// - Split-KV: the KV tiles go round-robin to as many blocks as are worth merging. That number comes from the
//   length on the device, so the cost never follows the capacity. Spare blocks exit.
// - A block keeps STAGES tiles in flight, and its warps divide the keys of each tile between them.
// - It reads the lengths and the first tiles of a KV cache while the previous kernel computes the queries.
// - Only the past's rows are ever read. The block that has the last tile puts the new row into it in shared
//   memory, and appends it. Where the present is another buffer, every tile is copied out of shared memory.
// - A sliding cache that evicts in place must not overwrite what another block has yet to read. Where one row
//   leaves, as on every step of a cache the size of its window, a tile's first row is saved for the last
//   block to write. Otherwise one block takes all of a head's tiles, in order.
// - The sequences of a paged cache share the blocks in proportion to their lengths.
// - The last block to finish merges the partial results by their row max and row sum. No block waits.
//
// Constants: those of context.cuh, tiles.cuh, online_softmax.cuh and warp_gemm.cuh, TILE_KEYS, BLOCK_ROWS,
// WARP_ROWS, KEY_WARPS, STAGES, SHARED_BYTES, RESIDENT_BLOCKS, PARTIAL_ROW_FLOATS.

#include "attention/heads.cuh"
#include "attention/partials.cuh"
#include "attention/ragged_grid.cuh"
#include "attention/warp_gemm.cuh"
#include "common/last_block.cuh"

constexpr int WARP_KEYS = TILE_KEYS / KEY_WARPS;
using Softmax = OnlineSoftmax<WARP_ROWS, WARP_KEYS>;

using NewRow = RowTile<1, Stored, STORED_DIM>;

static_assert(sizeof(PartialRow) == PARTIAL_ROW_FLOATS * sizeof(float));
constexpr int MERGED_AT_ONCE = 6;
constexpr int GATHERED_ROWS = STAGES * sizeof(CacheTiles) / sizeof(PartialRow);

struct Shared : Dequantizer<Stored> {
  RowTile<BLOCK_ROWS> queries;
  NewRow new_key, new_value;
  union {
    CacheTiles stages[STAGES];
    PartialRow partials[KEY_WARPS][BLOCK_ROWS];  // after the last tile
    PartialRow gathered[GATHERED_ROWS];          // from all of a head's blocks
  };
};

// A tile's first row, saved while a sliding cache shifts by one: it becomes the previous tile's last row.
struct BoundaryRow {
  Stored key[STORED_DIM], value[STORED_DIM];
};

// A head's boundary rows, one per tile. The address is computed where it is used, to save two registers.
struct BoundaryRows {
  const Ptr<BoundaryRow>& all;
  bool are_used;

  __device__ BoundaryRow* of(const HeadContext& ctx) const {
    const i64 head = i64(ctx.entry) * ctx.params.kv_heads.value + ctx.kv_head;
    return all + head * (u32(ctx.x.rows) / TILE_KEYS + 1);
  }
};

// Whether an unaligned BNHS cache shifts in place. Its skewed copies reach back into the previous tile.
__device__ inline bool shifts_skewed_lines(const HeadContext& ctx) {
  return ctx.shifts_in_place() && !decltype(CacheTiles::values)::is_aligned(ctx.past_values());
}

// The split-KV plan of one KV head: its range of rows, and how many blocks share their tiles.
struct KvSplit {
  int first, end, blocks;

  __device__ KvSplit(const HeadContext& ctx, int heads, int most_blocks) {
    const bool copies = ctx.copies_keys() || ctx.copies_values();
    first = (copies ? ctx.evicted : ctx.first_visible(ctx.last_position())) / TILE_KEYS * TILE_KEYS;
    end = copies ? int(ctx.x.rows) + ctx.evicted : ctx.end;
    if (!HAS_CACHE) end = max(ctx.visible_end(ctx.last_position()), first + 1);
    const u32 tiles = ceil_div<u32>(end - first, TILE_KEYS);
    // One block reads every partial result in the end. The time is least where that equals a block's share.
    const float results_per_tile = __fdividef(2 * TILE_KEYS * sizeof(T), heads * sizeof(float));
    const u32 useful = min(min(most_blocks, GATHERED_ROWS), int(__fsqrt_rz(tiles * results_per_tile)) + 1);
    const bool is_serial = (ctx.shifts_in_place() && ctx.evicted > 1) || shifts_skewed_lines(ctx);
    blocks = is_serial ? 1 : ceil_div(tiles, ceil_div(tiles, useful));
  }
};

__device__ inline void fetch_kv_tile(const HeadContext& ctx, int first, CacheTiles& tiles) {
  // Beyond the window, a cache that stays in place is not needed.
  const bool is_visible = first + TILE_KEYS > ctx.first_visible(ctx.last_position());
  const int kept = ctx.kept();
  tiles.keys.fetch(ctx.past_keys(), first, is_visible || ctx.copies_keys() ? kept : 0);
  tiles.values.fetch(ctx.past_values(), first, is_visible || ctx.copies_values() ? kept : 0);
}

// Puts the new row into the tile that starts at row `first`, and into the cache if this block `appends`.
template <class Tile>
__device__ inline void insert_new_row(const NewRow& fresh, int row, Tile& tile, int first,
                                      HeadCache<Stored> present, bool appends) {
  for (int channel = threadIdx.x; channel < STORED_DIM; channel += THREADS) {
    tile.at(row - first, channel) = fresh.at(0, channel);
    if (appends) Tile::at(present, row, channel) = fresh.at(0, channel);
  }
}

__device__ inline void save_boundary_row(const CacheTiles& tiles, BoundaryRow& saved) {
#pragma unroll 1
  for (int channel = threadIdx.x; channel < STORED_DIM; channel += THREADS) {
    saved.key[channel] = tiles.keys.at(0, channel);
    saved.value[channel] = tiles.values.at(0, channel);
  }
}

__device__ inline void write_boundary_rows(const HeadContext& ctx, const BoundaryRow* boundary) {
  const int count = int(ctx.x.rows) / TILE_KEYS * STORED_DIM;
#pragma unroll 4
  for (int index = threadIdx.x; index < count; index += THREADS) {
    const int tile = 1 + index / STORED_DIM, channel = index % STORED_DIM, row = tile * TILE_KEYS - 1;
    decltype(CacheTiles::keys)::at(ctx.present_keys(), row, channel) = boundary[tile].key[channel];
    decltype(CacheTiles::values)::at(ctx.present_values(), row, channel) = boundary[tile].value[channel];
  }
}

// Attends to the KV tiles from `first` on, `step` rows apart. Of the blocks that read a tile, one `writes` it
// to the present. If boundary rows are used, it writes only within the tile.
__device__ inline void mainloop(const HeadContext& ctx, Shared& shared, Softmax& softmax, int first_row,
                                int first, int step, int end, bool writes, BoundaryRows boundary) {
  const bool copies_keys = ctx.copies_keys(), copies_values = ctx.copies_values();
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) {
    if (first + stage * step < end) fetch_kv_tile(ctx, first + stage * step, shared.stages[stage]);
    commit_copies();
  }
  const int new_row = ctx.kept();
  const bool has_new_row =
      new_row < ctx.filled() && new_row >= first && u32(new_row - first) % step < TILE_KEYS;
  const int warp = warp_index();
  const int warp_row = warp / KEY_WARPS * WARP_ROWS, warp_key = warp % KEY_WARPS * WARP_KEYS;
  const MaskBounds<WARP_ROWS, WARP_KEYS> bounds(ctx, first_row + warp_row);

  if (HAS_CACHE) await_previous_kernel();
  shared.load_scales(ctx);
  load_queries(ctx, first_row, shared.queries);
  if (has_new_row) load_new_rows<1>(ctx, new_row, shared.new_key, shared.new_value);
  for (int stage = 0; first < end; first += step, stage = (stage + 1) % STAGES) {
    CacheTiles& tiles = shared.stages[stage];
    await_copies<STAGES - 1>();
    if (shifts_skewed_lines(ctx)) await_copies();
    __syncthreads();
    if (tiles.values.realign(ctx.past_values())) __syncthreads();
    if (has_new_row && u32(new_row - first) < TILE_KEYS) {
      insert_new_row(shared.new_key, new_row, tiles.keys, first, ctx.present_keys(), writes && !copies_keys);
      insert_new_row(shared.new_value, new_row, tiles.values, first, ctx.present_values(),
                     writes && !copies_values);
      __syncthreads();
    }
    const int target = first - ctx.evicted, low = boundary.are_used ? first : 0, high = end - ctx.evicted;
    if (writes && copies_keys) tiles.keys.store(ctx.present_keys(), target, low, high);
    if (writes && copies_values) tiles.values.store(ctx.present_values(), target, low, high);
    if (boundary.are_used) save_boundary_row(tiles, boundary.of(ctx)[first / TILE_KEYS]);

    const KeyTile& keys = shared.keys(tiles);
    const ValueTile& values = shared.values(tiles);
    if (warp_row < BLOCK_ROWS && bounds.sees_any(first + warp_key)) {
      Softmax::Scores scores;
      const WarpQueries<WARP_ROWS, BLOCK_ROWS> queries(shared.queries, warp_row);
      WarpGemms::qk(scores, queries, keys, warp_key);
      softmax.update(scores, ctx, bounds, first + warp_key);
      WarpGemms::pv(softmax.output, scores, values, warp_key);
    }
    __syncthreads();
    if (first + STAGES * step < end) fetch_kv_tile(ctx, first + STAGES * step, tiles);
    commit_copies();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attention_decode(const __grid_constant__ KernelOperands<Size> operands,
                     const __grid_constant__ Params params, Ptr<PartialRow> partials_at,
                     Ptr<u32> counters_at, const __grid_constant__ Ptr<BoundaryRow> boundary_at) {
  const Operands<i64>& x = resolve_operands(operands);
  // A task is up to BLOCK_ROWS query heads of one key/value head. Its blocks are `tasks` apart, so the blocks
  // that have work come first and spread over all the multiprocessors.
  const u32 kv_heads = params.kv_heads.value, row_tiles = ceil_div<u32>(params.group_size.value, BLOCK_ROWS);
  const u32 tasks = u32(x.batch) * kv_heads * row_tiles, entry_tasks = PAGED ? kv_heads * row_tiles : 1;
  const SequenceSlot slot = sequence_slot(x, 1, 1, blockIdx.x / entry_tasks);
  const u32 task = PAGED ? slot.entry * entry_tasks + blockIdx.x % entry_tasks : blockIdx.x % tasks;
  const u32 part = PAGED ? slot.index : blockIdx.x / tasks;
  const int first_row = task % row_tiles * BLOCK_ROWS;
  const int heads = min(params.group_size.value - first_row, BLOCK_ROWS);
  const u32 entry = task / row_tiles / kv_heads, kv_head = task / row_tiles % kv_heads;
  if (!HAS_CACHE) await_previous_kernel();
  const HeadContext ctx(x, params, entry, kv_head);
  if (HAS_CACHE && !ctx.lengths_are_valid()) return;
  const u32 most_blocks = PAGED ? slot.count : gridDim.x / tasks;
  const KvSplit split(ctx, min(params.group_size.value, BLOCK_ROWS), most_blocks);
  if (part >= split.blocks) return await_previous_kernel();

  Shared& shared = shared_as<Shared>();
  const int warp = warp_index(), warp_row = warp / KEY_WARPS * WARP_ROWS;
  Softmax softmax;
  const BoundaryRows boundary{boundary_at, ctx.shifts_in_place() && split.blocks > 1};
  mainloop(ctx, shared, softmax, first_row, split.first + part * TILE_KEYS, split.blocks * TILE_KEYS,
           split.end, first_row == 0, boundary);
  if (warp_row < heads)
    store_partials(softmax, &shared.partials[warp % KEY_WARPS][warp_row], heads - warp_row);
  __syncthreads();

  const auto store_output = [&](int row, int channel, const Partial& sum) {
    const QueryRow query = ctx.query_row(first_row + row);
    pack_at<4>(ctx.output(query) + channel) = sum.normalized(ctx, query.head);
  };
  const u32 slots_before = slot.first * entry_tasks + task % entry_tasks * slot.count;
  PartialRow* partials =  // [heads, split.blocks]
      partials_at + (PAGED ? slots_before : i64(task) * most_blocks) * BLOCK_ROWS;
  for_each_quad(heads, [&](int row, int channel) {
    const auto read = [&](int i) { return shared.partials[i][row].read(channel); };
    const Partial sum = merge_partials<KEY_WARPS>(KEY_WARPS, read);
    if (split.blocks == 1) {
      store_output(row, channel, sum);
    } else {
      partials[row * split.blocks + part].write(channel, sum);
    }
  });
  if (split.blocks == 1 || !is_last_block(counters_at + task, split.blocks)) return;
  if (boundary.are_used) write_boundary_rows(ctx, boundary.of(ctx));
  const int rows_at_once = GATHERED_ROWS / split.blocks;
#pragma unroll 1
  for (int first = 0; first < heads; first += rows_at_once) {
    const int rows = min(heads - first, rows_at_once);
    gather_partials(shared.gathered, partials + first * split.blocks, rows * split.blocks);
    for_each_quad(rows, [&](int row, int channel) {
      const auto read = [&](int i) { return shared.gathered[row * split.blocks + i].read(channel); };
      store_output(first + row, channel, merge_partials<MERGED_AT_ONCE>(split.blocks, read));
    });
    __syncthreads();
  }
}
