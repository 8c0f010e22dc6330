// The persistent, warp-specialised main loop of GEMM and convolution on Hopper, in half precision or float32.
//
// A block stays on its multiprocessor and takes one tile after another. Its first warpgroup is the producer,
// which copies operands into a ring of stages and runs ahead into the next tile. The other two are consumers,
// which multiply with wgmma and run the epilogue. They either share each tile (cooperative), which reads the
// least from L2, or with PING_PONG take tiles in turn, so that one's epilogue hides behind the other's MMAs.
//
// Each operand has a warp that loads it by TMA. With GATHERS, the whole producer warpgroup copies the
// activations by `cp.async` instead. With KEEPS_WEIGHTS, the ring is a multiple of K and a block's tiles all
// have the same columns, so their weights are loaded only on the first lap.
//
// An `Operation` says what the tiles are, and an `InputLoader` brings their activations:
//
//   rows(), column_tiles()                   its sizes in this run
//   has_constant_weights()                   whether they may be read before the previous kernel has ended
//   Tile(operation, first_row, column_tile)  a `TileExtent`, with what `TileEpilogue` needs
//   Cursor(tile, stage)                      an iterator over K, as `FlatCursor` is
//   InputLoader(argument, tile)              with `load(panels, cursor, full)` for a stage
//
// Constants: THREADS, STAGES, PRODUCER_REGISTERS, SHARED_BYTES. A generated `Chain`, and
// wgmma_dense.cuh or wgmma_quantized.cuh, come before this file.
#pragma once

#include "gemm/wgmma_epilogue.cuh"
#include "gemm/wgmma_float.cuh"
#include "common/last_block.cuh"

static_assert(THREADS == (1 + CONSUMERS) * WARPGROUP);
constexpr int REGISTERS = 65536 / THREADS / 8 * 8;  // of each thread at the start
constexpr int CONSUMER_REGISTERS = (REGISTERS + (REGISTERS - PRODUCER_REGISTERS) / CONSUMERS) / 8 * 8;

struct Stage {
  Panel<TILE_M> x[X_PANELS];
  WeightTile weights;
};

struct SharedStorage {
  Stage stages[STAGES];
  ResultPanel results[CONSUMERS];
  Ring<STAGES> ring;
  Mbarrier turns[CONSUMERS];  // in ping-pong, a phase ends when the other consumer has had its last stage
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES);

// Split-K, for few tiles: several blocks take a part of each one's K. A consumer writes its partial sums to
// the workspace, and the last to do so adds them all up in a fixed order.
struct TileSplitK {
  Ptr<float4> partials;    // [tiles, TEAM, splits, VECTORS, WARPGROUP]
  Ptr<u32> counters;       // [tiles, TEAM], which wrap around to zero for the next launch
  Value<u32> least, most;  // splits; `TileSchedule` takes more than the least in a run that has few rows

  // Whether this consumer is the last, in which case its sums become those of all K.
  __device__ bool merge(Sums& sums, u32 index, u32 split, u32 splits, NamedBarrier warpgroup) const {
    constexpr int VECTORS = sizeof(Sums) / sizeof(float4);
    const auto at = [&](int i) { return &sums[4 * i / (TILE_M / 2)][4 * i % (TILE_M / 2)]; };
    float4* part = partials + (i64(index) * splits * VECTORS * WARPGROUP + thread_in_warpgroup());
    float4* const published = part + u64(split) * VECTORS * WARPGROUP;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      float* const own = at(i);
      published[i * WARPGROUP] = {own[0], own[1], own[2], own[3]};
      own[0] = own[1] = own[2] = own[3] = 0;
    }
    warpgroup.sync();
    if (!warpgroup.any(thread_in_warpgroup() == 0 && arrives_last(counters + index, splits))) return false;
    constexpr int AT_ONCE = ceil_div(16, VECTORS);  // so that a small tile has many loads in flight too
#pragma unroll AT_ONCE
    for (u32 left = splits; left > 0; --left, part += VECTORS * WARPGROUP) {
#pragma unroll
      for (int i = 0; i < VECTORS; ++i) {
        const float4 other = part[i * WARPGROUP];
        float* const own = at(i);
        own[0] += other.x, own[1] += other.y, own[2] += other.z, own[3] += other.w;
      }
    }
    return true;
  }
};

// One warp's copies of a tile's weights.
template <class Cursor>
class WeightLoader {
 public:
  Cursor next;

