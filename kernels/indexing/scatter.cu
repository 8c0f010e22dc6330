// Scatters rows: table[rows[i], :] = updates[i, :], where a negative row is skipped.
//
// Rows are copied as raw vectors of up to 16 bytes. If a row may be named twice, `claim_rows` first finds the
// last i that names it with atomicMax, and only that update is written. Only the named rows are touched, so
// the cost does not grow with the table.
//
// Needs: THREADS.

#include "indexing/vector_copy.cuh"

// Launched twice: to clear `last_updates`, and then to fill it.
extern "C" __global__ void __launch_bounds__(THREADS)
    claim_rows(Ptr<const i64> rows_at, Ptr<u64> last_updates_at, Size update_count, bool clearing) {
  await_previous_kernel();
  const i64* rows = rows_at;
  u64* last_updates = last_updates_at;
  const i64 count = update_count;

  for (i64 i = thread_index(); i < count; i += thread_count()) {
    if (rows[i] < 0) continue;
    clearing ? atomicExch(last_updates + rows[i], 0) : atomicMax(last_updates + rows[i], u64(i));
  }
}

struct Scatter {
  Ptr<const i64> rows_at, last_updates_at;
  Size updates_at, table_at, update_count, row_vectors;

  template <class Vector>
  __device__ void run() const {
    const i64 *rows = rows_at, *last_updates = last_updates_at;
    const Vector* updates = global_pointer<const Vector>(updates_at);
    Vector* table = global_pointer<Vector>(table_at);
    const bool distinct = last_updates_at.address == 0;
    const i64 width = row_vectors, vectors = update_count * width;

    for (i64 vector = thread_index(); vector < vectors; vector += thread_count()) {
      const i64 i = vector / width, row = rows[i];
      if (row >= 0 && (distinct || last_updates[row] == i)) {
        table[(row - i) * width + vector] = updates[vector];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const Scatter arguments, int vector_bytes) {
  await_previous_kernel();
  dispatch_vector_type(vector_bytes, arguments);
}
