// One phase of one time step of an RNN, GRU or LSTM on CUDA cores, for a few rows or for any dtype.
//
// LANES threads compute all the gates of one unit for ROWS rows, reading the weights once. Then each of the
// first ROWS of them runs one row's cell. The first HELD chunks of weights are loaded while the previous step
// still runs, which for a small layer is all of them.
//
// Needs: those of step.cuh and dot.cuh; HELD.
#include "recurrent/dot.cuh"
#include "recurrent/step.cuh"

static_assert(ROWS <= LANES);

template <int PHASE>
__device__ void run_phase(const StepTile<PHASE>& tile) {
  const int unit = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  struct Chunk {
    Pack<Weight, WIDTH> gates[GATE_COUNT<PHASE>];
  };
  const auto load_weights = [&](int chunk) {
    Chunk weights;
#pragma unroll
    for (int gate = 0; gate < GATE_COUNT<PHASE>; ++gate) {
      weights.gates[gate] = load_chunk<WIDTH>(tile.weights_of(unit, gate), chunk_start(chunk));
    }
    return weights;
  };
  Gates sums[ROWS] = {};
  const auto multiply = [&](int chunk, const Chunk& weights) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const auto h = tile.template load_vector<WIDTH>(row, chunk_start(chunk));
#pragma unroll
      for (int gate = 0; gate < GATE_COUNT<PHASE>; ++gate) {
        accumulate(sums[row][FIRST_GATE<PHASE> + gate], widen_pack(weights.gates[gate]), h);
      }
    }
  };

  Chunk held[HELD];
#pragma unroll
  for (int chunk = 0; chunk < HELD; ++chunk) held[chunk] = load_weights(chunk);
  if (IS_FIRST) await_previous_kernel();
  CellEpilogue epilogue;
  epilogue.load_inputs(tile, lane, unit);
  if (!IS_FIRST) await_previous_kernel();
  epilogue.load_state(tile);

#pragma unroll
  for (int chunk = 0; chunk < HELD; ++chunk) multiply(chunk, held[chunk]);
#pragma unroll(ROWS == 1 ? 4 : 2)
  for (int chunk = HELD; chunk < CHUNKS; ++chunk) multiply(chunk, load_weights(chunk));

  Gates own = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    sum_over_lanes<PHASE>(sums[row]);
    if (row == lane) own = sums[row];
  }
  epilogue.finish(tile, own);
}

extern "C" __global__ void __launch_bounds__(UNITS * LANES, 1)
    rnn_step_gemv(const Layer layer, const Workspace workspace, int launch) {
  run_launch(layer, workspace, launch);
}