  __device__ WeightLoader(const WeightMaps& maps, const TileExtent& tile, const Cursor& first)
      : next(first), maps(maps), tile(tile) {}

  __device__ void load_next(SharedStorage& shared, u32 stage) {
    Mbarrier& full = shared.ring.full[stage];
    if (is_elected()) {
      full.arrive_expecting(sizeof(WeightTile));
      WeightTile& weights = shared.stages[stage].weights;
      for_each_box(weights, tile, next, [&](void* target, int matrix, int x, int y, int z) {
        copy_box(target, maps.of_matrix[matrix], full, x, y, z);
      });
    }
    next.advance();
  }

  // For a stage that still holds them from its last lap.
  __device__ void keep_next(Mbarrier& full) {
    if (is_elected()) full.arrive();
    next.advance();
  }

  // Fills the empty ring. The blocks at the top also ask L2 for what follows, which all below them read too.
  __device__ void load_first(SharedStorage& shared, int end) {
    constexpr int PREFETCHED = 16;
#pragma unroll 1
    for (int stage = 0; stage < STAGES && next.stage < end; ++stage) load_next(shared, stage);
    if (tile.first_row > 0 || !is_elected()) return;
#pragma unroll 1
    for (Cursor k = next; k.stage < min(next.stage + PREFETCHED, end); k.advance()) {
      for_each_box(shared.stages[0].weights, tile, k, [&](void*, int matrix, int x, int y, int z) {
        prefetch_box_to_l2(maps.of_matrix[matrix], x, y, z);
      });
    }
  }

 private:
  const WeightMaps& maps;
  const TileExtent& tile;
};

// The producer warpgroup: loads the operands of all this block's tiles into the pipeline.
template <class InputLoader, class Operation>
__device__ inline void produce(const typename InputLoader::Argument& x, const WeightMaps& maps,
                               const Operation& operation, const TileSchedule& schedule,
                               SharedStorage& shared, Watchdog& watchdog) {
  const int warp = in_register(threadIdx.x / WARP);
  const bool loads_x = GATHERS || warp == 0, loads_weights = warp == 1;
  if (!loads_x && !loads_weights) return;
  // Gathered floats need converting, which follows the copies by LAG stages.
  constexpr bool CONVERTS = GATHERS && !is_half<T>;
  constexpr int LAG = (STAGES - 1) / 2;
  RingCursor<STAGES> at, converting;
  int unconverted = 0;
  bool has_lapped = false;
  const auto convert = [&] {
    convert_to_tf32(shared.stages[converting.stage].x);
    shared.ring.full[converting.stage].arrive();
    converting.advance();
    --unconverted;
  };
#pragma unroll 1
  for (u32 index = blockIdx.x; index < schedule.units(); index += gridDim.x) {
    const TileSchedule::Unit unit = schedule[index];
    const typename Operation::Tile tile(operation, unit.first_row, unit.column_tile);
    const int end = in_register(schedule.first_stage(tile, unit.split + 1));
    typename Operation::Cursor k(tile, schedule.first_stage(tile, unit.split));
    const InputLoader input(x, tile);
    WeightLoader weights(maps, tile, k);
    if (index == blockIdx.x) {  // all of this can overlap the previous kernel
      if (loads_weights && operation.has_constant_weights()) weights.load_first(shared, end);
      await_previous_kernel();
    }
#pragma unroll 1
    for (; k.stage < end; k.advance(), at.advance()) {
      Stage& target = shared.stages[at.stage];
      Mbarrier& full = shared.ring.full[at.stage];
      const bool lacks_weights = loads_weights && k.stage == weights.next.stage;
      if (loads_x || lacks_weights) shared.ring.await_empty(at, watchdog);
      has_lapped |= at.parity;
      if (lacks_weights && KEEPS_WEIGHTS && has_lapped) {
        weights.keep_next(full);
      } else if (lacks_weights) {
        weights.load_next(shared, at.stage);
      }
      if constexpr (CONVERTS) {
        input.load(target.x, k, full);
        commit_copies();
        await_copies<LAG>();
        if (++unconverted > LAG) convert();
      } else if constexpr (GATHERS) {
        input.load(target.x, k, full);
        full.arrive_after_copies();
      } else if (loads_x && is_elected()) {
        full.arrive_expecting(sizeof target.x);
        input.load(target.x, k, full);
      }
    }
  }
  if constexpr (GATHERS) {
    commit_copies();
    await_copies();
#pragma unroll 1
    while (unconverted > 0) convert();
  }
}

