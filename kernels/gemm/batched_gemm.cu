// Batched GEMM of two strided operands on `mma.sync`, double-buffered, with a fused epilogue. Sizes, strides
// and addresses come from the parameter block, so one CUDA graph serves every shape, unlike with cuBLASLt.
//
// A block takes one square tile of the result at a time. Each operand's next stage waits in registers while
// tensor cores work on the current one in shared memory, so rows may start at any address. A stage keeps
// its operand's layout, K-major or not, and ldmatrix transposes it if need be. The sums then pass through
// shared memory, so that the epilogue moves 16 bytes at a time. float32 is multiplied as 3xTF32.
//
// Constants: T, Sum (which is T or float), TILE, THREADS, A_IS_K_MAJOR, B_IS_K_MAJOR, Chain.

#include "common/mma.cuh"

constexpr int WIDTH = 16 / sizeof(T), STAGE_K = 4 * WIDTH;
constexpr int WARP_M = TILE / 2, WARP_N = 32;
static_assert(THREADS == 2 * (TILE / WARP_N) * WARP);

constexpr bool SPLITS_TF32 = is_same<T, float> && __CUDA_ARCH__ >= 800;
// Of a multiprocessor: as many as leave enough registers.
constexpr int RESIDENT_THREADS = is_half<T> && __CUDA_ARCH__ >= 900 ? 512 : 384;

using Vector = Pack<T, WIDTH>;
using Operand = Strided<const T, 4>;  // two batch axes, then M or N, and K

__device__ inline int lane() { return threadIdx.x % WARP; }

// TILE of an operand's M or N by STAGE_K. The padding spreads the rows of a fragment over all banks.
template <bool IS_K_MAJOR>
struct Stage {
  static constexpr int ROWS = IS_K_MAJOR ? TILE : STAGE_K, COLUMNS = IS_K_MAJOR ? STAGE_K : TILE;
  alignas(16) T elements[ROWS][COLUMNS + (IS_K_MAJOR ? WIDTH : 8)];

  __device__ const T& at(int mn, int k) const { return IS_K_MAJOR ? elements[mn][k] : elements[k][mn]; }

  // 16 of M or N by 32 bytes of K, as four matrices. Those of B go along K first, and those of A last.
  template <bool IS_B>
  __device__ void load_fragment(u32 (&matrices)[4], int mn, int k) const {
    const auto mn_of = [&](int matrix) { return mn + 8 * (IS_B ? matrix / 2 : matrix % 2); };
    const auto k_of = [&](int matrix) { return k + WIDTH * (IS_B ? matrix % 2 : matrix / 2); };
    const int matrix = lane() / 8, row = lane() % 8;
    if constexpr (IS_K_MAJOR) {
      load_matrices(matrices, &at(mn_of(matrix) + row, k_of(matrix)));
    } else if constexpr (is_half<T>) {
      load_matrices<true>(matrices, &at(mn_of(matrix), k_of(matrix) + row));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        matrices[i] = __float_as_uint(at(mn_of(i) + lane() / 4, k_of(i) + lane() % 4));
      }
    }
  }
};

// Carries this thread's share of one stage after another, from global memory through registers.
template <bool IS_K_MAJOR>
class StageLoader {
  static constexpr int ACROSS = Stage<IS_K_MAJOR>::COLUMNS / WIDTH, ROWS_APART = THREADS / ACROSS;
  static constexpr int VECTORS = Stage<IS_K_MAJOR>::ROWS / ROWS_APART;

 public:
  __device__ StageLoader(const Operand& operand, i64 outer, i64 inner, i64 first, i64 size)
      : row_stride(operand.strides[IS_K_MAJOR ? 2 : 3]), mn_left(min(size - first, i64(TILE))) {
    next = operand.data + outer * operand.strides[0] + inner * operand.strides[1] +
           first * operand.strides[2] + row() * row_stride + column();
  }

  // What lies past either edge is zero.
  __device__ void fetch(int k_left) {
    const int rows = IS_K_MAJOR ? mn_left : k_left;
    const int count = min((IS_K_MAJOR ? k_left : mn_left) - column(), WIDTH);
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      vectors[i] =
          load_pack<WIDTH>(next + i * ROWS_APART * row_stride, row() + i * ROWS_APART < rows ? count : 0);
    }
    next += IS_K_MAJOR ? STAGE_K : STAGE_K * row_stride;
  }

  __device__ void store(Stage<IS_K_MAJOR>& stage) const {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      *reinterpret_cast<Vector*>(&stage.elements[row() + i * ROWS_APART][column()]) = vectors[i];
    }
  }

 private:
  __device__ static int row() { return threadIdx.x / ACROSS; }
  __device__ static int column() { return threadIdx.x % ACROSS * WIDTH; }

  const T* next;
  i64 row_stride;
  int mn_left;
  Vector vectors[VECTORS];
};

struct Stages {
  Stage<A_IS_K_MAJOR> a;
  Stage<B_IS_K_MAJOR> b;
};

union Storage {
  Stages stages[2];
  alignas(16) Sum results[TILE][TILE + 8];
};

// A warp's sums, as 8x8 matrices in the tensor cores' layout.
struct Accumulators {
  static constexpr int DOWN = WARP_M / 8, ACROSS = WARP_N / 8;
  float sums[DOWN][ACROSS][2] = {};

