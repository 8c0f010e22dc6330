// Warp-specialised GEMV with TMA bulk copies and programmatic dependent launch: `epilogue(norm(x) @ weights)`
// for up to eight rows, in a way that keeps memory busy between kernels.
//
// Between the last load of one kernel and the first of the next lie an epilogue, the end of a grid and a
// prologue: some microseconds, where a decoder's whole matrix takes 3 to 80. This kernel fills that gap.
//
// - A producer streams the block's weights into a ring in shared memory, with bulk copies. It needs no
//   activation, so it starts before the previous kernel ends. It fills the ring gently, since that kernel's
//   last loads and this one's first would wait behind a long queue of copies.
// - A block takes at most half of a multiprocessor, so that the next kernel fits beside it.
// - It lets that kernel start shortly before its own end. Much sooner, and the next kernel's early loads
//   would be over when the gap begins.
//
// A stage is STAGE_STEPS steps of one tile, which the WARPS consumer warps take in turn (sliced-K). After
// each tile they add up their sums, always in the same order. The epilogue comes last, so that its loads
// never hold up the ring. Where the rows are staged in panels, each panel meets all the block's tiles.
//
// Constants: STAGES, STAGE_STEPS, SPLIT_K, BLOCK_TILES (at most), SHARED_BYTES, and those of
// gemv_tiles.cuh. A generated `Chain` comes before this file.
#include "gemm/epilogue_prefetch.cuh"
#include "gemm/gemv_tiles.cuh"
#include "common/pipeline.cuh"

constexpr int ALL_STAGES = ceil_div(ALL_STEPS, STAGE_STEPS);
constexpr int STAGE_GROUPS = STAGE_STEPS * STEP_GROUPS;
constexpr int PANEL_STAGES = ceil_div(PANEL_GROUPS, STAGE_GROUPS);
constexpr int WARP_STEPS = ceil_div(STAGE_STEPS, WARPS);
constexpr bool HAS_WHOLE_STAGES = ALL_STEPS % STAGE_STEPS == 0;
static_assert(PANELS == 1 || PANEL_GROUPS % STAGE_GROUPS == 0, "a stage lies in one panel");

using Strip = StagedStrip<STAGE_STEPS>;

// Measured on an H100. 32 KB in flight on each multiprocessor just saturates memory.
constexpr int STAGE_BYTES = 2 * STAGE_STEPS * sizeof(PackedStep);
constexpr int EARLY_STAGES_IN_FLIGHT = ceil_div(32 << 10, STAGE_BYTES);
constexpr int OVERLAPPED_STAGES = ceil_div(144 << 10, STAGE_BYTES);  // the last, beside the next kernel

struct Shared {
  Strip stages[STAGES][2];
  Words x[ROWS * STAGED_ROW_GROUPS];
  float warp_sums[2][WARPS][2 * STRIP_RESULTS];  // for alternate tiles, so that each needs only one barrier
  Totals totals[BLOCK_TILES * TILE_RESULTS];
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline int steps_in(int stage) {
  return HAS_WHOLE_STAGES ? STAGE_STEPS : min(ALL_STEPS - stage * STAGE_STEPS, STAGE_STEPS);
}

// The order of a block's work: by panel, by tile, and then along K.
struct Schedule {
  int tiles, k_end;
  int panel_begin, panel_end;  // these and `stage` count stages along K
  int tile = 0, stage;
  int stages_left;

  __device__ explicit Schedule(int tiles) : tiles(tiles), k_end(SplitK::end(ALL_STAGES)) {
    enter_panel(SplitK::begin(ALL_STAGES));
    stages_left = tiles * (k_end - panel_begin);
  }

  __device__ int panel() const { return PANELS == 1 ? 0 : panel_begin / PANEL_STAGES; }

  // False at the end of the tile, which `next_tile` must follow.
  __device__ bool next_stage() { return --stages_left, ++stage < panel_end; }

  // False at the end of the panel.
  __device__ bool next_tile() {
    stage = panel_begin;
    if (++tile < tiles) return true;
    tile = 0;
    enter_panel(panel_end);
    return false;
  }

  __device__ void advance() {
    if (!next_stage()) next_tile();
  }

 private:
  __device__ void enter_panel(int first) {
    stage = panel_begin = first;
    panel_end = PANELS == 1 ? k_end : min((panel() + 1) * PANEL_STAGES, k_end);
  }
};

// The producer: issues the bulk copies of all the block's weights. One thread calls it.
__device__ inline void produce(Shared& shared, const AllWeights& weights, const BlockTiles& tiles,
                               Watchdog& watchdog) {
  const WeightsPointer matrices[2] = {weights.of_matrix[0], weights.of_matrix[MATRICES - 1]};
  Schedule at(tiles.count);
  RingCursor<STAGES> cursor;
#pragma unroll 1
  for (int issued = 0; at.stages_left > 0; ++issued, at.advance(), cursor.advance()) {
    if (EARLY_STAGES_IN_FLIGHT <= issued && issued < STAGES) {
      watchdog.wait(shared.ring.full[issued - EARLY_STAGES_IN_FLIGHT], 0);
    }
    if (issued == STAGES) await_previous_grid();  // so that the watchdog does not time the previous kernel
    Mbarrier& full = shared.ring.full[cursor.stage];
    shared.ring.await_empty(cursor, watchdog);
    const int steps = steps_in(at.stage);
    full.arrive_expecting(2 * steps * sizeof(PackedStep));
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      shared.stages[cursor.stage][strip].fill(
          matrices[strip], tiles.column(at.tile, strip, 0), tiles.columns - 1, at.stage * STAGE_STEPS, steps,
          [&](void* target, const void* source, u32 bytes) { stream_bulk(target, source, bytes, full); });
    }
  }
}