// A consumer warpgroup: runs the wgmmas, the split-K reduction and the epilogue of its tiles.
template <class Operation>
__device__ inline void consume(const Operation& operation, const TileSchedule& schedule,
                               SharedStorage& shared, Watchdog& watchdog, const Chain& chain,
                               const TileSplitK& split_k, int consumer) {
  const NamedBarrier warpgroup{u32(1 + consumer), WARPGROUP};
  // Without a fence, the bulk copy that refills a stage could overtake this thread's loads from it.
  const auto release_after_loads = [&](u32 stage) {
    if (WEIGHTS_PASS_REGISTERS) fence_async_proxy();
    shared.ring.release(stage);
  };
  RingCursor<STAGES> at;
#pragma unroll 1
  for (u32 index = blockIdx.x, turn = 0; index < schedule.units(); index += gridDim.x, ++turn) {
    const TileSchedule::Unit unit = schedule[index];
    const typename Operation::Tile tile(operation, unit.first_row, unit.column_tile);
    const int first = schedule.first_stage(tile, unit.split);
    const int end = in_register(schedule.first_stage(tile, unit.split + 1));
    if (PING_PONG && turn % CONSUMERS != consumer) {
      at.skip(end - first);
      continue;
    }
    await_previous_kernel();
    const TileEpilogue epilogue(chain, tile, consumer);
    Sums sums = {};
    fence_registers(sums);
    // A parity tells only two laps of the ring apart, so a consumer must not wait for its stages too early.
    if (PING_PONG && turn > 0) watchdog.wait(shared.turns[consumer], (turn - 1) / CONSUMERS % 2);
#pragma unroll 1
    for (int stage = first; stage < end; ++stage, at.advance()) {
      shared.ring.await_full(at, watchdog);
      if (PING_PONG && stage + 1 == end) shared.turns[1 - consumer].arrive();
      if (GATHERS || WEIGHTS_PASS_REGISTERS) fence_async_proxy();
      const Stage& operands = shared.stages[at.stage];
      if constexpr (OVERLAPS_STAGES) {
        start_stage(sums, operands.x, operands.weights, stage, consumer, [&] {
          if (stage > first) shared.ring.release(at.previous_stage());  // after the fence above
        });
      } else {
        multiply_floats(sums, operands.x, operands.weights, stage, consumer);
        release_after_loads(at.stage);
      }
    }
    if constexpr (OVERLAPS_STAGES) {
      wgmma_wait();
      release_after_loads(at.previous_stage());
    }
    fence_registers(sums);
    const u32 team_place = unit.tile * TEAM + consumer % TEAM, splits = schedule.splits;
    if (splits > 1 && !split_k.merge(sums, team_place, unit.split, splits, warpgroup)) continue;
    epilogue.run(sums, shared.results[consumer], warpgroup);
  }
}

// The kernel's body: sets up the pipeline, and sends each warpgroup to its role.
template <class InputLoader, class Operation>
__device__ inline void run_tiles(const typename InputLoader::Argument& x, const WeightMaps& weights,
                                 const Operation& operation, const Chain& chain, const TileSplitK& split_k,
                                 bool is_reversed, const Check& stalled) {
  if (threadIdx.x == WARP) {
#pragma unroll
    for (int i = 0; i < MATRICES; ++i) weights.of_matrix[i].prefetch();
    if constexpr (!GATHERS) x.prefetch();
  }
  SharedStorage& shared = swizzle_aligned_shared<SharedStorage>();
  shared.ring.init((GATHERS ? WARPGROUP : 1) + 1, TEAM * WARPGROUP / WARP);
  if (PING_PONG && threadIdx.x < CONSUMERS) shared.turns[threadIdx.x].init(WARPGROUP);
  const TileSchedule schedule(operation.rows(), operation.column_tiles(), split_k.least.value,
                              split_k.most.value, is_reversed);
  publish_mbarriers();

  Watchdog watchdog(stalled);
  const int role = warpgroup_index();
  if (blockIdx.x >= schedule.units()) await_previous_kernel();
  if (role == 0) {
    lower_registers_to<PRODUCER_REGISTERS>();
    produce<InputLoader>(x, weights, operation, schedule, shared, watchdog);
  } else {
    raise_registers_to<CONSUMER_REGISTERS>();
    consume(operation, schedule, shared, watchdog, chain, split_k, role - 1);
  }
}
