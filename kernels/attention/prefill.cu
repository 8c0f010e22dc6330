// Prefill attention as in FlashAttention-2 (Dao, 2023), for a KV cache that already holds the new tokens, or
// for no cache. It is compute-bound on its two GEMMs, QK^T and PV, with an online softmax between them.
//
// - A block has BLOCK_ROWS stacked query rows, and a warp WARP_ROWS of them. A large call gives a warp 32,
//   because with 16 the tensor cores would outrun shared memory. Queries stay in registers where they fit.
// - A tile's values load during its QK^T, and the next keys load during its PV.
// - A block visits only the tiles that some row sees, and masks only those that some row does not see whole.
// - The last rows see the most keys, so their blocks start first and the short ones fill the end.
// - Few rows still fill the device. KEY_WARPS warps can share their rows and divide the keys of each tile.
//   Spare blocks divide a long run of tiles by the length on the device (split-KV), and the last one merges.
//   The sequences of a paged cache share the spare blocks in proportion to their lengths.
// - In 3xTF32, a block that meets an infinity, a NaN or an overflow does its keys again on CUDA cores.
//
// Constants: those of context.cuh, tiles.cuh, online_softmax.cuh and warp_gemm.cuh, TILE_KEYS, WARP_ROWS,
// KEY_WARPS, FEWEST_TILES_TO_SPLIT, MERGES_PER_TILE, STATE_ROW_FLOATS, SHARED_BYTES, RESIDENT_BLOCKS.

#include "attention/query_tile.cuh"
#include "attention/ragged_grid.cuh"
#include "attention/warp_gemm.cuh"
#include "common/last_block.cuh"

constexpr int BLOCK_ROWS = WARPS / KEY_WARPS * WARP_ROWS, WARP_KEYS = TILE_KEYS / KEY_WARPS;
static_assert(KEY_WARPS == 1 || KEY_WARPS == WARPS);

using Softmax = OnlineSoftmax<WARP_ROWS, WARP_KEYS>;
static_assert(sizeof(Softmax::State) == WARP_ROWS * STATE_ROW_FLOATS * sizeof(float));
using WarpBounds = MaskBounds<WARP_ROWS, WARP_KEYS>;
constexpr int QUERY_REGISTERS = WARP_ROWS * PADDED_DIM * sizeof(T) / (4 * WARP);
constexpr int SPARE_REGISTERS = (MAY_HAVE_BIAS || MAY_HAVE_SOFTCAP || HAS_FILL) && WARP_ROWS > 16 ? 16 : 32;
constexpr bool HOLDS_QUERIES = USES_TENSOR_CORES && !SPLITS_TF32 && QUERY_REGISTERS <= SPARE_REGISTERS;
using Queries = WarpQueries<WARP_ROWS, BLOCK_ROWS, HOLDS_QUERIES>;

__device__ inline int warp_row() { return warp_index() / KEY_WARPS * WARP_ROWS; }

// Up to BLOCK_ROWS rows of one key/value head. Its blocks are `count` apart, so those with work come first.
struct Task {
  u32 count, index, part;
  int entry, kv_head, first_row;

  __device__ Task(const Operands<i64>& x, const Params& params) {
    const u32 kv_heads = params.kv_heads.value;
    const u32 row_tiles = ceil_div<u32>(u32(x.width) * params.group_size.value, BLOCK_ROWS);
    count = u32(x.batch) * kv_heads * row_tiles;
    index = blockIdx.x % count, part = blockIdx.x / count;
    entry = index / kv_heads / row_tiles, kv_head = index % kv_heads;
    first_row = (row_tiles - 1 - index / kv_heads % row_tiles) * BLOCK_ROWS;
  }

  // For a paged cache. A sequence's `count` tasks are numbered from its first spare block on.
  __device__ Task(const HeadContext& ctx, const SequenceSlot& slot) : entry(ctx.entry), kv_head(ctx.kv_head) {
    const u32 kv_heads = ctx.params.kv_heads.value;
    const u32 row_tiles = max(ceil_div<u32>(ctx.real_rows(), BLOCK_ROWS), 1u), tile = slot.index % row_tiles;
    count = kv_heads * row_tiles;
    index = (slot.first_spare + tile) * kv_heads + kv_head, part = slot.index / row_tiles;
    first_row = (row_tiles - 1 - tile) * BLOCK_ROWS;
  }
};

