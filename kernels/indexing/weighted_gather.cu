// Weighted gather, for Resize, GridSample and RoiAlign: result[b, o, i, m, n] is the sum or the maximum, over
// the taps t, of weights[t, b, i] * x[b, o, indices[t, b, i], m, n].
//
// A thread looks up each tap once for several outputs: a vector along n where that is aligned, and otherwise
// LINES values of o. Taps are the slowest axis of their tables, so those loads coalesce. An index outside x
// is skipped.
//
// Needs: T, Result, THREADS, VECTOR, LINES, TAKES_MAX.

#include "common/divmod.cuh"
#include "elementwise/scalar.cuh"

constexpr int TAPS_AT_ONCE = 2;

struct WeightedGather {
  Strided<const T, 5> x;
  Ptr<const i64> indices;
  Ptr<const Wide<T>> weights;  // absent if all are 1
  Strided<Result, 5> result;
  Size batch, outer, length, middle, inner;  // of x
  Size taps, count;

  template <int WIDTH, int LINES>
  __device__ void run() const {
    const i64 across = inner.once() / WIDTH, bands = ceil_div<i64>(outer.once(), LINES);
    const i64 tasks = batch.once() * bands * count.once() * middle.once() * across;
    const FastDivmod by_inner = across, by_middle = middle.once(), by_count = count.once(), by_bands = bands;
    await_previous_kernel();

    for (i64 task = thread_index(); task < tasks; task += thread_count()) {
      i64 b = task;
      const i64 n = by_inner.divmod(b) * WIDTH, m = by_middle.divmod(b), i = by_count.divmod(b);
      const i64 o = by_bands.divmod(b) * LINES;
      const int lines = min(outer.once() - o, i64(LINES));
      Wide<T> totals[LINES][WIDTH];
      gather(totals, locate(x, b, o, m, n), lines, b * count.once() + i);
      Result* target = locate(result, b, o, m, n) + i * result.strides[2].once();
#pragma unroll
      for (int line = 0; line < LINES; ++line, target += result.strides[1].once()) {
        Pack<Result, WIDTH> rounded;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) rounded[k] = narrow<Result>(totals[line][k]);
        if (line == 0 || line < lines) *reinterpret_cast<Pack<Result, WIDTH>*>(target) = rounded;
      }
    }
  }

  template <class U>
  __device__ static U* locate(const Strided<U, 5>& tensor, i64 b, i64 o, i64 m, i64 n) {
    const auto stride = [&](int axis) { return tensor.strides[axis].once(); };
    return tensor.data.once() + (b * stride(0) + o * stride(1) + m * stride(3) + n * stride(4));
  }

  // Loads are unconditional: a skipped tap reads the first element.
  template <int WIDTH, int LINES>
  __device__ void gather(Wide<T> (&totals)[LINES][WIDTH], const T* source, int lines, i64 first_entry) const {
#pragma unroll
    for (int k = 0; k < LINES * WIDTH; ++k) totals[k / WIDTH][k % WIDTH] = TAKES_MAX ? -infinity() : 0;
#pragma unroll 1
    for (i64 first = 0; first < taps.once() && length.once() > 0; first += TAPS_AT_ONCE) {
      Pack<T, WIDTH> values[TAPS_AT_ONCE][LINES];
      Wide<T> factors[TAPS_AT_ONCE];
      bool is_valid[TAPS_AT_ONCE];
#pragma unroll
      for (int t = 0; t < TAPS_AT_ONCE; ++t) {
        const i64 entry = first_entry + min(first + t, taps.once() - 1) * batch.once() * count.once();
        const u64 index = indices.once()[entry];
        factors[t] = weights.once() ? weights.once()[entry] : 1;
        is_valid[t] = first + t < taps.once() && index < length.once();
        const T* tap = source + (is_valid[t] ? i64(index) : 0) * x.strides[2].once();
#pragma unroll
        for (int line = 0; line < LINES; ++line) {
          values[t][line] =
              *reinterpret_cast<const Pack<T, WIDTH>*>(tap + min(line, lines - 1) * x.strides[1].once());
        }
      }
#pragma unroll
      for (int t = 0; t < TAPS_AT_ONCE; ++t) {
#pragma unroll
        for (int k = 0; k < LINES * WIDTH; ++k) {
          Wide<T>& total = totals[k / WIDTH][k % WIDTH];
          const Wide<T> term = widen(values[t][k / WIDTH][k % WIDTH]) * factors[t];
          if (is_valid[t]) total = TAKES_MAX ? scalar::maximum(total, term) : total + term;
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    weighted_gather(const WeightedGather arguments, bool has_vectors) {
  has_vectors ? arguments.run<VECTOR, 1>() : arguments.run<1, LINES>();
}
