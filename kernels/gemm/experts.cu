// Grouped GEMV for a mixture of experts, in which each row chooses its own weight matrix. A pair is a token
// with one of its chosen experts.
//
// `group_pairs` sorts the pairs into row tiles of ROWS that have one expert, and `expert_gemv` streams that
// expert's weights once for each. So an expert that nobody chose is never read, and the host never
// learns the choices. A lone token needs no grouping: each of its pairs is a row tile.
//
// Constants: RESIDENT_BLOCKS, and those of gemv_mainloop.cuh.
#include "gemm/gemv_mainloop.cuh"

constexpr int NO_PAIR = -1;

// One block for each expert. With n pairs before its own, expert e starts at row tile n / ROWS + e, which
// leaves room for every part-filled tile. The order within an expert changes no result.
extern "C" __global__ void __launch_bounds__(THREADS)
    group_pairs(Ptr<const i64> choices_at, Ptr<int> row_tiles_at, Size pairs_) {
  __shared__ int before, placed;
  await_previous_kernel();
  const i64* choices = choices_at;
  const int expert = blockIdx.x, pairs = pairs_;
  if (threadIdx.x == 0) before = placed = 0;
  __syncthreads();
  int earlier = 0;
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) earlier += choices[pair] < expert;
  earlier = warp_sum(earlier);
  if (threadIdx.x % WARP == 0) atomicAdd(&before, earlier);
  __syncthreads();

  int* places = row_tiles_at + i64(before / ROWS + expert) * ROWS;
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    if (choices[pair] == expert) places[atomicAdd(&placed, 1)] = pair;
  }
  __syncthreads();
  const int room = ((before + placed) / ROWS - before / ROWS + 1) * ROWS;
  for (int place = placed + threadIdx.x; place < room; place += THREADS) places[place] = NO_PAIR;
}

struct Routing {
  Ptr<const i64> choices;
  Ptr<const int> row_tiles;
  Size pairs, experts, pairs_per_row;
};

// The blocks of a row tile are neighbours, and so are the tiles of an expert, which meet its weights in L2.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    expert_gemv(ActivationsArgument input, AllWeights weights, Routing routing, Ptr<const T> bias_at,
                Ptr<T> result_at, i64 columns, u32 blocks, int k_warps) {
  __shared__ int members[ROWS], source_rows[ROWS];
  await_previous_kernel();
  const u32 row_tile = blockIdx.x / blocks;
  if (row_tile >= routing.pairs / ROWS + (ROWS == 1 ? 0 : i64(routing.experts))) return;
  if (threadIdx.x < ROWS) {
    const int pair = ROWS == 1 ? row_tile : routing.row_tiles[i64(row_tile) * ROWS + threadIdx.x];
    members[threadIdx.x] = pair;
    source_rows[threadIdx.x] = max(pair, 0) / int(routing.pairs_per_row);
  }
  __syncthreads();
  if (members[0] == NO_PAIR) return;

  const i64 first_column = routing.choices[members[0]] * columns;
  const auto store = [&](int row, i64 column, const Totals& totals) {
    if (members[row] == NO_PAIR) return;
    const T* bias = bias_at;
    const float total = bias_at.address != 0 ? totals[0] + widen(bias[first_column + column]) : totals[0];
    result_at[members[row] * columns + column] = narrow<T>(total);
  };
  const Activations activations(input, source_rows);
  const BlockTiles tiles(columns, blockIdx.x % blocks, blocks);
  const GemvMainloop<NoSplitK> mainloop(weights, first_column, tiles, k_warps);
  mainloop.prefetch();
  mainloop.run(activations, NoSplitK(), store);
}
