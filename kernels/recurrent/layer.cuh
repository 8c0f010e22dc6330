// The operands of a recurrent layer, which gpurt/prims/recurrent/definition.py specifies, and how one hidden
// unit of one sequence reads and writes them.
//
// Needs: those of cell.cuh; Weight, HIDDEN, DIRECTIONS, and REVERSED: a bit for each backward direction.
#pragma once

#include "recurrent/cell.cuh"

// Loads elements `k` to `k + N` of a dense row of HIDDEN, and zeros past its end. N divides `k`.
template <int N, class E>
__device__ inline Pack<E, N> load_chunk(const E* row, int k) {
  constexpr int PIECE = HIDDEN % N == 0 ? N : HIDDEN & -HIDDEN;  // the widest vector that is always aligned
  Pack<E, N> chunk = {};
#pragma unroll
  for (int i = 0; i < N; i += PIECE) {
    if (k + i < HIDDEN) {
      const Pack<E, PIECE> piece = *reinterpret_cast<const Pack<E, PIECE>*>(row + k + i);
#pragma unroll
      for (int j = 0; j < PIECE; ++j) chunk[i + j] = piece[j];
    }
  }
  return chunk;
}

template <int N, class E>
__device__ inline Pack<Real, N> widen_pack(const Pack<E, N> pack) {
  Pack<Real, N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide[i] = widen(pack[i]);
  return wide;
}

struct Layer {
  Strided<const Real, 3> projected;  // [time, row, direction], of dense gates
  Ptr<const Weight> weights;
  Ptr<const Real> cell_weights;
  Ptr<const i64> lengths;
  Strided<const T, 3> initial_h, initial_c;
  Ptr<T> output, final_h, final_c;
  Size steps, batch;
  Cell cell;

  // The recurrent weights of a unit's first gate. Each further gate's are `GATE_STRIDE` on.
  static constexpr i64 GATE_STRIDE = i64(HIDDEN) * HIDDEN;
  __device__ const Weight* weights_of(int direction, int unit) const {
    return weights.once() + direction * GATES * GATE_STRIDE + i64(unit) * HIDDEN;
  }

  __device__ Gates load_cell_weights(int direction, int unit) const {
    Gates own = {};
#pragma unroll
    for (int i = 0; i < CELL_WEIGHTS; ++i) {
      own[i] = cell_weights.once()[(direction * CELL_WEIGHTS + i) * HIDDEN + unit];
    }
    return own;
  }
};

// Loads an element of an initial state, which is zero if the state is absent.
__device__ inline Real load_initial(const Strided<const T, 3>& state, int direction, i64 row, int unit) {
  const T* data = state.data.once();
  const Size* strides = state.strides;
  const i64 offset = direction * strides[0].once() + row * strides[1].once() + unit * strides[2].once();
  return data ? widen(data[offset]) : 0;
}

// One hidden unit of one sequence, in one direction.
struct Unit {
  const Layer* layer;
  int direction;
  i64 row;
  int index;
  int length;       // of the sequence
  i64 position;     // in a dense [direction, row, unit] array
  bool has_output;  // whether the layer keeps the state of each step

  __device__ static Unit of(const Layer& layer, int direction, i64 row, int index) {
    const i64* lengths = layer.lengths.once();
    const int length = lengths ? lengths[row] : layer.steps.once();
    const i64 position = (direction * layer.batch.once() + row) * HIDDEN + index;
    return {&layer, direction, row, index, length, position, layer.output.address.once() != 0};
  }

  __device__ bool is_reversed() const { return REVERSED >> direction & 1; }

  // The time that a step handles. Steps past the sequence's end handle its padding.
  __device__ int time_of(int step) const { return is_reversed() && step < length ? length - 1 - step : step; }

  // The projected input of the first gate. Each further gate's is HIDDEN on.
  __device__ const Real* input_at(int step) const {
    const Size* strides = layer->projected.strides;
    const i64 start = row * strides[1].once() + direction * strides[2].once() + index;
    return layer->projected.data.once() + start + time_of(step) * strides[0].once();
  }

  __device__ T* output_at(int step) const {
    const i64 vector = (time_of(step) * layer->batch.once() + row) * DIRECTIONS + direction;
    return layer->output.once() + vector * HIDDEN + index;
  }

  __device__ UnitState load_initial_state() const {
    return {load_initial(layer->initial_h, direction, row, index),
            GATES == 4 ? load_initial(layer->initial_c, direction, row, index) : 0};
  }

  __device__ void store_final_state(const UnitState& state) const {
    layer->final_h.once()[position] = narrow<T>(length ? state.h : 0);
    if constexpr (GATES == 4) layer->final_c.once()[position] = narrow<T>(length ? state.c : 0);
  }
};

__device__ inline Gates load_gates(const Real* input) {
  Gates x;
#pragma unroll
  for (int gate = 0; gate < GATES; ++gate) x[gate] = input[gate * HIDDEN];
  return x;
}