  __device__ static int first_row() { return threadIdx.x / WARP % 2 * WARP_M; }
  __device__ static int first_column() { return threadIdx.x / WARP / 2 * WARP_N; }

  // Calls visit(pair, row, column) for each of this thread's pairs of neighbouring sums.
  template <class Visit>
  __device__ void each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        visit(sums[i][j], first_row() + 8 * i + lane() / 4, first_column() + 8 * j + lane() % 4 * 2);
      }
    }
  }

  template <class Type>
  __device__ void add_on_tensor_cores(const Stages& stage) {
#pragma unroll
    for (int k = 0; k < STAGE_K; k += 2 * WIDTH) {
      u32 a[4], b[ACROSS / 2][4];
#pragma unroll
      for (int j = 0; j < ACROSS; j += 2) stage.b.load_fragment<true>(b[j / 2], first_column() + 8 * j, k);
#pragma unroll
      for (int i = 0; i < DOWN; i += 2) {
        stage.a.load_fragment<false>(a, first_row() + 8 * i, k);
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) {
          const int near = j % 2 * 2;
          if constexpr (is_half<Type>) {
            mma<Type>(sums[i][j], sums[i + 1][j], a, b[j / 2][near], b[j / 2][near + 1]);
          } else {
            mma_3xtf32(sums[i][j], sums[i + 1][j], split_tf32(a), split_tf32(b[j / 2]), near);
          }
        }
      }
    }
  }

  __device__ void add_on_cuda_cores(const Stages& stage) {
#pragma unroll 1
    for (int k = 0; k < STAGE_K; ++k) {
      each_pair([&](float(&pair)[2], int row, int column) {
        pair[0] += widen(stage.a.at(row, k)) * widen(stage.b.at(column, k));
        pair[1] += widen(stage.a.at(row, k)) * widen(stage.b.at(column + 1, k));
      });
    }
  }
};

struct Sizes {
  Size outer, inner, m, n, k;
};

struct Tile {
  i64 outer, inner, row, column;
};

template <bool ON_TENSOR_CORES>
__device__ inline Accumulators mainloop(Stages (&stages)[2], const Operand& a, const Operand& b,
                                        const Sizes& sizes, const Tile& tile) {
  StageLoader<A_IS_K_MAJOR> of_a(a, tile.outer, tile.inner, tile.row, sizes.m);
  StageLoader<B_IS_K_MAJOR> of_b(b, tile.outer, tile.inner, tile.column, sizes.n);
  Accumulators accumulators;
  int k_left = sizes.k;
  of_a.fetch(k_left);
  of_b.fetch(k_left);
  for (int parity = 0; k_left > 0; parity ^= 1) {
    of_a.store(stages[parity].a);
    of_b.store(stages[parity].b);
    __syncthreads();
    k_left -= STAGE_K;
    of_a.fetch(k_left);
    of_b.fetch(k_left);
    if constexpr (ON_TENSOR_CORES) {
      accumulators.add_on_tensor_cores<T>(stages[parity]);
    } else {
      accumulators.add_on_cuda_cores(stages[parity]);
    }
  }
  __syncthreads();
  return accumulators;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    batched_gemm(const __grid_constant__ Operand a, const __grid_constant__ Operand b,
                 const __grid_constant__ Sizes sizes, const __grid_constant__ Chain epilogue) {
  __shared__ Storage shared;
  await_previous_kernel();

  for (i64 index = blockIdx.x;; index += gridDim.x) {
    const i64 down = ceil_div<i64>(sizes.m, TILE), across = ceil_div<i64>(sizes.n, TILE);
    if (index >= sizes.outer * sizes.inner * down * across) return;
    const i64 matrix = index / across / down;
    const Tile tile{matrix / sizes.inner, matrix % sizes.inner, index / across % down * TILE,
                    index % across * TILE};

    auto accumulators = mainloop<has_tensor_cores<T> || SPLITS_TF32>(shared.stages, a, b, sizes, tile);
    if constexpr (SPLITS_TF32) {
      bool is_finite = true;
      accumulators.each_pair(
          [&](float(&pair)[2], int, int) { is_finite &= isfinite(pair[0]) & isfinite(pair[1]); });
      if (__syncthreads_or(!is_finite)) accumulators = mainloop<false>(shared.stages, a, b, sizes, tile);
    }
    accumulators.each_pair([&](float(&pair)[2], int row, int column) {
      const Pack<Sum, 2> sums = {narrow<Sum>(pair[0]), narrow<Sum>(pair[1])};
      *reinterpret_cast<Pack<Sum, 2>*>(&shared.results[row][column]) = sums;
    });
    __syncthreads();

    const int rows = min(sizes.m - tile.row, i64(TILE)), column = threadIdx.x % (TILE / WIDTH) * WIDTH;
    const int count = min(sizes.n - tile.column - column, i64(WIDTH));
#pragma unroll 1
    for (int row = threadIdx.x / (TILE / WIDTH); row < rows && count > 0; row += THREADS / (TILE / WIDTH)) {
      const auto sums = *reinterpret_cast<const Pack<Sum, WIDTH>*>(&shared.results[row][column]);
      epilogue.run(Position<4, WIDTH>{{tile.outer, tile.inner, tile.row + row, tile.column + column}, count},
                   sums.elements);
    }
    __syncthreads();
  }
}
