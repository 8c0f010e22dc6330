// Batched int8 or uint8 GEMM on `mma.sync`, with exact int32 sums, a cp.async pipeline and a fused epilogue.
//
// Both operands are K-major: `b` is transposed. A block computes a 64x64 tile, a quarter to each of its
// four warps, and keeps three steps of 64 values in flight to shared memory while it multiplies a fourth. Two
// values take the place of one half, so the fragments are those of mma.cuh. The sums then pass through shared
// memory, so that the epilogue is one short loop whose neighbouring threads store neighbouring results.
//
// Scalar zero points are subtracted afterwards, through each operand's sums along K: MMAs with ones.
//
// Constants: A, B, HAS_ZEROS, TILE, THREADS, Chain.

#include "common/mma.cuh"

static_assert(TILE == 64 && THREADS == 4 * WARP);
constexpr int STAGES = 4;
constexpr int WIDTH = 4;  // columns per thread in the epilogue

using Vector = Pack<u8, 16>;
// The padding puts eight successive rows on different banks.
using SharedTile = Vector[TILE][TILE / sizeof(Vector) + 1];

union Shared {
  struct {
    SharedTile a, b;
  } stages[STAGES];
  Pack<i32, WIDTH> sums[TILE][TILE / WIDTH + 2];
};

struct Matrices {
  Ptr<const u8> data;
  Size outer_stride, inner_stride, row_stride;  // the batch has two axes
  Ptr<const u8> zero_point;

  template <class T>
  __device__ int zero() const {
    const u8* address = zero_point;
    return address ? T(*address) : 0;
  }
};

// The rows of one operand that a tile reads.
struct Rows {
  const u8* first;
  i64 stride, count;

  __device__ Rows(const Matrices& all, i64 outer, i64 inner, i64 start, i64 end)
      : first(all.data), stride(all.row_stride), count(end - start) {
    first += outer * all.outer_stride + inner * all.inner_stride + start * stride;
  }

  // Whatever lies outside the matrix becomes zero.
  __device__ void stage(SharedTile& tile, i64 start, i64 k) const {
#pragma unroll
    for (int index = threadIdx.x; index < TILE * 4; index += THREADS) {
      const int row = index / 4, vector = index % 4;
      const i64 first_k = start + vector * 16;
      const int bytes = row < count ? min(max(k - first_k, 0ll), 16ll) : 0;
      const u8* source = first + row * stride + first_k;
      if (is_aligned_for<Vector>(source)) {
        copy_async(tile[row][vector].elements, source, bytes);
      } else {
        tile[row][vector] = load_pack<16>(source, bytes);
      }
    }
  }
};

// A warp's 32x32 sums, as 8x8 matrices.
struct WarpTile {
  const int lane = threadIdx.x % WARP, top = threadIdx.x / WARP / 2 * 32, left = threadIdx.x / WARP % 2 * 32;
  u32 sums[4][4][2] = {};
  u32 row_sums[4][2] = {}, column_sums[4][2][2] = {};  // of `a` and of `b`, in the layout of the sums

  __device__ void add(const SharedTile& a, const SharedTile& b) {
#pragma unroll
    for (int vector = 0; vector < 4; vector += 2) {
      u32 rows[2][4], columns[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_matrices(rows[i], &a[top + 16 * i + lane % 16][vector + lane / 16]);
        load_matrices(columns[i], &b[left + 16 * i + lane % 16][vector + lane / 16]);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32* pair = columns[j / 2] + j % 2;
          mma_int8<A, B>(sums[2 * i][j], sums[2 * i + 1][j], rows[i], pair[0], pair[2]);
        }
      }
      if constexpr (HAS_ZEROS) add_operand_sums(rows, columns);
    }
  }

  __device__ void add_operand_sums(const u32 (&rows)[2][4], const u32 (&columns)[2][4]) {
    constexpr u32 ONES = 0x01010101;
#pragma unroll
    for (int i = 0; i < 2; ++i) mma_int8<A, B>(row_sums[2 * i], row_sums[2 * i + 1], rows[i], ONES, ONES);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32* pair = columns[j / 2] + j % 2;
      mma_int8<A, B>(column_sums[j][0], column_sums[j][1], {ONES, ONES, ONES, ONES}, pair[0], pair[2]);
    }
  }

  __device__ void subtract_zero_points(u32 a_zero, u32 b_zero, u32 k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const u32 centered_column = column_sums[j / 2][0][j % 2] - b_zero * k;
        sums[i][j / 2][j % 2] -= b_zero * row_sums[i][0] + a_zero * centered_column;
      }
    }
  }

  __device__ void store(Shared& shared) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto* row = reinterpret_cast<Pack<u32, 2>*>(&shared.sums[top + 8 * i + lane / 4][left / WIDTH]);
#pragma unroll
      for (int j = 0; j < 4; ++j) row[4 * j + lane % 4] = {{sums[i][j][0], sums[i][j][1]}};
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    int8_gemm(const Matrices a_, const Matrices b_, const Chain epilogue, Size outer_batch, Size inner_batch,
              Size rows_, Size columns_, Size k_) {
  __shared__ Shared shared;
  await_previous_kernel();
  const i64 rows = rows_, columns = columns_, k = k_, steps = ceil_div<i64>(k, TILE);
  const i64 tiles_down = ceil_div<i64>(rows, TILE), tiles_across = ceil_div<i64>(columns, TILE);
  const i64 inner = inner_batch, tiles = outer_batch * inner * tiles_down * tiles_across;

  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const i64 matrix = tile / tiles_across / tiles_down;
    const i64 top = tile / tiles_across % tiles_down * TILE, left = tile % tiles_across * TILE;
    const Rows a(a_, matrix / inner, matrix % inner, top, rows);
    const Rows b(b_, matrix / inner, matrix % inner, left, columns);
    WarpTile warp;

    // The first turns only fill the pipeline. Each turn refills the stage that the one before it multiplied.
    for (i64 step = 1 - STAGES; step < steps; ++step) {
      await_copies<STAGES - 2>();
      __syncthreads();
      if (const i64 ahead = step + STAGES - 1; ahead < steps) {
        a.stage(shared.stages[ahead % STAGES].a, ahead * TILE, k);
        b.stage(shared.stages[ahead % STAGES].b, ahead * TILE, k);
      }
      commit_copies();
      if (step >= 0) warp.add(shared.stages[step % STAGES].a, shared.stages[step % STAGES].b);
    }
    if constexpr (HAS_ZEROS) warp.subtract_zero_points(a_.zero<A>(), b_.zero<B>(), k);
    __syncthreads();
    warp.store(shared);
    __syncthreads();

#pragma unroll 1
    for (int index = threadIdx.x; index < TILE * TILE / WIDTH; index += THREADS) {
      const int row = index / (TILE / WIDTH), vector = index % (TILE / WIDTH);
      const i64 column = left + vector * WIDTH;
      if (row < a.count && column < columns) {
        const int count = min(columns - column, i64(WIDTH));
        const Pack<i32, WIDTH> sums = shared.sums[row][vector];
        epilogue.run(Position<3, WIDTH>{{matrix, top + row, column}, count}, sums.elements);
      }
    }
  }
}
