// Prefill attention as in FlashAttention-3 (Shah et al., 2024): persistent, warp-specialised, on wgmma.
//
// - Blocks are persistent. A task is BLOCK_ROWS stacked query rows of one KV head, and a block takes the next
//   from a counter. The longest come first, within sections of as many heads as L2 holds.
// - One warpgroup, the producer, plans each task and copies its tiles into rings of STAGES. It uses cp.async,
//   which takes any strides and zero-fills dead rows. It runs ahead into the next task, so Q has two buffers.
// - Each of the CONSUMERS has 64 rows. It starts one tile's QK^T together with the previous tile's PV, and
//   does the softmax while that PV runs. With PING_PONG they take turns at the tensor cores, so that one's
//   softmax runs under the others' GEMMs.
// - Tasks are handed over through named barriers, and only tiles through mbarriers. So if a wait expires, all
//   warpgroups still agree on what there is to do, and finish.
//
// Constants: those of context.cuh, tiles.cuh and online_softmax.cuh, CONSUMERS, WARPGROUP_ROWS, STAGES,
// PING_PONG.

#include "attention/query_tile.cuh"
#include "attention/ragged_grid.cuh"
#include "attention/warpgroup_gemm.cuh"

static_assert(THREADS == WARPGROUP);
constexpr int BLOCK_ROWS = CONSUMERS * WARPGROUP_ROWS, BLOCK_THREADS = (1 + CONSUMERS) * WARPGROUP;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
constexpr u32 L2_BYTES_FOR_KV = 24 << 20;

using Softmax = OnlineSoftmax<16, TILE_KEYS>;
using QueryTile = SwizzledRows<BLOCK_ROWS>;
using Cursor = RingCursor<STAGES>;

struct Task {
  bool exists;  // false after the last
  HeadExtent extent;
  int first_row;
  KeyRange keys;
  Softmax::Bounds bounds[CONSUMERS * WARPS];
};

struct Shared {
  QueryTile queries[2];
  SwizzledRows<TILE_KEYS> keys[STAGES];
  SwizzledValues<TRANSPOSED_VALUES> values[STAGES];
  Ring<STAGES> key_ring, value_ring;
  Task tasks[2];
  u32 task_indices[2];
};

// Consumers arrive when they start a task, which frees the buffers of the task before.
__device__ inline NamedBarrier task_started() { return {1, BLOCK_THREADS}; }
__device__ inline NamedBarrier task_ready(u32 consumer) { return {2 + consumer, 2 * WARPGROUP}; }
__device__ inline NamedBarrier turn_of(u32 consumer) { return {2 + CONSUMERS + consumer, 2 * WARPGROUP}; }
__device__ inline NamedBarrier within_warpgroup(u32 index) { return {2 + 2 * CONSUMERS + index, WARPGROUP}; }

// Maps a task's index to its KV head and query tile. The section that has fewer heads than the others comes
// first, so that the last one has enough short tasks to balance the tail. Packed sequences count as one
// batch entry, whose row tiles are the slots of ragged_grid.cuh.
struct TileScheduler {
  u32 heads, row_tiles, section_heads;  // KV heads of the whole batch

  __device__ TileScheduler(const Operands<i64>& x, const Params& params) {
    heads = (PAGED ? 1 : u32(x.batch)) * params.kv_heads.value;
    row_tiles = PAGED ? RaggedGrid(x, params.group_size.value, BLOCK_ROWS).slots()
                      : ceil_div<u32>(u32(x.width) * params.group_size.value, BLOCK_ROWS);
    const u32 keys = max(HeadContext(x, params, PAGED ? x.batch - 1 : 0, 0).end, TILE_KEYS);
    section_heads = min(max(L2_BYTES_FOR_KV / u32(2 * HEAD_DIM * sizeof(T)) / keys, 1u), heads);
  }

  __device__ u32 tasks() const { return heads * row_tiles; }

  __device__ void locate(u32 index, u32& head, int& first_row) const {
    const u32 from_end = tasks() - 1 - index, skipped = from_end / row_tiles / section_heads * section_heads;
    const u32 within = from_end - skipped * row_tiles, width = min(section_heads, heads - skipped);
    head = skipped + within % width, first_row = within / width * BLOCK_ROWS;
  }
};

class Producer {
 public:
  __device__ Producer(const Operands<i64>& x, const Params& params, Shared& shared, const Check& timed_out)
      : x(x), params(params), shared(shared), watchdog(timed_out) {}

  // The counter goes up once for each task, and so wraps around to zero for the next launch.
  __device__ void run(const TileScheduler& schedule, const Ptr<u32>& counter) {
    u32 slot = 0;
    for (u32 index = blockIdx.x; index < schedule.tasks(); index = shared.task_indices[slot]) {
      u32 head;
      int first_row;
      schedule.locate(index, head, first_row);
      const u32 kv_heads = params.kv_heads.value;
      if constexpr (PAGED) {
        const u32 tile = first_row / BLOCK_ROWS;
        const SequenceSlot own = sequence_slot(x, params.group_size.value, BLOCK_ROWS, tile);
        head += own.entry * kv_heads, first_row = own.index * BLOCK_ROWS;
      }
      u32 next = 0;
      produce_task(HeadContext(x, params, head / kv_heads, head % kv_heads), first_row, slot, [&] {
        if (threadIdx.x == 0) next = atomicInc(counter, schedule.tasks() - 1);
      });
      slot ^= 1;
      if (threadIdx.x == 0) shared.task_indices[slot] = gridDim.x + next;
      task_started().sync();
    }
    if (threadIdx.x == 0) shared.tasks[slot].exists = false;
    publish_task();
    commit_copies();
    await_copies();
  }

