// Dequantizes columns of packed weights: those of an embedding lookup, or a range for a dense GEMM to read.
//
// The writes are most of the traffic, so they set the shape: each thread stores one group, next to its
// neighbour's. A column of the result is padded to whole groups.
//
// Constants: the type Index, and those of the header of the weights' format, which comes first.
#include "gemm/packed_layout.cuh"

constexpr int GROUPS = ceil_div(K, GROUP);

// Column i of the result is column `indices[i]`, or without them `first + i`. A negative index counts
// from the end, and one that is out of range yields zeros.
extern "C" __global__ void dequantize(WeightsArgument weights, i64 columns, Ptr<const Index> indices_at,
                                      i64 first, Size count, Ptr<Words> result_at) {
  await_previous_kernel();
  const Index* const indices = indices_at;
  Words* const result = result_at;
  const bool has_indices = indices_at.address != 0;
  for (i64 index = thread_index(), end = count * GROUPS; index < end; index += thread_count()) {
    const i64 given = has_indices ? indices[index / GROUPS] : first + index / GROUPS;
    const u64 column = given < 0 ? given + columns : given;
    const u32 group = index % GROUPS, chunk = group / GROUPS_PER_CHUNK;
    Words values{};
    if (column < columns) {
      const Chunk loaded = Column(weights, column, chunk % QUAD).load<true>(chunk / QUAD);
      values = loaded.unpack(group % GROUPS_PER_CHUNK);
    }
    result[index] = values;
  }
}
