// Half-precision GEMM on `mma.sync` with a multistage cp.async pipeline, split-K and a fused epilogue:
// `epilogue(x @ weights)` for more than eight rows, with dense or quantized weights.
//
// A block computes ROWS rows by COLUMNS columns. Weights and activations travel to shared memory in stages,
// STAGES - 1 of which are in flight while one is multiplied. Quantized weights stay packed until they are in
// registers, and unpack between the `mma` instructions.
//
// Each warp has WARP_TILES tiles of its own and takes all the rows. So a weight is unpacked once in a block,
// and one read of activations feeds all of a warp's tiles. The sums go back through shared memory, which
// transposes them so that the epilogue runs along rows.
//
// Constants: MATRICES, ROWS, WARPS, WARP_TILES, STAGES, STAGE_STEPS, WIDTH (a thread's columns in the
// epilogue), RESIDENT_BLOCKS, and those of the weights' header. That and a generated `Chain` come before this
// file. K is in whole groups.
#include "gemm/split_k.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int OCTETS = ROWS / 8;
constexpr int WARP_STRIPS = 2 * WARP_TILES;
constexpr int COLUMNS = WARPS * WARP_TILES * TILE / MATRICES;
constexpr int STAGE_GROUPS = STAGE_STEPS * STEP_GROUPS;
constexpr int ALL_STAGES = ceil_div(ALL_STEPS, STAGE_STEPS);
constexpr int PACKS = COLUMNS / WIDTH;

struct AllWeights {
  WeightsArgument of_matrix[MATRICES];
};

struct Stage {
  Words x[ROWS][STAGE_GROUPS];
  PackedStep weights[WARPS][WARP_STRIPS][STAGE_STEPS];

  // Eight lanes read at once, a quad from each of two rows. Odd rows swap their quads to use the other banks.
  __device__ Words& group(u32 row, u32 position) { return x[row][position ^ row % 2 * QUAD]; }
};

// The spare pack moves the rows that a quad stores to different banks.
using Results = Pack<float, WIDTH>[ROWS][MATRICES * PACKS + 1];

// Which matrix one of this warp's strips belongs to, and where it starts among the block's columns.
__device__ inline int matrix_of(int strip) { return strip % MATRICES; }
__device__ inline u32 column_of(int strip) {
  return (threadIdx.x / WARP * WARP_STRIPS + strip) / MATRICES * STRIP;
}

// Copies the stages in order. Its pointers advance, or the compiler would work them out anew for each stage.
class StageLoader {
 public:
  // A lane whose column is past the last repeats that.
  __device__ StageLoader(const T* x, int rows, const AllWeights& weights, i64 first_column, i64 columns,
                         int stage)
      : x(reinterpret_cast<const Words*>(x) + (first_row() * ROW_GROUPS + group(stage))),
        rows_left(rows - first_row()) {
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
      const i64 column = min(first_column + column_of(strip) + quad_in_warp(), columns - 1);
      strips[strip].start(weights.of_matrix[matrix_of(strip)], column, stage * STAGE_STEPS);
    }
  }

  __device__ void fetch_weights(int stage, Stage& target) {
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
#pragma unroll
      for (int step = 0; step < STAGE_STEPS; ++step) {
        strips[strip].copy(target.weights[threadIdx.x / WARP][strip][step], stage * STAGE_STEPS + step);
      }
    }
  }

  // Rows past the last, and groups past K, become zeros.
  __device__ void fetch_activations(int stage, Stage& target) {
    const bool is_inside = ROW_GROUPS % STAGE_GROUPS == 0 || group(stage) < ROW_GROUPS;
    Words* const place = &target.group(first_row(), threadIdx.x % STAGE_GROUPS);
#pragma unroll
    for (int row = 0; row < ROWS; row += ROWS_AT_ONCE) {
      if (ROWS_AT_ONCE > ROWS && first_row() >= ROWS) break;
      copy_async(place + row * STAGE_GROUPS, x + row * ROW_GROUPS, is_inside && row < rows_left ? 16 : 0);
    }
    x += STAGE_GROUPS;
  }

 private:
  static constexpr int ROW_GROUPS = K / GROUP;
  static constexpr int ROWS_AT_ONCE = THREADS / STAGE_GROUPS;

  const Words* x;
  int rows_left;
  StripCopier strips[WARP_STRIPS];

  __device__ static int first_row() { return threadIdx.x / STAGE_GROUPS; }
  __device__ static int group(int stage) {
    return stage * STAGE_GROUPS + group_staged_at(threadIdx.x % STAGE_GROUPS);
  }
};

