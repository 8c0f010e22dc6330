// Convolution as an implicit GEMM on `mma.sync` or CUDA cores, with a multistage cp.async pipeline, split-K
// and a fused epilogue. Its A operand, the im2col matrix, exists only in shared memory.
//
// A block takes tiles of TILE_M pixels of the whole batch by TILE_N output channels. It walks K through a
// ring of stages, filling later ones while it multiplies the first. The weights arrive by asynchronous
// 16-byte copies, and so does an input that has its channels last. A plain GEMM is the case of one tap.
//
// MATH says what multiplies: CUDA cores, tensor cores, or tensor cores at float32's accuracy (3xTF32, see
// mma.cuh). In the last case a tile with a sum that is not finite is computed again on CUDA cores, so
// infinities and NaNs are exactly theirs. 8-bit operands are summed in int32, and the epilogue requantizes.
//
// Where tiles are few, several blocks split the K of each. The last to finish adds their sums in a fixed
// order. Every size is an argument, so a few kernels serve all the layers of a network.
//
// Constants: T, Weight, Result, RANK, TRANSPOSED, THREADS, TILE_M, TILE_N, STAGE_VECTORS, STAGES, Chain,
// VECTOR_K, THREAD_CHANNELS, RESIDENT_BLOCKS, MATH and IM2COL, and the values of `MathMode`, `Im2col` and
// `EpilogueLayout`.

#include "common/last_block.cuh"
#include "conv/epilogue.cuh"

using Quad = Pack<Accumulator, 4>;
constexpr int LANE_QUADS = Accumulators::FRAGMENTS_M * Accumulators::FRAGMENTS_N / 2;

struct SplitK {
  Ptr<Quad> partials;  // [tiles, splits, LANE_QUADS, THREADS]
  Ptr<u32> counters;   // [tiles]
};

template <int WITH>
__device__ inline Accumulators mainloop(Stage* stages, const ConvArguments& conv, const BlockTile& block,
                                        const TileRows& rows) {
  const int steps = ceil_div(block.vectors, STAGE_VECTORS);
  auto loader = make_loader(conv, block, rows);
  Accumulators sums;
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; ++step) {
    const int ahead = step + STAGES - 1;
    await_copies<STAGES - 2>();
    __syncthreads();
    if (ahead < steps) loader.fetch(stages[u32(ahead) % STAGES], conv, block);
    commit_copies();
    if (step >= 0) sums.add<WITH>(stages[u32(step) % STAGES], block.vectors - step * STAGE_VECTORS);
    if (ahead < steps) loader.store(stages[u32(ahead) % STAGES]);
  }
  return sums;
}

// Whether this block is the tile's last, in which case its sums become those of all of K.
__device__ inline bool reduce_split_k(Accumulators& tile, const SplitK& split_k) {
  const u32 index = blockIdx.y * gridDim.x + blockIdx.x, splits = gridDim.z;
  Quad* partials = split_k.partials + (i64(index) * splits * LANE_QUADS * THREADS + threadIdx.x);
  const auto sum = [&](int quad, int i) -> Accumulator& {
    constexpr int ACROSS = Accumulators::FRAGMENTS_N;
    return tile.sums[2 * quad / ACROSS][2 * quad % ACROSS + i / 2][i % 2];
  };
#pragma unroll
  for (int quad = 0; quad < LANE_QUADS; ++quad) {
    partials[(blockIdx.z * LANE_QUADS + quad) * THREADS] =
        Quad{sum(quad, 0), sum(quad, 1), sum(quad, 2), sum(quad, 3)};
  }
  if (!is_last_block(split_k.counters + index, splits)) return false;
  tile = Accumulators();
  constexpr int AT_ONCE = LANE_QUADS <= 4 ? 4 : 1;  // so that a small tile has many loads in flight too
#pragma unroll AT_ONCE
  for (int split = 0; split < splits; ++split, partials += LANE_QUADS * THREADS) {
#pragma unroll
    for (int quad = 0; quad < LANE_QUADS; ++quad) {
      const Quad part = partials[quad * THREADS];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum(quad, i) += part[i];
    }
  }
  return true;
}

// A grid that splits K has a block for each tile of pixels.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    implicit_gemm(const ConvArguments conv, const SplitK split_k, Fixed epilogue_layout,
                  const Chain epilogue) {
  extern __shared__ Stage stages[];
  __shared__ TileRows rows;
  await_previous_kernel();
  ResultTile& results = *reinterpret_cast<ResultTile*>(stages);
  const BlockTile block(conv);

  for (i64 first = i64(blockIdx.y) * TILE_M; first < block.pixels; first += i64(gridDim.y) * TILE_M) {
    const Biases biases(conv.bias, block);
    if (threadIdx.x < TILE_M) rows.locate_pixel(threadIdx.x, first + threadIdx.x, block, conv.window);
    __syncthreads();
    Accumulators sums = mainloop<MATH>(stages, conv, block, rows);
    if constexpr (MATH == SPLIT_TF32) {
      if (__syncthreads_or(!sums.are_finite())) sums = mainloop<CUDA_CORES>(stages, conv, block, rows);
    }
    if (gridDim.z > 1 && !reduce_split_k(sums, split_k)) return;
    __syncthreads();
    results.fill(sums, biases);
    __syncthreads();
    if (epilogue_layout == VECTORIZED) {
      run_vectorized(results, rows, block, epilogue);
    } else if (epilogue_layout == CHANNELS_LAST || epilogue_layout == SOME_PLANAR) {
      run_strided(results, rows, block, epilogue, epilogue_layout == SOME_PLANAR);
    }
    __syncthreads();
  }
}