// The split-KV range of keys that this block takes, and how many blocks share its task.
struct KvSplit : KeyRange {
  int parts = 1;

  __device__ KvSplit(const HeadContext& ctx, const Task& task, u32 most_parts)
      : KeyRange(ctx.visible_keys(task.first_row, BLOCK_ROWS)) {
    const int tiles = this->tiles();
    if (KEY_WARPS > 1 || most_parts < 2 || tiles < FEWEST_TILES_TO_SPLIT) return;
    // The time is least where a split takes as long as merging all of them.
    const int each = ceil_div<u32>(tiles, min(most_parts, u32(__fsqrt_rz(MERGES_PER_TILE * tiles))));
    parts = ceil_div<u32>(tiles, each);
    first += task.part * each * TILE_KEYS;
    end = min(end, first + each * TILE_KEYS);
  }
};

// Besides the tiles, it holds the block's bookkeeping, for which the GEMMs leave no registers.
struct Shared : Dequantizer<Stored> {
  RowTile<BLOCK_ROWS> queries;
  CacheTiles tiles;
  Task task;
  KvSplit split;
  HeadExtent extent;
  HeadCache<const Stored> keys_at, values_at;
  WarpBounds bounds[WARPS];
};

// Starts copying the first key tile and the first value tile, each as one cp.async group.
__device__ inline void fetch_first_tiles(const HeadContext& ctx, KeyRange keys, CacheTiles& tiles) {
  tiles.keys.fetch(ctx.all_keys(), keys.first, keys.end);
  commit_copies();
  tiles.values.fetch(ctx.all_values(), keys.first, keys.end);
  commit_copies();
}

// Loads the queries and the first key tile, and starts the copy of the first value tile.
__device__ inline void prologue(const HeadContext& ctx, const Task& task, const KvSplit& split,
                                Shared& shared) {
  if (!HAS_CACHE) fetch_queries<BLOCK_ROWS>(ctx, task.first_row, shared.queries);  // no norm or rotation
  fetch_first_tiles(ctx, split, shared.tiles);
  shared.load_scales(ctx);
  if (HAS_CACHE) load_queries(ctx, task.first_row, shared.queries);
  const WarpBounds bounds(ctx, task.first_row + warp_row());
  if (threadIdx.x % WARP == 0) shared.bounds[threadIdx.x / WARP] = bounds;
  if (threadIdx.x == 0) {
    shared.task = task, shared.split = split, shared.extent = ctx;
    shared.keys_at = ctx.all_keys(), shared.values_at = ctx.all_values();
  }
  await_copies<1>();
  __syncthreads();
}

// Runs QK^T, softmax and PV over the block's KV tiles. In 3xTF32 it returns whether this lane's sums are
// finite. It ends with a barrier and no copy in flight, for which a split with no keys takes one iteration.
template <class Gemms>
__device__ inline bool mainloop(const Operands<i64>& x, const Params& params, Shared& shared,
                                Softmax& softmax) {
  CacheTiles& tiles = shared.tiles;
  const Queries queries(shared.queries, warp_row());
  const WarpBounds& bounds = shared.bounds[warp_index()];
  const int warp_key = warp_index() % KEY_WARPS * WARP_KEYS;
  int next = shared.split.first;
  bool is_finite = true;
  do {
    const int first = next;
    next += TILE_KEYS;
    const bool has_work = warp_uniform(bounds.sees_any(first + warp_key));
    Softmax::Scores scores;
    const KeyTile& keys = shared.keys(tiles);
    if (has_work) Gemms::qk(scores, queries, keys, warp_key);
    if constexpr (SPLITS_TF32) is_finite &= scores.is_finite();
    await_copies();
    __syncthreads();
    if (warp_uniform(next < shared.split.end)) tiles.keys.fetch(shared.keys_at, next, shared.split.end);
    commit_copies();

    if (tiles.values.realign(shared.values_at)) __syncthreads();
    const ValueTile& values = shared.values(tiles);
    if (has_work) softmax.update(scores, HeadContext(x, params, shared.extent), bounds, first + warp_key);
    // The second vote keeps the two apart. As one, they would hold each probability both rounded and not.
    if (warp_uniform(has_work)) Gemms::pv(softmax.output, scores, values, warp_key);
    await_copies();
    __syncthreads();
    if (warp_uniform(next < shared.split.end)) tiles.values.fetch(shared.values_at, next, shared.split.end);
    commit_copies();
  } while (warp_uniform(next < shared.split.end));
  return is_finite && softmax.output.is_finite();
}

