// Gathers rows: result[o, i, :] = table[o, indices[i], :].
//
// Rows are copied as raw vectors of up to 16 bytes, with coalesced loads and stores. A thread looks its index
// up once for LINES vectors: at that many values of o or, with CUTS_ROWS, in that many parts of the row. An
// index out of range fails the run, and its row is zeroed instead of read.
//
// Needs: Index, THREADS, LINES, CUTS_ROWS.

#include "common/divmod.cuh"
#include "indexing/vector_copy.cuh"

struct Gather {
  Size table_at;
  Strided<const Index, 1> index_list;
  Size result_at, outer, table_rows, index_count, row_vectors;
  Check in_range;

  template <class Vector>
  __device__ void run() const {
    const Vector* table = global_pointer<const Vector>(table_at);
    const Index* indices = index_list.data;
    const i64 index_stride = index_list.strides[0];
    Vector* result = global_pointer<Vector>(result_at);
    const i64 groups = outer, rows = table_rows, count = index_count, width = row_vectors;
    const i64 across = CUTS_ROWS ? ceil_div<i64>(width, LINES) : width;
    const i64 tasks = (CUTS_ROWS ? 1 : ceil_div<i64>(groups, LINES)) * count * across;
    const FastDivmod by_across = across, by_count = count;
    await_previous_kernel();

    for (i64 task = thread_index(); task < tasks; task += thread_count()) {
      i64 band = task;
      const i64 column = by_across.divmod(band), place = CUTS_ROWS ? band : by_count.divmod(band);
      const i64 group = CUTS_ROWS ? 0 : band * LINES;
      const i64 index = indices[place * index_stride], row = index < 0 ? index + rows : index;
      const bool exists = u64(row) < rows;
      if (!exists) in_range.fail(index);
      const auto has = [&](int line) {
        return CUTS_ROWS ? column + line * across < width : group + line < groups;
      };
      const Vector* source = table + (group * rows + row) * width + column;
      Vector* target = result + (group * count + place) * width + column;
      Vector values[LINES] = {};
#pragma unroll
      for (int line = 0; line < LINES; ++line, source += CUTS_ROWS ? across : rows * width) {
        if (exists && has(line)) values[line] = *source;
      }
#pragma unroll
      for (int line = 0; line < LINES; ++line, target += CUTS_ROWS ? across : count * width) {
        if (has(line)) *target = values[line];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) gather(const Gather arguments, int vector_bytes) {
  dispatch_vector_type(vector_bytes, arguments);
}
