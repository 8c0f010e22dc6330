// Scatter with a reduction: table[rows[i], :] op= updates[i, :], where a negative row is skipped.
//
// `order` sorts the updates by row. A thread takes one column of one update, and if that is the first for its
// row, combines them all in order: no atomics, so the result is the same on every run. Floats are summed in
// double, so that a row with many updates does not drift.
//
// Needs: T, Total, THREADS, and those of reductions/reduce_ops.cuh.

#include "reductions/reduce_ops.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    scatter_reduce(Ptr<const i64> rows_at, Ptr<const i64> order_at, Ptr<const T> updates_at, Ptr<T> table_at,
                   Size update_count, Size row_length) {
  await_previous_kernel();
  const i64* rows = rows_at;
  const i64* order = order_at;
  const T* updates = updates_at;
  T* table = table_at;
  const i64 count = update_count, width = row_length;

  for (i64 index = thread_index(); index < count * width; index += thread_count()) {
    const i64 first = index / width, column = index - first * width, row = rows[order[first]];
    if (row < 0 || (first > 0 && rows[order[first - 1]] == row)) continue;
    Total total = widen(table[row * width + column]);
    for (i64 i = first; i < count && rows[order[i]] == row; ++i) {
      total = combine<Total>(total, widen(updates[order[i] * width + column]));
    }
    table[row * width + column] = narrow<T>(total);
  }
}
