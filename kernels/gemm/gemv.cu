// GEMV: `epilogue(norm(x) @ weights)` for up to eight rows, as in an LLM's decode step. It is memory-bound,
// so it reads the dense or quantized weights once, straight into registers. gemv_mainloop.cuh is the loop,
// and gemv_bulk.cu the variant for Hopper, which pipelines the weights through shared memory.
//
// The host picks the grid and `k_warps` so that whole waves fill the GPU: there is no tail, and the prologue
// is paid once. It uses split-K only when each block has a single tile.
//
// Constants: RESIDENT_BLOCKS, and those of gemv_mainloop.cuh. A generated `Chain` comes before this file.
#include "gemm/gemv_mainloop.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    gemv(ActivationsArgument input, AllWeights weights, Chain epilogue, SplitK split_k, i64 columns,
         int k_warps) {
  const GemvMainloop<SplitK> mainloop(weights, 0, BlockTiles(columns, blockIdx.x, gridDim.x), k_warps);
  // With no wait to fill, the activations go first: a later load waits its turn behind the weights.
  if (HAS_DEPENDENT_LAUNCH) Activations::prefetch_norm(input), mainloop.prefetch();
  await_previous_kernel();
  const Activations activations(input);
  if (!HAS_DEPENDENT_LAUNCH) mainloop.prefetch();
  mainloop.run(activations, split_k, [&](int row, i64 column, const Totals& totals) {
    apply_epilogue(epilogue, row, column, totals.elements);
  });
}
