// One phase of one time step of an RNN, GRU or LSTM on tensor cores, with the cell as the GEMM's epilogue.
//
// A step is short and bound by latency and L2, so tiles are small and a block's warps split K. Then no two
// warps read the same bytes, and fragments come straight from global memory: a lane loads 16 bytes of weights
// in a row, and the same stretch of the hidden state. That permutes K alike in both, which leaves the sums
// as they are. The first HELD chunks of weights are loaded while the previous step still runs.
//
// The hidden state keeps float32's precision. With half-precision weights it is split into a high and a low
// half, and with float32 weights both operands are, as 3xTF32.
//
// Needs: those of step.cuh; WARPS, HELD.
#include "common/mma.cuh"
#include "recurrent/step.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int WIDTH = 16 / sizeof(Weight), QUAD = 4;           // a quad of lanes loads a chunk of a row
constexpr int CHUNKS = ceil_div(HIDDEN, WARPS * QUAD * WIDTH);  // of each warp
constexpr int MMA_M = 16, MMA_N = 8, ROW_TILES = ROWS / MMA_M, UNIT_TILES = UNITS / MMA_N;
constexpr int CELLS = ROWS * UNITS / THREADS;  // of each thread

__device__ inline int chunk_start(int chunk) {
  return ((chunk * WARPS + threadIdx.x / WARP) * QUAD + threadIdx.x % QUAD) * WIDTH;
}

// The A fragment for one half of a chunk, from a lane's two rows, as a high and a low part.
__device__ inline SplitTf32<4> split_fragment(const Pack<float, WIDTH> (&rows)[2], int half) {
  if constexpr (is_half<Weight>) {
    SplitTf32<4> parts;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float even = rows[i % 2][4 * half + i / 2 * 2], odd = rows[i % 2][4 * half + i / 2 * 2 + 1];
      parts.high[i] = pack_halves<Weight>(even, odd);
      parts.low[i] = pack_halves<Weight>(even - float(Weight(even)), odd - float(Weight(odd)));
    }
    return parts;
  } else {
    u32 bits[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = __float_as_uint(rows[i % 2][2 * half + i / 2]);
    return split_tf32(bits);
  }
}

// A warp's partial sums of the tile.
template <int PHASE>
struct PartialSums {
  static constexpr int COLUMN_TILES = GATE_COUNT<PHASE> * UNIT_TILES;
  struct Chunk {
    u32 fragments[COLUMN_TILES][4];
  };

  const StepTile<PHASE>& tile;
  const int group = threadIdx.x % WARP / QUAD;  // the lane's row of A and column of B
  float sums[ROW_TILES][COLUMN_TILES][2][2] = {};

  __device__ Chunk load_weights(int chunk) const {
    Chunk weights;
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; ++n) {
      const Weight* row = tile.weights_of(n % UNIT_TILES * MMA_N + group, n / UNIT_TILES);
      const auto elements = load_chunk<WIDTH>(row, chunk_start(chunk));
      memcpy(weights.fragments[n], &elements, sizeof(elements));
    }
    return weights;
  }

  __device__ void multiply(int chunk, const Chunk& weights) {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      const Pack<float, WIDTH> rows[] = {
          tile.template load_vector<WIDTH>(m * MMA_M + group, chunk_start(chunk)),
          tile.template load_vector<WIDTH>(m * MMA_M + group + 8, chunk_start(chunk))};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto a = split_fragment(rows, half);
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; ++n) {
          const u32(&b)[4] = weights.fragments[n];
          auto& [top, bottom] = sums[m][n];
          if constexpr (is_half<Weight>) {
            mma<Weight>(top, bottom, a.low, b[2 * half], b[2 * half + 1]);
            mma<Weight>(top, bottom, a.high, b[2 * half], b[2 * half + 1]);
          } else {
            mma_3xtf32(top, bottom, a, split_tf32(b), 2 * half);
          }
        }
      }
    }
  }

  // Stores the sums as [gate][unit tile][row][unit], which neither this nor the epilogue meets conflicts in.
  __device__ void store(float* target) const {
    Pack<float, 2>* pairs = reinterpret_cast<Pack<float, 2>*>(target) + threadIdx.x % WARP;
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i) {
        pairs[(n * 2 * ROW_TILES + i) * WARP] = {sums[i / 2][n][i % 2][0], sums[i / 2][n][i % 2][1]};
      }
    }
  }
};

// The row and the unit in the tile of one of this thread's cells.
__device__ inline int row_of(int cell) { return (cell * THREADS + threadIdx.x) / MMA_N % ROWS; }
__device__ inline int unit_of(int cell) {
  return (cell * THREADS + threadIdx.x) / (ROWS * MMA_N) * MMA_N + threadIdx.x % MMA_N;
}

// Splitting turns an infinity or a huge operand into NaN, so a sum that is not finite is computed again.
template <int PHASE>
__device__ float sum_on_cuda_cores(const StepTile<PHASE>& tile, int row, int unit, int gate) {
  const Weight* weights = tile.weights_of(unit, gate);
  float sum = 0;
#pragma unroll 1
  for (int k = 0; k < HIDDEN; ++k) sum += widen(weights[k]) * tile.template load_vector<1>(row, k)[0];
  return sum;
}

__shared__ __align__(8) float partial_sums[WARPS][GATE_COUNT<0> * UNITS * ROWS];

template <int PHASE>
__device__ void run_phase(const StepTile<PHASE>& tile) {
  PartialSums<PHASE> partial{tile};
  typename PartialSums<PHASE>::Chunk held[HELD];
#pragma unroll
  for (int chunk = 0; chunk < HELD; ++chunk) held[chunk] = partial.load_weights(chunk);
  if (IS_FIRST) await_previous_kernel();
  CellEpilogue epilogues[CELLS];
#pragma unroll
  for (int cell = 0; cell < CELLS; ++cell) epilogues[cell].load_inputs(tile, row_of(cell), unit_of(cell));
  if (!IS_FIRST) await_previous_kernel();
#pragma unroll
  for (auto& epilogue : epilogues) epilogue.load_state(tile);

#pragma unroll
  for (int chunk = 0; chunk < HELD; ++chunk) partial.multiply(chunk, held[chunk]);
#pragma unroll(is_half<Weight> ? 2 : 1)
  for (int chunk = HELD; chunk < CHUNKS; ++chunk) partial.multiply(chunk, partial.load_weights(chunk));
  partial.store(partial_sums[threadIdx.x / WARP]);
  __syncthreads();

#pragma unroll
  for (int cell = 0; cell < CELLS; ++cell) {
    Gates sums = {};
#pragma unroll
    for (int gate = 0; gate < GATE_COUNT<PHASE>; ++gate) {
      float& sum = sums[FIRST_GATE<PHASE> + gate];
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) {
        sum += partial_sums[warp][(gate * CELLS + cell) * THREADS + threadIdx.x];
      }
      if (!isfinite(sum) && epilogues[cell].is_running) {
        sum = sum_on_cuda_cores(tile, row_of(cell), unit_of(cell), gate);
      }
    }
    epilogues[cell].finish(tile, sums);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    rnn_step_mma(const Layer layer, const Workspace workspace, int launch) {
  run_launch(layer, workspace, launch);
}