class Accumulators {
 public:
  __device__ void add(Stage& stage) {
#pragma unroll
    for (int step = 0; step < STAGE_STEPS; ++step) {
      Chunk chunks[WARP_STRIPS];
#pragma unroll
      for (int strip = 0; strip < WARP_STRIPS; ++strip) {
        chunks[strip] = Chunk::of_lane(stage.weights[threadIdx.x / WARP][strip][step]);
      }
#pragma unroll
      for (int group = 0; group < GROUPS_PER_CHUNK; ++group) {
        Words weights[WARP_STRIPS];
#pragma unroll
        for (int strip = 0; strip < WARP_STRIPS; ++strip) weights[strip] = chunks[strip].unpack(group);
        const int nth = step * GROUPS_PER_CHUNK + group;  // the swap of quads stays within each pair
        add(weights, &stage.group(quad_in_warp(), staged_position(0, nth % 2)) + nth / 2 * 2 * QUAD);
      }
    }
  }

  __device__ void store(Results& results) const {
#pragma unroll
    for (int strip = 0; strip < WARP_STRIPS; ++strip) {
      const u32 column = matrix_of(strip) * COLUMNS + column_of(strip) + quad_in_warp();
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; ++i) {
        const u32 row = i / 2 * 8 + lane_in_quad() * 2 + i % 2;
        results[row][column / WIDTH][column % WIDTH] = sums[strip][i / 2][i % 2];
      }
    }
  }

 private:
  float sums[WARP_STRIPS][OCTETS][2] = {};

  // `staged` is the lane's group in the first eight rows.
  __device__ void add(const Words (&weights)[WARP_STRIPS], const Words* staged) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const Words x = staged[octet * 8 * STAGE_GROUPS];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int strip = 0; strip < WARP_STRIPS; strip += 2) {
          const Words &low = weights[strip], &high = weights[strip + 1];
          const u32 tile[4] = {low[i], high[i], low[i + 1], high[i + 1]};
          mma<T>(sums[strip][octet], sums[strip + 1][octet], tile, x[i], x[i + 1]);
        }
      }
    }
  }
};

// The blocks that take the same columns are neighbours, so they meet their weights in L2.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    mma_gemm(Ptr<const T> x, Size all_rows_, AllWeights weights, Chain epilogue, SplitK split_k,
             i64 columns) {
  extern __shared__ Words memory[];
  Stage* const stages = reinterpret_cast<Stage*>(memory);
  const i64 all_rows = all_rows_;
  const u32 blocks_down = max(ceil_div<i64>(all_rows, ROWS), 1ll);
  const i64 first_row = i64(blockIdx.x % blocks_down) * ROWS;
  const i64 first_column = i64(blockIdx.x / blocks_down) * COLUMNS;
  if (first_column >= columns) return await_previous_kernel();
  const int rows = min(all_rows - first_row, i64(ROWS));

  const int first = split_k.begin(ALL_STAGES), end = split_k.end(ALL_STAGES);
  StageLoader loader(x + first_row * K, rows, weights, first_column, columns, first);
#pragma unroll 1
  for (int i = 0; i < min(STAGES - 1, end - first); ++i) loader.fetch_weights(first + i, stages[i]);
  await_previous_kernel();
#pragma unroll 1
  for (int i = 0; i < STAGES - 1; ++i) {
    if (first + i < end) loader.fetch_activations(first + i, stages[i]);
    commit_copies();
  }
  Accumulators sums;
  int oldest = 0, vacant = STAGES - 1;
#pragma unroll 1
  for (int stage = first; stage < end; ++stage) {
    await_copies<STAGES - 2>();
    __syncthreads();
    if (const int ahead = stage + STAGES - 1; ahead < end) {
      loader.fetch_weights(ahead, stages[vacant]);
      loader.fetch_activations(ahead, stages[vacant]);
    }
    commit_copies();
    sums.add(stages[oldest]);
    vacant = oldest;
    oldest = oldest == STAGES - 1 ? 0 : oldest + 1;
  }

  Results& results = *reinterpret_cast<Results*>(memory);
  __syncthreads();
  sums.store(results);
  __syncthreads();

  using Totals = Pack<float, MATRICES * WIDTH>;
  const auto own = [&](u32 element) {
    Pack<Pack<float, WIDTH>, MATRICES> packs;
#pragma unroll
    for (int i = 0; i < MATRICES; ++i) packs[i] = results[element / PACKS][i * PACKS + element % PACKS];
    return bit_cast<Totals>(packs);
  };
  const auto store = [&](u32 element, const Totals& totals) {
    const i64 row = first_row + element / PACKS, column = first_column + element % PACKS * WIDTH;
    const int count = min(columns - column, i64(WIDTH));
    if (count > 0) epilogue.run(Position<2, WIDTH>{{row, column}, count}, totals.elements);
  };
  split_k.reduce<MATRICES * WIDTH>(rows * PACKS, ROWS * PACKS, own, store);
}
