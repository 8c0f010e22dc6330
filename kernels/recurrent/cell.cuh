// One time step of one hidden unit of an RNN, GRU or LSTM, as in gpurt/prims/recurrent/cells.py.
//
// A step has one phase for each recurrent GEMM. A GRU whose reset gate scales the GEMM's input has two.
//
// Needs: T, GATES (1 for RNN, 3 for GRU, 4 for LSTM), PHASES, ACTIVATIONS, CLIPS, INPUT_FORGET, and
// CELL_WEIGHTS: a unit's count of LSTM's peepholes or of GRU's separate recurrent bias.
#pragma once

#include "recurrent/activations.cuh"

using Real = Wide<T>;

// The gates whose sums a phase needs.
template <int PHASE>
constexpr int FIRST_GATE = 2 * PHASE;
template <int PHASE>
constexpr int GATE_COUNT = PHASES == 1 ? GATES : 2 - PHASE;

// A value for each gate of a unit.
struct Gates {
  Real values[GATES];
  __device__ Real& operator[](int gate) { return values[gate]; }
  __device__ Real operator[](int gate) const { return values[gate]; }
};

struct alignas(2 * sizeof(Real)) UnitState {
  Real h;
  Real c;  // LSTM's cell state, or GRU's update gate between two phases
};

struct Cell {
  Value<Real> parameters[3][2];  // each activation's alpha and beta
  Value<Real> clip;

  // Updates the state from the projected input `x` and this phase's recurrent sums. Returns the unit's
  // element of the next GEMM's input.
  template <int PHASE>
  __device__ Real advance(UnitState& state, const Gates& x, const Gates& sums, const Gates& weights) const {
    if constexpr (GATES == 4) {
      const auto gate = [&](int i) {
        return clipped<0>(CELL_WEIGHTS ? x[i] + sums[i] + weights[i] * state.c : x[i] + sums[i]);
      };
      const Real admit = gate(0), keep = INPUT_FORGET ? 1 - admit : gate(2);
      state.c = keep * state.c + admit * clipped<1>(x[3] + sums[3]);
      state.h = gate(1) * unclipped<2>(state.c);
    } else if constexpr (GATES == 3) {
      Real recalled = sums[2];
      if constexpr (PHASE == 0) {
        state.c = clipped<0>(x[0] + sums[0]);
        const Real reset = clipped<0>(x[1] + sums[1]);
        if constexpr (PHASES == 2) return reset * state.h;
        recalled = reset * (recalled + weights[0]);
      }
      state.h = (1 - state.c) * clipped<1>(x[2] + recalled) + state.c * state.h;
    } else {
      state.h = clipped<0>(x[0] + sums[0]);
    }
    return state.h;
  }

  template <int INDEX>
  __device__ Real unclipped(Real x) const {
    constexpr Activation FUNCTION = ACTIVATIONS[INDEX];
    return activate(FUNCTION, x, parameters[INDEX][0].value, parameters[INDEX][1].value);
  }

  template <int INDEX>
  __device__ Real clipped(Real x) const {
    return unclipped<INDEX>(CLIPS ? clamp(x, -clip.value, clip.value) : x);
  }
};
