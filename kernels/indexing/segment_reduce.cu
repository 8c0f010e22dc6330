// Embedding bags: result[s, :] reduces table[indices[i], :] * weights[i] over i from starts[s] to ends[s].
//
// A thread takes one column of one segment, so a warp reads whole rows, and sums them in order with no
// atomics. It has AT_ONCE rows in flight. An index out of range fails the run, and its row is not read.
//
// Needs: T, Total, Index, THREADS, AT_ONCE, and those of reductions/reduce_ops.cuh.

#include "common/divmod.cuh"
#include "reductions/reduce_ops.cuh"

template <class U>
__device__ inline U element(const Strided<const U, 1>& vector, i64 i) {
  return vector.data.once()[i * vector.strides[0].once()];
}

// Applies Python's rules for a bound of a slice.
__device__ inline i64 clamp_bound(i64 bound, i64 length) {
  return min(max(bound < 0 ? bound + length : bound, 0ll), length);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    segment_reduce(Ptr<const T> table_at, Strided<const Index, 1> indices, Strided<const T, 1> weights,
                   Strided<const i64, 1> starts, Strided<const i64, 1> ends, Ptr<T> result, Size table_rows,
                   Size row_length, Size list_length, Size segments, Check in_range, double identity,
                   bool takes_mean) {
  const T* table = table_at;
  const i64 rows = table_rows, width = row_length, length = list_length, tasks = segments * width;
  await_previous_kernel();

  for (i64 task = thread_index(); task < tasks; task += thread_count()) {
    i64 segment = task;
    const i64 column = divmod(segment, width);
    const i64 start = clamp_bound(element(starts, segment), length);
    const i64 end = clamp_bound(element(ends, segment), length);
    Total total = identity;
    for (i64 first = start; first < end; first += AT_ONCE) {
      i64 found[AT_ONCE];
      Wide<T> terms[AT_ONCE];
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        const i64 i = min(first + k, end - 1);
        found[k] = indices.data.once() ? element(indices, i) : i;
        terms[k] = weights.data.once() ? widen(element(weights, i)) : 1;
      }
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        const u64 row = found[k] < 0 ? found[k] + rows : found[k];
        terms[k] *= row < rows ? widen(table[row * width + column]) : 0;
      }
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        if (found[k] < -rows || found[k] >= rows) in_range.fail(found[k]);
        if (first + k < end) total = combine<Total>(total, terms[k]);
      }
    }
    result.once()[task] = narrow<T>(takes_mean ? total / max(end - start, 1ll) : total);
  }
}