// Merges a task's split-KV results into one warp per row, and returns whether this is such a warp.
__device__ inline bool merge_splits(const HeadContext& ctx, const Task& task, int parts, Softmax& softmax,
                                    Softmax::State* partials, u32* counters) {
  const int warp = warp_index();
  if constexpr (KEY_WARPS > 1) {
    static_assert(KEY_WARPS == 1 || KEY_WARPS * sizeof(Softmax::State) <= sizeof(CacheTiles));
    Softmax::State* of_warps = reinterpret_cast<Softmax::State*>(&shared_as<Shared>().tiles);
    if (warp > 0) softmax.save(of_warps[warp]);
    __syncthreads();
    if (warp > 0) return false;
#pragma unroll 1
    for (int other = 1; other < KEY_WARPS; ++other) softmax.add(of_warps[other]);
  } else if (parts > 1) {
    partials += task.index * WARPS + warp;
    const bool has_rows = task.first_row + warp * WARP_ROWS < ctx.real_rows();
    if (has_rows) softmax.save(partials[task.part * task.count * WARPS]);
    if (!is_last_block(counters + task.index, parts)) return false;
    softmax.clear();  // the order of the sum must not depend on which block came last
#pragma unroll 1
    for (int part = 0; has_rows && part < parts; ++part) softmax.add(partials[part * task.count * WARPS]);
  }
  return true;
}

// `partials_at` has room for the warps of `slots` blocks, and `counters_at` for as many tasks.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attention_prefill(const __grid_constant__ KernelOperands<Size> operands,
                      const __grid_constant__ Params params, Ptr<Softmax::State> partials_at,
                      Ptr<u32> counters_at, Value<u32> slots) {
  const Operands<i64>& x = resolve_operands(operands);
  if (PAGED) await_previous_kernel();
  const u32 kv_heads = params.kv_heads.value;
  const SequenceSlot slot = sequence_slot(x, params.group_size.value, BLOCK_ROWS, blockIdx.x / kv_heads);
  const Task task =
      PAGED ? Task(HeadContext(x, params, slot.entry, blockIdx.x % kv_heads), slot) : Task(x, params);
  const u32 most_parts = max((PAGED ? slot.spares * kv_heads : slots.value) / task.count, 1u);
  if (!PAGED) await_previous_kernel();
  if (warp_uniform(task.part >= most_parts)) return;
  const HeadContext ctx(x, params, task.entry, task.kv_head);
  if (PAGED && warp_uniform(ctx.count == 0)) return;  // another launch takes this sequence
  if (HAS_CACHE && !ctx.lengths_are_valid()) return;
  const KvSplit split(ctx, task, most_parts);
  if (warp_uniform(task.part >= split.parts)) return;

  Shared& shared = shared_as<Shared>();
  prologue(ctx, task, split, shared);
  Softmax softmax;
  const bool is_finite = mainloop<WarpGemms>(x, params, shared, softmax);
  if constexpr (SPLITS_TF32) {
    if (!__syncthreads_and(is_finite)) {
      fetch_first_tiles(HeadContext(x, params, shared.extent), shared.split, shared.tiles);
      await_copies<1>();
      __syncthreads();
      softmax.clear();
      mainloop<WarpGemmsOn<false>>(x, params, shared, softmax);
    }
  }
  const HeadContext final_ctx(x, params, shared.extent);
  if (merge_splits(final_ctx, shared.task, shared.split.parts, softmax, partials_at, counters_at)) {
    store_output(final_ctx, softmax, shared.queries, shared.task.first_row, warp_row());
  }
}
