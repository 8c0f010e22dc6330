// Layer norm and RMS norm. A team of threads holds a row in registers, so memory is read once and written
// once. The variance is summed around the mean, in a second pass, which stays accurate where the mean is
// large.
//
// Three elementwise chains are fused. `prologue` computes the rows, such as a sum with a residual. `epilogue`
// takes the normalised values and the rows' own, and stores the output. `side_output` stores the rows for
// other readers.
//
// The usual case is VECTORIZED: rows have a constant LENGTH, a TEAM holds all of one, and every operand comes
// in whole, aligned vectors. All loads are then unconditional, so a row waits for memory once. Otherwise
// those two constants are 0, and the part of a row that is too long to hold is read again in each pass.
//
// Needs: T, Weight, Bias, CENTER, HAS_WEIGHT, HAS_BIAS, HAS_CONSTANT_FACTORS, KEEPS_ROWS, LENGTH, TEAM,
// PACKS_HELD, MOST_THREADS, and a Chain in each of the three namespaces.

#include "common/divmod.cuh"
#include "common/row_teams.cuh"

using Real = Wide<T>;
using RowTeam = Team<TEAM>;
constexpr int WIDTH = 16 / sizeof(T);
constexpr bool VECTORIZED = LENGTH > 0;

template <int RANK, int W>
struct InRow : Position<RANK, W> {
  i64 flat;  // the index in a result, which is dense

  template <class U>
  __device__ Pack<U, W> load(const Strided<const U, RANK>& operand) const {
    if constexpr (!VECTORIZED) return Position<RANK, W>::load(operand);
    const auto [outer, inner, start] = this->coordinates;
    const U* row =
        operand.data.once() + (outer * operand.strides[0].once() + inner * operand.strides[1].once());
    return *reinterpret_cast<const Pack<U, W>*>(row + start);
  }

  template <class U>
  __device__ void store(const Strided<U, RANK>& operand, const Pack<U, W> pack) const {
    if constexpr (VECTORIZED) {
      *reinterpret_cast<Pack<U, W>*>(operand.data.once() + flat) = pack;
    } else {
      store_pack(operand.data.once() + flat, pack, this->count);
    }
  }
};

// A position at which a chain's result goes to registers.
template <int RANK, int W>
struct Held : InRow<RANK, W> {
  Pack<T, W>& pack;
  __device__ void store(const Strided<T, RANK>&, const Pack<T, W>& result) const { pack = result; }
};

// Where this thread's pack `k` starts. A vectorized one past the row's end is loaded from the last instead.
__device__ inline i64 start_of(i64 k) { return (k * RowTeam::size() + RowTeam::member()) * WIDTH; }
__device__ inline int loaded_start_of(int k) { return min(int(start_of(k)), LENGTH - WIDTH); }

// The weight or the bias.
template <class U, bool EXISTS>
struct Factor {
  const U* data;
  Pack<U, WIDTH> held[PACKS_HELD];

  __device__ Factor(const U* data) : data(data) {
#pragma unroll
    for (int k = 0; k < PACKS_HELD * EXISTS * VECTORIZED; ++k) {
      held[k] = *reinterpret_cast<const Pack<U, WIDTH>*>(data + loaded_start_of(k));
    }
  }

  __device__ Pack<U, WIDTH> pack(i64 k, int count) const {
    if constexpr (!EXISTS) return {};
    return VECTORIZED ? held[k] : load_pack<WIDTH>(data + start_of(k), count);
  }
};

struct Row {
  const prologue::Chain& chain;
  i64 index, outer, inner, length;
  Pack<T, WIDTH> held[PACKS_HELD];

  __device__ Row(const prologue::Chain& chain, i64 index, i64 inner_count, i64 length)
      : chain(chain), index(index), outer(index), inner(divmod(outer, inner_count)), length(length) {
#pragma unroll
    for (int k = 0; k < PACKS_HELD; ++k) {
      if (VECTORIZED || start_of(k) < length) held[k] = load(VECTORIZED ? loaded_start_of(k) : start_of(k));
    }
  }

  __device__ InRow<3, WIDTH> at(i64 start) const {
    const int count = VECTORIZED ? WIDTH : min(length - start, i64(WIDTH));
    return {{{outer, inner, start}, count}, index * length + start};
  }

  __device__ Pack<T, WIDTH> load(i64 start) const {
    Pack<T, WIDTH> pack;
    chain.run(Held<3, WIDTH>{at(start), pack}, nullptr);
    return pack;
  }

  // Calls visit(k, pack, position) for each of this thread's packs.
  template <class Visit>
  __device__ void each_pack(Visit visit) const {
#pragma unroll
    for (int k = 0; k < PACKS_HELD; ++k) {
      if (start_of(k) < length) visit(k, held[k], at(start_of(k)));
    }
    for (i64 k = PACKS_HELD; !VECTORIZED && start_of(k) < length; ++k) {
      visit(k, load(start_of(k)), at(start_of(k)));
    }
  }

  // This thread's sum of term(element). The part that is not held may be long, so it is added in double.
  template <class Term>
  __device__ Real sum(Term term) const {
    Real of_held = 0;
    double of_rest = 0;
    each_pack([&](i64 k, const Pack<T, WIDTH>& pack, const InRow<3, WIDTH>& at) {
      Real of_pack = 0;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (i < at.count) of_pack += term(widen(pack[i]));
      }
      if (k < PACKS_HELD) {
        of_held += of_pack;
      } else {
        of_rest += of_pack;
      }
    });
    return VECTORIZED ? of_held : of_held + Real(of_rest);
  }
};

template <class Chain>
__device__ inline void store_side_output(const Chain& chain, const InRow<3, WIDTH>& at, const Real* sums) {
  if constexpr (KEEPS_ROWS) chain.run(at, sums);
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    normalize(const __grid_constant__ prologue::Chain prologue, const epilogue::Chain epilogue,
              const side_output::Chain side_output, Ptr<const Weight> weight_at, Ptr<const Bias> bias_at,
              Size row_count, Size inner_count, Size row_length, Real epsilon) {
  const i64 rows = row_count, inner = inner_count, length = VECTORIZED ? LENGTH : i64(row_length);
  if (!HAS_CONSTANT_FACTORS) await_previous_kernel();
  const Factor<Weight, HAS_WEIGHT> weight(weight_at);
  const Factor<Bias, HAS_BIAS> bias(bias_at);
  if (HAS_CONSTANT_FACTORS) await_previous_kernel();

  RowTeam team;
  each_row(rows, [&](i64 index, bool is_own) {
    const Row row(prologue, index, inner, length);
    const Real mean = CENTER ? team.sum(row.sum([](Real value) { return value; })) / length : 0;
    const Real squares = team.sum(row.sum([&](Real value) { return (value - mean) * (value - mean); }));
    const Real inverse_deviation = 1 / sqrt(squares / length + epsilon);
    if (!is_own) return;

    row.each_pack([&](i64 k, const Pack<T, WIDTH>& pack, const InRow<3, WIDTH>& at) {
      const auto weights = weight.pack(k, at.count);
      const auto biases = bias.pack(k, at.count);
      Real sums[2 * WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        sums[i] = (widen(pack[i]) - mean) * inverse_deviation;
        if (HAS_WEIGHT) sums[i] *= Real(widen(weights[i]));
        if (HAS_BIAS) sums[i] += Real(widen(biases[i]));
        sums[WIDTH + i] = widen(pack[i]);
      }
      epilogue.run(at, sums);
      store_side_output(side_output, at, sums);
    });
  });
}