 private:
  // Publishes a task and copies its Q, K and V tiles. It calls `claim_next` near the end, to hide the atomic.
  template <class Claim>
  __device__ void produce_task(const HeadContext& ctx, int first_row, u32 slot, Claim claim_next) {
    const KeyRange keys = ctx.visible_keys(first_row, BLOCK_ROWS);
    Task& task = shared.tasks[slot];
    if (threadIdx.x == 0) task.exists = true, task.extent = ctx, task.first_row = first_row, task.keys = keys;
    if (threadIdx.x < CONSUMERS * WARPS) task.bounds[threadIdx.x] = {ctx, int(first_row + 16 * threadIdx.x)};
    publish_task();
    if (keys.tiles() <= 2) claim_next();
    if (keys.tiles() <= 0) return;

    fetch_queries<BLOCK_ROWS>(ctx, first_row, shared.queries[slot]);  // they come with the first keys
    const HeadCache<const T> all_keys = ctx.all_keys(), all_values = ctx.all_values();
#pragma unroll 1
    for (int first = keys.first; first < keys.end + TILE_KEYS; first += TILE_KEYS) {
      if (first < keys.end) fill_stage(shared.keys, shared.key_ring, key_cursor, all_keys, first, keys.end);
      if (first == keys.first) {
        prefetch_for_consumers(ctx, first_row);
        continue;
      }
      if (first + TILE_KEYS < keys.end && first + 2 * TILE_KEYS >= keys.end) claim_next();
      fill_stage(shared.values, shared.value_ring, value_cursor, all_values, first - TILE_KEYS, keys.end);
    }
  }

  // Prefetches the RoPE tables and the bias that consumers read as they start a task, one row per thread.
  __device__ static void prefetch_for_consumers(const HeadContext& ctx, int first_row) {
    const QueryRow row = ctx.query_row(first_row + threadIdx.x * BLOCK_ROWS / THREADS);
    if (row.token >= ctx.count) return;
    if (HAS_CACHE && ctx.params.rotary_pairs.value && !ctx.x.positions.exists()) {
      const u64 start = u64(u32(ctx.origin + ctx.start() + row.token)) * u32(ctx.params.rotary_pairs.value);
      prefetch_to_l1(ctx.x.cos + start), prefetch_to_l1(ctx.x.sin + start);
    }
    if (MAY_HAVE_BIAS && !HAS_CACHE) {
      constexpr int LINE = 128 / sizeof(MaskElement);
      const MaskElement* line = ctx.x.bias.at(ctx.entry, row.head, row.token);
      const int key = ctx.x.bias.strides[2] ? 0 : threadIdx.x * LINE;  // a padding mask has one row
      if (key < ctx.end) prefetch_to_l1(line + key);
    }
  }

  __device__ void publish_task() {
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) task_ready(consumer).arrive();
  }

  template <class Tile>
  __device__ void fill_stage(Tile (&stages)[STAGES], Ring<STAGES>& ring, Cursor& cursor,
                             HeadCache<const T> cache, int first, int live) {
    Tile& tile = stages[cursor.stage];
    ring.await_empty(cursor, watchdog);
    tile.fetch(cache, first, live);
    if (Tile::is_aligned(cache)) {
      ring.full[cursor.stage].arrive_after_copies();
    } else {
      commit_copies();
      await_copies();
      within_warpgroup(CONSUMERS).sync();
      tile.realign(cache);
      ring.full[cursor.stage].arrive();
    }
    cursor.advance();
  }

  const Operands<i64>& x;
  const Params& params;
  Shared& shared;
  Watchdog watchdog;
  Cursor key_cursor, value_cursor;
};

class Consumer {
 public:
  __device__ Consumer(const Operands<i64>& x, const Params& params, Shared& shared, const Check& timed_out,
                      int index)
      : x(x), params(params), shared(shared), watchdog(timed_out), index(index) {}

  __device__ void run() {
    if (index == CONSUMERS - 1) pass_turn();
    for (u32 slot = 0;; slot ^= 1) {
      task_ready(index).sync();
      const Task& task = shared.tasks[slot];
      if (!warp_uniform(task.exists)) break;
      task_started().arrive();
      Softmax softmax;
      if (warp_uniform(task.keys.tiles() > 0)) mainloop(task, shared.queries[slot], softmax);
      store_output(context_of(task), softmax, shared.queries[slot], task.first_row, 16 * warp());
    }
    if (index == 0) await_turn();
  }

