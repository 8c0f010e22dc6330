// RNN, GRU or LSTM over whole sequences, for recurrent weights that fit one thread block. A block takes one
// direction of one sequence at a time, so blocks never wait for each other.
//
// Each thread keeps its share of a unit's weights for the whole launch: the first HELD chunks in registers,
// and the rest in shared memory that it alone reads. The hidden state passes through two alternating shared
// buffers, so a phase needs one barrier. A step's input is loaded during the step before, and brought into L2
// well before that.
//
// Needs: those of dot.cuh; THREADS, HELD.
#include "recurrent/dot.cuh"

constexpr int PADDED = CHUNKS * LANES * WIDTH;
constexpr int PREFETCHED_STEPS = 8;

// This thread's recurrent weights.
struct ResidentWeights {
  Pack<Real, WIDTH> held[HELD][GATES];
  Pack<Weight, WIDTH>* shared;

  __device__ Pack<Weight, WIDTH>& in_shared(int chunk, int gate) const {
    return shared[((chunk - HELD) * GATES + gate) * THREADS + threadIdx.x];
  }

  __device__ ResidentWeights(const Weight* source, Pack<Weight, WIDTH>* shared) : shared(shared) {
#pragma unroll
    for (int chunk = CHUNKS - 1; chunk >= 0; --chunk) {  // shared memory first, while registers are free
#pragma unroll
      for (int gate = 0; gate < GATES; ++gate) {
        const auto weights = load_chunk<WIDTH>(source + gate * Layer::GATE_STRIDE, chunk_start(chunk));
        if (chunk >= HELD) {
          in_shared(chunk, gate) = weights;
        } else {
          held[chunk][gate] = widen_pack(weights);
        }
      }
    }
  }

  template <int PHASE>
  __device__ Gates multiply(const Real* vector) const {
    Gates sums = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const auto h = *reinterpret_cast<const Pack<Real, WIDTH>*>(vector + chunk_start(chunk));
#pragma unroll
      for (int gate = FIRST_GATE<PHASE>; gate < FIRST_GATE<PHASE> + GATE_COUNT<PHASE>; ++gate) {
        accumulate(sums[gate], chunk < HELD ? held[chunk][gate] : widen_pack(in_shared(chunk, gate)), h);
      }
    }
    sum_over_lanes<PHASE>(sums);
    return sums;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) rnn_sequence(const Layer layer) {
  extern __shared__ __align__(16) u8 shared_weights[];
  __shared__ __align__(16) Real vectors[2][PADDED];
  if (blockIdx.x >= layer.batch * DIRECTIONS) return await_previous_kernel();

  const int direction = blockIdx.x % DIRECTIONS, index = min(int(threadIdx.x) / LANES, HIDDEN - 1);
  const bool is_writer = threadIdx.x == index * LANES;  // a unit's threads all compute its cell
  const ResidentWeights weights(layer.weights_of(direction, index),
                                reinterpret_cast<Pack<Weight, WIDTH>*>(shared_weights));
  const Gates cell_weights = layer.load_cell_weights(direction, index);
  for (int k = HIDDEN + threadIdx.x; k < PADDED; k += THREADS) vectors[0][k] = vectors[1][k] = 0;
  await_previous_kernel();

  int turn = 0;  // the buffer that holds the next GEMM's input
  const auto publish = [&](Real element) {
    turn ^= 1;
    if (is_writer) vectors[turn][index] = element;
    __syncthreads();
  };
  for (i64 row = blockIdx.x / DIRECTIONS; row < layer.batch; row += gridDim.x / DIRECTIONS) {
    const Unit unit = Unit::of(layer, direction, row, index);
    const i64 sign = unit.is_reversed() ? -1 : 1;
    const i64 input_stride = sign * layer.projected.strides[0];
    const i64 output_stride = sign * layer.batch * DIRECTIONS * HIDDEN;
    const Real* input = unit.input_at(0);
    T* output = unit.output_at(0);
    const bool writes_output = is_writer && unit.has_output;
    Gates next = load_gates(input);
    UnitState state = unit.load_initial_state();
    publish(state.h);

#pragma unroll 1
    for (int steps_left = unit.length - 1; steps_left >= 0; --steps_left) {
      const Gates x = next;
      input += input_stride;
      if (steps_left) next = load_gates(input);
      if (steps_left > PREFETCHED_STEPS) {
#pragma unroll
        for (int gate = 0; gate < GATES; ++gate) {
          prefetch_to_l2(input + PREFETCHED_STEPS * input_stride + gate * HIDDEN);
        }
      }
      publish(layer.cell.advance<0>(state, x, weights.multiply<0>(vectors[turn]), cell_weights));
      if constexpr (PHASES == 2) {
        publish(layer.cell.advance<1>(state, x, weights.multiply<1>(vectors[turn]), cell_weights));
      }
      if (writes_output) *output = narrow<T>(state.h);
      output += output_stride;
    }

    if (is_writer) unit.store_final_state(state);
    for (int step = unit.length; writes_output && step < layer.steps; ++step) {
      *unit.output_at(step) = narrow<T>(0.f);
    }
  }
}
