// Fused elementwise ops, or a strided copy, in a grid-stride loop. packed_map.cu is faster for large tensors.
//
// Each thread takes a vector of WIDTH elements along the last axis. The host has coalesced the axes, so dense
// tensors are one long row and need no division. Alignment for a 16-byte access is checked at run time, so
// one kernel serves every shape and stride.
//
// Needs: RANK, WIDTH, THREADS, Chain.

struct Shape {
  Size sizes[RANK];
};

extern "C" __global__ void __launch_bounds__(THREADS) map(const Chain chain, const Shape shape) {
  const i64 length = shape.sizes[RANK - 1];
  i64 extents[RANK];
  i64 packs = 1;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    extents[axis] = axis == RANK - 1 ? ceil_div<i64>(length, WIDTH) : shape.sizes[axis];
    packs *= extents[axis];
  }
  await_previous_kernel();

  for (i64 pack = thread_index(); pack < packs; pack += thread_count()) {
    Position<RANK, WIDTH> at;
    u64 rest = pack;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      u64 above = 0;
      if (rest >= extents[axis]) above = rest / extents[axis];
      at.coordinates[axis] = rest - above * extents[axis];
      rest = above;
    }
    at.coordinates[RANK - 1] *= WIDTH;
    at.count = min(length - at.coordinates[RANK - 1], i64(WIDTH));
    chain.run(at, nullptr);
  }
}
