// Writes rows: table[rows[i], :] = updates[i, :], where a negative row is skipped.
//
// Rows move as raw units of up to 16 bytes, as in gather.cu. If a row may be named twice, `claim_rows` first
// leaves the last i that names it in `winners`, and only that one is written. Only the rows that are named are
// touched, so the cost does not grow with the table.

#include "units.cuh"

// Launched twice: to clear the winners, and then to choose them.
extern "C" __global__ void __launch_bounds__(THREADS)
    claim_rows(Ptr<const i64> rows_at, Ptr<u64> winners_at, Size update_count, bool clearing) {
  await_previous_kernel();
  const i64* rows = rows_at;
  u64* winners = winners_at;
  const i64 count = update_count;

  for (i64 i = thread_index(); i < count; i += thread_count()) {
    if (rows[i] < 0) continue;
    clearing ? atomicExch(winners + rows[i], 0) : atomicMax(winners + rows[i], u64(i));
  }
}

struct Scatter {
  Ptr<const i64> rows_at, winners_at;
  Size updates_at, table_at, update_count, row_units;

  template <class Unit>
  __device__ void run() const {
    const i64 *rows = rows_at, *winners = winners_at;
    const Unit* updates = global_pointer<const Unit>(updates_at);
    Unit* table = global_pointer<Unit>(table_at);
    const bool distinct = winners_at.address == 0;
    const i64 width = row_units, units = update_count * width;

    for (i64 unit = thread_index(); unit < units; unit += thread_count()) {
      const i64 i = unit / width, row = rows[i];
      if (row >= 0 && (distinct || winners[row] == i)) table[(row - i) * width + unit] = updates[unit];
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const Scatter arguments, int unit_bytes) {
  await_previous_kernel();
  copy_in_units(unit_bytes, arguments);
}