 private:
  __device__ static int warp() { return warp_index() - WARPS; }
  __device__ HeadContext context_of(const Task& task) const { return {x, params, task.extent}; }

  __device__ void await_turn() const {
    if (PING_PONG) turn_of(index).sync();
  }

  __device__ void pass_turn() const {
    if (PING_PONG) turn_of(index + 1 == CONSUMERS ? 0 : index + 1).arrive();
  }

  __device__ void mainloop(const Task& task, QueryTile& queries, Softmax& softmax) {
    const int first_row = index * WARPGROUP_ROWS, end = __shfl_sync(ALL_LANES, task.keys.end, 0);
    const Softmax::Bounds bounds = task.bounds[warp()];
    int first = __shfl_sync(ALL_LANES, task.keys.first, 0);
    shared.key_ring.await_full(key_cursor, watchdog);
    if (HAS_CACHE && warp_uniform(params.rotary_pairs.value || x.query_weight.exists())) {
      norm_and_rope_queries(context_of(task), task.first_row, queries);
    }

    WarpScores scores;
    Probabilities probs;
    fence_async_proxy();
    start_qk(scores, queries, first_row, shared.keys[key_cursor.stage]);
    finish_qk<0>(scores);
    softmax.exponentiate(scores, context_of(task), bounds, first, [](int, float) {});  // the output is zero
    probs.round_from(scores);

#pragma unroll 1
    while ((first += TILE_KEYS) < end) {
      shared.key_ring.await_full(key_cursor, watchdog);
      shared.value_ring.await_full(value_cursor, watchdog);
      fence_async_proxy();
      await_turn();
      start_qk(scores, queries, first_row, shared.keys[key_cursor.stage]);
      start_pv(softmax.output, probs, shared.values[value_cursor.stage]);
      pass_turn();

      finish_qk<1>(scores);
      float factors[2] = {1, 1};
      bool has_risen = false;
      softmax.exponentiate(scores, context_of(task), bounds, first,
                           [&](int down, float factor) { factors[down] = factor, has_risen = true; });
      fence_registers(scores.cells);
      finish_pv(softmax.output, probs);
      probs.round_from(scores);
      if (has_risen) softmax.rescale(0, factors[0]), softmax.rescale(1, factors[1]);
    }

    shared.value_ring.await_full(value_cursor, watchdog);
    fence_async_proxy();
    start_pv(softmax.output, probs, shared.values[value_cursor.stage]);
    finish_pv(softmax.output, probs);
  }

  // Applies RMSNorm and RoPE to this warpgroup's rows of the Q tile, in place.
  __device__ void norm_and_rope_queries(const HeadContext& ctx, int first_row, QueryTile& tile) const {
    const int own = index * WARPGROUP_ROWS;
    const auto head_of = [&](int row, const int* channels) {
      const int token = ctx.query_row(first_row + own + row).token;
      return HeadSource{
          token < ctx.count, {&tile.at(own + row, channels[0]), &tile.at(own + row, channels[1])}, token};
    };
    const auto put = [&](int row, int channel, Slice slice) { tile.put(own + row, channel, slice); };
    norm_and_rope_heads<WARPGROUP_ROWS, 4>(ctx, x.query_weight, params.query_epsilon.value, head_of, put);
    within_warpgroup(index).sync();
  }

  template <int PENDING>
  __device__ void finish_qk(WarpScores& scores) {
    wgmma_wait<PENDING>();
    fence_registers(scores.cells);
    shared.key_ring.release(key_cursor.stage);
    key_cursor.advance();
  }

  __device__ void finish_pv(WarpOutput& output, Probabilities& probs) {
    wgmma_wait();
    fence_registers(output.cells), fence_registers(probs.steps);
    shared.value_ring.release(value_cursor.stage);
    value_cursor.advance();
  }

  const Operands<i64>& x;
  const Params& params;
  Shared& shared;
  Watchdog watchdog;
  const int index;
  Cursor key_cursor, value_cursor;
};

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    attention_prefill_wgmma(const __grid_constant__ KernelOperands<Size> operands,
                            const __grid_constant__ Params params, const __grid_constant__ Ptr<u32> counter,
                            const __grid_constant__ Check timed_out) {
  static_assert(sizeof(Shared) + SWIZZLE_PERIOD <= SHARED_BYTES);
  Shared& shared = swizzle_aligned_shared<Shared>();
  shared.key_ring.init(WARPGROUP, CONSUMERS * WARPS);
  shared.value_ring.init(WARPGROUP, CONSUMERS * WARPS);
  publish_mbarriers();
  const Operands<i64>& x = resolve_operands(operands);
  await_previous_kernel();
  const TileScheduler schedule(x, params);
  if (HAS_CACHE && !HeadContext(x, params, {}).lengths_are_valid()) return;

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    if constexpr (CONSUMERS > 1) lower_registers_to<PRODUCER_REGISTERS>();
    Producer(x, params, shared, timed_out).run(schedule, counter);
  } else {
    if constexpr (CONSUMERS > 1) raise_registers_to<CONSUMER_REGISTERS>();
    Consumer(x, params, shared, timed_out, warpgroup - 1).run();
  }
}
