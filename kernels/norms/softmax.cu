// Softmax, or with LOG log-softmax. A team of threads holds a row in registers through the three passes
// (maximum, sum, quotient), so memory is read once and written once, and each exponential is taken once.
//
// A longer row is split into pieces, which also spreads a few long rows over the GPU. A first launch then
// writes each piece's maximum and sum, and a second one merges those, as in online softmax, and writes the
// output.
//
// Short strided rows, such as the classes of an image's pixels, take one thread each.
//
// Needs: T, Result, LOG, MOST_THREADS, SUMMARY_FIELDS, and a thread's VECTORS_HELD and ELEMENTS_HELD.

#include "common/divmod.cuh"
#include "common/row_teams.cuh"

using Real = Wide<T>;

// A peak is never below this, so that a piece of nothing but masked elements has a sum of 0.
constexpr Real LOWEST = sizeof(Real) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127;

__device__ inline Real larger(Real a, Real b) { return fmax(a, b); }

// Sums exp(x - peak). For a logarithm, maxima are counted apart, or their ones would swallow small terms.
struct Sum {
  Real terms = 0, peaks = 0;

  // Returns what `Normalizer` needs of the element.
  __device__ Real add(Real x, Real peak) {
    const Real term = exp(x - peak);
    LOG && x - peak == 0 ? ++peaks : terms += term;
    return LOG ? x : term;
  }

  __device__ void add(const Sum& other) { terms += other.terms, peaks += other.peaks; }
  __device__ Sum over(Team<>& team) const { return {team.sum(terms), LOG ? team.sum(peaks) : 0}; }
};

struct Summary {
  Real peak;
  Sum sum;
};
static_assert(sizeof(Summary) == SUMMARY_FIELDS * sizeof(Real));

__device__ inline Summary merge(Team<>& team, const Summary* pieces, i64 count) {
  Real peak = LOWEST;
#pragma unroll 1
  for (i64 i = team.member(); i < count; i += team.size()) peak = larger(peak, pieces[i].peak);
  peak = team.reduce(peak, larger);
  Sum sum;
#pragma unroll 1
  for (i64 i = team.member(); i < count; i += team.size()) {
    const auto [own_peak, own] = pieces[i];
    sum.add(own_peak == peak ? own : Sum{(own.terms + own.peaks) * exp(own_peak - peak)});
  }
  return {peak, sum.over(team)};
}

// Computes the outputs of a piece, whose own maximum is `peak`.
class Normalizer {
 public:
  __device__ Normalizer(const Summary& row, Real peak)
      : row_peak(row.peak),
        by(LOG ? log1p(row.sum.terms + (row.sum.peaks - 1)) : exp(peak - row.peak) / row.sum.terms) {}

  __device__ Result operator()(Real added) const {
    return narrow<Result>(LOG ? added - row_peak - by : added * by);
  }

 private:
  Real row_peak, by;
};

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
    const i64 whole = length, pieces = of_pieces ? ceil_div<i64>(whole, step * PACKS) : 1;
    const i64 all = rows * pieces;
    await_previous_kernel();

    each_row(all, [&](i64 index, bool is_own) {
      i64 row = index;
      const i64 skipped = of_pieces ? divmod(row, pieces) * step * PACKS : 0, start = row * whole + skipped;
      const int count = min(whole - skipped, i64(step * PACKS));
      Pack<T, WIDTH> packs[PACKS];
#pragma unroll
      for (int k = 0; k < PACKS; ++k) {  // repeating the last pack leaves the peak as it is
        const int offset = min(first + k * step, count - WIDTH);
        packs[k] = *reinterpret_cast<const Pack<T, WIDTH>*>(source + start + offset);
      }
      Real peak = LOWEST, added[PACKS][WIDTH];
#pragma unroll
      for (int i = 0; i < PACKS * WIDTH; ++i) peak = larger(peak, widen(packs[i / WIDTH][i % WIDTH]));
      peak = team.reduce(peak, larger);
      Sum sum;
#pragma unroll
      for (int k = 0; k < PACKS; ++k) {
        Sum of_pack;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) added[k][i] = of_pack.add(widen(packs[k][i]), peak);
        if (first + k * step < count) sum.add(of_pack);
      }
      const Summary own{peak, sum.over(team)};
      if (!target) {
        if (team.member() == 0) of_pieces[index] = own;
        return;
      }

      const Normalizer divide(of_pieces ? merge(team, of_pieces + row * pieces, pieces) : own, peak);
#pragma unroll
      for (int k = 0; k < PACKS; ++k) {
        Pack<Result, WIDTH> pack;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) pack[i] = divide(added[k][i]);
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

// Calls visit(k, element), with several loads in flight.
template <class Visit>
__device__ inline void each_in_column(const T* source, int count, i64 stride, Visit visit) {
#pragma unroll 1
  for (int first = 0; first < count; first += ELEMENTS_HELD) {
    T values[ELEMENTS_HELD];
#pragma unroll
    for (int k = 0; k < ELEMENTS_HELD; ++k) values[k] = source[min(first + k, count - 1) * stride];
#pragma unroll
    for (int k = 0; k < ELEMENTS_HELD; ++k) {
      if (first + k < count) visit(first + k, widen(values[k]));
    }
  }
}

// Along the middle axis of [outer, length, inner]. The cache serves the second and third passes.
extern "C" __global__ void softmax_columns(Ptr<const T> x, Ptr<Result> result, Size outer, Size length,
                                           Size inner) {
  const i64 stride = inner, columns = outer * stride;
  const int count = i64(length);
  await_previous_kernel();

  for (i64 index = thread_index(); index < columns; index += thread_count()) {
    i64 matrix = index;
    const i64 column = divmod(matrix, stride), start = matrix * count * stride + column;
    const T* source = x.once() + start;
    Summary row{LOWEST};
    each_in_column(source, count, stride, [&](int, Real value) { row.peak = larger(row.peak, value); });
    each_in_column(source, count, stride, [&](int, Real value) { row.sum.add(value, row.peak); });
    const Normalizer divide(row, row.peak);
    each_in_column(source, count, stride, [&](int k, Real value) {
      result.once()[start + k * stride] = divide(Sum().add(value, row.peak));
    });
  }
}
