// Fused elementwise ops, or a strided copy, over a large tensor, with vectorized and unrolled loads.
//
// A thread takes PACKS vectors of WIDTH elements of the flat output, and loads them all before it computes.
// Unlike map.cu, it is specialised on the rank and on each operand's layout, so dense operands cost no index
// arithmetic, and the others a multiplication for each axis.
//
// Needs: RANK, PACKS, MOST_THREADS, Chain, and those of elementwise/vector_access.cuh.

struct Shape {
  Size sizes[RANK];
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) map(const Chain chain, const Shape shape) {
  const u32 tile = blockDim.x * PACKS * WIDTH;
  FastDivmod extents[RANK];
  u32 size = 1;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    extents[axis] = u32(shape.sizes[axis].once());
    size *= u32(shape.sizes[axis].once());
  }
  const u32 packed = size / WIDTH * WIDTH;
  await_previous_kernel();

#pragma unroll 1
  for (u32 first = blockIdx.x * tile + threadIdx.x * WIDTH; first < packed; first += gridDim.x * tile) {
    chain.run(Packs<RANK, PACKS * WIDTH>{extents, first, packed - WIDTH}, nullptr);
  }
  if constexpr (!HAS_WHOLE_PACKS) {
    const u32 index = packed + threadIdx.x;
    if (blockIdx.x == 0 && index < size) chain.run(Packs<RANK, 1>{extents, index, index}, nullptr);
  }
}
