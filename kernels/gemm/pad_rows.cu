// Copies a strided tensor into contiguous rows, zero-padded to 16-byte vectors, for TMA and cp.async.
//
// Constants: T, RANK, and WIDTH (the elements of a vector).
#include "common/divmod.cuh"

struct Shape {
  Size sizes[RANK];
};

extern "C" __global__ void pad_rows(Strided<const T, RANK> source, Shape shape, Ptr<Pack<T, WIDTH>> target) {
  const i64 length = shape.sizes[RANK - 1], step = source.strides[RANK - 1];
  FastDivmod extents[RANK];
  i64 vectors = 1;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    const i64 extent = axis == RANK - 1 ? ceil_div<i64>(length, WIDTH) : shape.sizes[axis];
    extents[axis] = extent, vectors *= extent;
  }
  await_previous_kernel();

  for (i64 index = thread_index(); index < vectors; index += thread_count()) {
    i64 rest = index;
    const i64 start = extents[RANK - 1].divmod(rest) * WIDTH;
    const T* next = source.data.once() + start * step;
#pragma unroll
    for (int axis = RANK - 2; axis >= 0; --axis) {
      next += (axis ? extents[axis].divmod(rest) : rest) * source.strides[axis].once();
    }
    const int count = min(length - start, i64(WIDTH));
    Pack<T, WIDTH> pack;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i, next += step) pack[i] = i < count ? *next : T{};
    target.once()[index] = pack;
  }
}
