// What the kernels for one phase of one time step share: the states that pass from launch to launch, and the
// cell as the GEMM's epilogue.
//
// A layer is PHASES launches with IS_FIRST, which read the initial states, and then one launch for each
// further phase. Only the states depend on the launch before, so everything else is loaded while that runs.
// Launches past the last step return at once. `initial_h` must be dense.
//
// Needs: those of layer.cuh; IS_FIRST, and ROWS and UNITS, the tile of a thread block.
#pragma once

#include "recurrent/layer.cuh"

struct Workspace {
  Ptr<Real> vectors[2];  // the GEMM's input and the next one's, in turn
  Ptr<UnitState> states;
};

// This block's tile of one launch. Rows and units past the end repeat the last, and store nothing.
template <int PHASE>
struct StepTile {
  static constexpr bool READS_INITIAL = IS_FIRST && PHASE == 0;
  using Input = const Conditional<READS_INITIAL, T, Real>;
  static constexpr int UNIT_TILES = ceil_div(HIDDEN, UNITS);

  const Layer& layer;
  int step, direction, first_unit;
  i64 batch, first_row;
  Input* vectors;  // the GEMM's input, or null for zeros
  Real* next_vectors;
  UnitState* states;

  __device__ StepTile(const Layer& layer, const Workspace& workspace, int launch)
      : layer(layer),
        step(IS_FIRST ? 0 : 1 + launch / PHASES),
        direction(blockIdx.x / UNIT_TILES % DIRECTIONS),
        first_unit(blockIdx.x % UNIT_TILES * UNITS),
        batch(layer.batch),
        first_row(i64(blockIdx.x / (UNIT_TILES * DIRECTIONS)) * ROWS),
        states(workspace.states) {
    const i64 even = workspace.vectors[0].address, odd = workspace.vectors[1].address;
    const bool is_odd = (step * PHASES + PHASE) % 2;
    vectors = global_pointer<Input>(READS_INITIAL ? layer.initial_h.data.address : is_odd ? odd : even);
    next_vectors = global_pointer<Real>(is_odd ? even : odd);
  }

  __device__ bool is_empty() const { return first_row >= batch || step >= layer.steps; }
  __device__ i64 row_at(int row) const { return min(first_row + row, batch - 1); }
  __device__ int unit_at(int unit) const { return min(first_unit + unit, HIDDEN - 1); }

  // The weights of a unit of the tile, for the phase's gate number `gate`.
  __device__ const Weight* weights_of(int unit, int gate) const {
    return layer.weights_of(direction, unit_at(unit)) + (FIRST_GATE<PHASE> + gate) * Layer::GATE_STRIDE;
  }

  // Loads a chunk of the GEMM's input. A sequence that has ended gives stale values, whose sums nothing uses.
  template <int N>
  __device__ Pack<Real, N> load_vector(int row, int k) const {
    if (READS_INITIAL && !vectors) return {};
    return widen_pack(load_chunk<N>(vectors + (direction * batch + row_at(row)) * HIDDEN, k));
  }
};

// The cell of one row and unit of a tile.
struct CellEpilogue {
  Unit unit;
  bool is_inside;   // its row and unit exist
  bool is_running;  // and its sequence has not ended
  Gates x, cell_weights;
  T* output;
  UnitState state = {};

  // Loads what no step writes. Only with IS_FIRST must this wait for the previous kernel.
  template <class Tile>
  __device__ void load_inputs(const Tile& tile, int row, int index) {
    unit = Unit::of(tile.layer, tile.direction, tile.row_at(row), tile.unit_at(index));
    is_inside = row < ROWS && tile.first_row + row < tile.batch && tile.first_unit + index < HIDDEN;
    is_running = is_inside && tile.step < unit.length;
    x = load_gates(unit.input_at(tile.step));
    cell_weights = tile.layer.load_cell_weights(tile.direction, unit.index);
    output = unit.output_at(tile.step);
  }

  template <class Tile>
  __device__ void load_state(const Tile& tile) {
    if (is_running) state = Tile::READS_INITIAL ? unit.load_initial_state() : tile.states[unit.position];
    __syncwarp();  // or ptxas moves the load after the GEMM, where nothing hides its latency
  }

  template <int PHASE>
  __device__ void finish(const StepTile<PHASE>& tile, const Gates& sums) {
    if (is_running) {
      const Cell& cell = tile.layer.cell;
      tile.next_vectors[unit.position] = cell.advance<PHASE>(state, x, sums, cell_weights);
      tile.states[unit.position] = state;
    }
    if (!is_inside || PHASE < PHASES - 1) return;
    if (unit.has_output) *output = narrow<T>(state.h);
    if (tile.step == max(unit.length - 1, 0)) unit.store_final_state(state);
  }
};

template <int PHASE>
__device__ void run_phase(const StepTile<PHASE>& tile);  // each kernel defines it

template <int PHASE = 0>
__device__ void run_launch(const Layer& layer, const Workspace& workspace, int launch) {
  if constexpr (PHASE + 1 < PHASES) {
    if (launch % PHASES != PHASE) return run_launch<PHASE + 1>(layer, workspace, launch);
  }
  const StepTile<PHASE> tile(layer, workspace, launch);
  if (tile.is_empty()) return await_previous_kernel();
  run_phase(tile);
}
