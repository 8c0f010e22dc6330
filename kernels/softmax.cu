// Softmax along rows. A team holds a row in registers through the three passes (maximum, sum, quotient), so
// memory is read once and written once, and each exponential is taken once.
//
// A row that is too long for that is cut into pieces, which also spreads a few long rows over the GPU. A
// first launch then leaves each piece's maximum and sum, and a second one merges those and writes the result.
//
// Needs: T, Result, MOST_THREADS, and the VECTORS_HELD or ELEMENTS_HELD of a thread.

#include "peel.cuh"
#include "rows.cuh"

using Real = Wide<T>;

struct Summary {
  Real peak, sum;  // of exp(x - peak)
};

// A peak is never below this, so that a piece of nothing but masked elements has a sum of 0.
constexpr Real LOWEST = sizeof(Real) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127;

__device__ inline Real larger(Real a, Real b) { return fmax(a, b); }

__device__ inline Summary merge(Team<>& team, const Summary* pieces, i64 count) {
  Real peak = LOWEST, sum = 0;
#pragma unroll 1
  for (i64 i = team.member(); i < count; i += team.size()) peak = larger(peak, pieces[i].peak);
  peak = team.reduce(peak, larger);
#pragma unroll 1
  for (i64 i = team.member(); i < count; i += team.size()) sum += pieces[i].sum * exp(pieces[i].peak - peak);
  return {peak, team.sum(sum)};
}

struct Softmax {
  Ptr<const T> x;
  Ptr<Result> result;      // absent in the first of two launches
  Ptr<Summary> summaries;  // absent if there is only one
  Size rows, length;

  template <int WIDTH, int PACKS>
  __device__ void run() const {
    const T* source = x;
    Result* target = result;
    Summary* of_pieces = summaries;
    Team<> team;
    const int step = team.size() * WIDTH, first = team.member() * WIDTH;
    const i64 whole = length, pieces = of_pieces ? ceil_div<i64>(whole, step * PACKS) : 1,
              all = rows * pieces;
    await_previous_kernel();

    each_row(all, [&](i64 index, bool is_own) {
      i64 row = index;
      const i64 skipped = of_pieces ? peel(row, pieces) * step * PACKS : 0, start = row * whole + skipped;
      const int count = min(whole - skipped, i64(step * PACKS));
      Pack<T, WIDTH> packs[PACKS];
#pragma unroll
      for (int k = 0; k < PACKS; ++k) {  // repeating the last pack leaves the peak as it is
        packs[k] =
            *reinterpret_cast<const Pack<T, WIDTH>*>(source + start + min(first + k * step, count - WIDTH));
      }
      Real peak = LOWEST, sum = 0, terms[PACKS][WIDTH];
#pragma unroll
      for (int i = 0; i < PACKS * WIDTH; ++i) peak = larger(peak, widen(packs[i / WIDTH][i % WIDTH]));
      peak = team.reduce(peak, larger);
#pragma unroll
      for (int k = 0; k < PACKS; ++k) {
        Real of_pack = 0;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) of_pack += terms[k][i] = exp(widen(packs[k][i]) - peak);
        if (first + k * step < count) sum += of_pack;
      }
      sum = team.sum(sum);
      if (!target) {
        if (team.member() == 0) of_pieces[index] = {peak, sum};
        return;
      }

      Real scale = 1;
      if (of_pieces) {
        const Summary of_row = merge(team, of_pieces + row * pieces, pieces);
        scale = exp(peak - of_row.peak), sum = of_row.sum;
      }
      scale /= sum;
#pragma unroll
      for (int k = 0; k < PACKS; ++k) {
        Pack<Result, WIDTH> pack;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) pack[i] = narrow<Result>(terms[k][i] * scale);
        const int offset = first + k * step;
        if (is_own && offset < count) *reinterpret_cast<decltype(pack)*>(target + start + offset) = pack;
      }
    });
  }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
    softmax(const Softmax arguments, bool has_vectors) {
  has_vectors ? arguments.run<16 / sizeof(T), VECTORS_HELD>() : arguments.run<1, ELEMENTS_HELD>();
}