// Accumulates one pipeline stage, and releases it. `x` is where it starts in the first staged row.
template <class Accumulators>
__device__ inline void multiply_stage(Shared& shared, u32 stage, int steps, const Words* x,
                                      Accumulators& sums) {
  const Strip(&tile)[2] = shared.stages[stage];
  const u32 warp = threadIdx.x / WARP;
  const auto has_step = [&](int i) {
    return (HAS_WHOLE_STAGES && (i + 1) * WARPS <= STAGE_STEPS) || i * WARPS + warp < steps;
  };
  Chunk lows[WARP_STEPS], highs[WARP_STEPS];
#pragma unroll
  for (int i = 0; i < WARP_STEPS; ++i) {
    lows[i] = has_step(i) ? tile[0].chunk(i * WARPS + warp) : Chunk{};
    highs[i] = has_step(i) ? tile[1].chunk(i * WARPS + warp) : Chunk{};
  }
  fence_async_proxy();  // or the next copy could overtake these loads
  shared.ring.release(stage);
#pragma unroll
  for (int i = 0; i < WARP_STEPS; ++i) {
    if (has_step(i)) multiply_step(lows[i], highs[i], x + staged_position(i * WARPS + warp, 0), sums);
  }
}

// Adds the warps' sums to the totals of a tile, which the first panel starts.
template <class Accumulators>
__device__ inline void reduce_warps(const Accumulators& sums, float (&warp_sums)[WARPS][2 * STRIP_RESULTS],
                                    Totals* tile_totals, bool is_first_panel) {
  float* const own = warp_sums[threadIdx.x / WARP];
  sums.store(own, own + STRIP_RESULTS);
  sync_compute_warps();
  if (threadIdx.x >= TILE_RESULTS) return;
  Totals totals = is_first_panel ? Totals{} : tile_totals[threadIdx.x];
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i) totals[i] += warp_sums[warp][i * STRIP_RESULTS + threadIdx.x];
  }
  tile_totals[threadIdx.x] = totals;
}

// The consumer warps: stage the activations, and multiply them by each stage of weights.
__device__ inline void consume(Shared& shared, const ActivationsArgument& input, int tiles,
                               Watchdog& watchdog) {
  Schedule at(tiles);
  RingCursor<STAGES> cursor;
  u32 buffer = 0;
  Activations::prefetch_norm(input);
  await_previous_grid();
  if (at.stages_left <= OVERLAPPED_STAGES) launch_next_grid();
  const Activations activations(input);
  activations.compute_statistics();

  bool is_first_panel = true;
#pragma unroll 1
  do {
    activations.stage(at.panel(), at.panel_begin * STAGE_GROUPS, at.panel_end * STAGE_GROUPS, shared.x);
#pragma unroll 1
    do {
      auto sums = zero_accumulators<T>();
#pragma unroll 1
      do {
        const Words* const x = shared.x + (at.stage - at.panel() * PANEL_STAGES) * STAGE_GROUPS;
        shared.ring.await_full(cursor, watchdog);
        if (at.stages_left == OVERLAPPED_STAGES + 1) launch_next_grid();
        multiply_stage(shared, cursor.stage, steps_in(at.stage), x, sums);
        cursor.advance();
      } while (at.next_stage());
      buffer ^= 1;
      reduce_warps(sums, shared.warp_sums[buffer], shared.totals + at.tile * TILE_RESULTS, is_first_panel);
    } while (at.next_tile());
    is_first_panel = false;
  } while (PANELS > 1 && at.stages_left > 0);
}

// Brings the epilogue's operands into L1, or it would wait for several loads in turn. One warp calls it.
__device__ inline void prefetch_epilogue(const Chain& epilogue, const BlockTiles& tiles, int rows) {
  const u32 lane = threadIdx.x % WARP, tile = min(lane / ROWS, tiles.count - 1);
  const i64 row = min(int(lane % ROWS), rows - 1);
  epilogue.run(PrefetchToL1::At<2, 1>{{{row, tiles.column(tile, 0, 0)}, 1}}, Totals{}.elements);
}

extern "C" __global__ void __launch_bounds__(THREADS + WARP, 2)
    gemv_bulk(ActivationsArgument input, AllWeights weights, Chain epilogue, SplitK split_k, i64 columns,
              const __grid_constant__ Check timeout) {
  __builtin_assume(gridDim.y == SPLIT_K && blockIdx.y < SPLIT_K);  // which takes divisions out of the gap
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  shared.ring.init(1, WARPS);
  publish_mbarriers();

  const BlockTiles tiles(columns, blockIdx.x, gridDim.x);
  Watchdog watchdog(timeout);
  if (__shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) < WARPS) {
    consume(shared, input, tiles.count, watchdog);
  } else {
    if (is_elected()) produce(shared, weights, tiles, watchdog);
    __syncwarp();
    await_previous_kernel();
    prefetch_epilogue(epilogue, tiles, input.row_count());
  }
  __syncthreads();
  tiles.store(
      input.row_count(), split_k, [&](int result) { return shared.totals[result]; },
      [&](int row, i64 column, const Totals& sums) { apply_epilogue(epilogue, row, column, sums.elements); });
}
