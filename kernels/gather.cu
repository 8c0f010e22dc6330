// Gathers rows: result[o, i, :] = table[o, indices[i], :].
//
// Rows are copied as raw units of up to 16 bytes, so neighbouring threads read and write neighbouring memory.
// A thread looks its index up once for LINES values of o. An index out of range fails the run, and its row
// is zeroed instead of read.
//
// Needs: Index, LINES.

#include "peel.cuh"
#include "units.cuh"

struct Gather {
  Size table_at;
  Ptr<const Index> indices_at;
  Size result_at, outer, table_rows, index_count, row_units;
  Check in_range;

  template <class Unit>
  __device__ void run() const {
    const Unit* table = global_pointer<const Unit>(table_at);
    const Index* indices = indices_at;
    Unit* result = global_pointer<Unit>(result_at);
    const i64 groups = outer, rows = table_rows, count = index_count, width = row_units;
    const i64 tasks = ceil_div<i64>(groups, LINES) * count * width;
    const Divisor by_width = width, by_count = count;
    await_previous_kernel();

    for (i64 task = thread_index(); task < tasks; task += thread_count()) {
      i64 band = task;
      const i64 column = by_width.peel(band), place = by_count.peel(band), group = band * LINES;
      const i64 index = indices[place], row = index < 0 ? index + rows : index;
      const bool exists = u64(row) < rows;
      if (!exists) in_range.fail(index);
      const int lines = min(groups - group, i64(LINES));
      const Unit* source = table + (group * rows + row) * width + column;
      Unit* target = result + (group * count + place) * width + column;
      Unit values[LINES] = {};
#pragma unroll
      for (int line = 0; line < LINES; ++line, source += rows * width) {
        if (exists && line < lines) values[line] = *source;
      }
#pragma unroll
      for (int line = 0; line < LINES; ++line, target += count * width) {
        if (line < lines) *target = values[line];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(256) gather(const Gather arguments, int unit_bytes) {
  copy_in_units(unit_bytes, arguments);
}
