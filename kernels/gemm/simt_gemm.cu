// The SIMT fallback: a batched GEMM of strided matrices on CUDA cores, for any dtype, such as integers.
//
// A block computes one square tile of the result at a time, one element a thread, and walks K in
// tiles that it stages in shared memory.
//
// Constants: T, Result, TILE.

// Widens an element to the accumulator's type. Integers are unsigned, so that sums wrap around as in numpy.
__device__ inline auto summand(T x) {
  if constexpr (is_half<T> || is_same<T, float> || is_same<T, double>) {
    return widen(x);
  } else if constexpr (sizeof(T) == 8) {
    return u64(x);
  } else {
    return u32(x);
  }
}

using Sum = decltype(summand(T()));

template <class Element>
struct Matrices {
  Element* data;
  i64 strides[3];

  __device__ Matrices(const Strided<Element, 3>& argument)
      : data(argument.data), strides{argument.strides[0], argument.strides[1], argument.strides[2]} {}

  __device__ Element& operator()(i64 matrix, i64 row, i64 column) const {
    return data[matrix * strides[0] + row * strides[1] + column * strides[2]];
  }
};

extern "C" __global__ void __launch_bounds__(TILE* TILE)
    simt_gemm(Strided<const T, 3> a_, Strided<const T, 3> b_, Strided<Result, 3> result_, Size batch,
              Size rows_, Size columns_, Size k_size) {
  __shared__ Sum a_tile[TILE][TILE], b_tile[TILE][TILE];
  await_previous_kernel();
  const Matrices<const T> a(a_), b(b_);
  const Matrices<Result> result(result_);
  const i64 rows = rows_, columns = columns_, k_count = k_size;
  const i64 tiles_down = ceil_div<i64>(rows, TILE), tiles_across = ceil_div<i64>(columns, TILE);
  const i64 tiles = batch * tiles_down * tiles_across;
  const int x = threadIdx.x, y = threadIdx.y;

  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const i64 matrix = tile / tiles_across / tiles_down;
    const i64 row = tile / tiles_across % tiles_down * TILE + y, column = tile % tiles_across * TILE + x;
    Sum sum = 0;
    for (i64 k = 0; k < k_count; k += TILE) {
      a_tile[y][x] = row < rows && k + x < k_count ? summand(a(matrix, row, k + x)) : 0;
      b_tile[y][x] = column < columns && k + y < k_count ? summand(b(matrix, k + y, column)) : 0;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[i][x];
      __syncthreads();
    }
    if (row < rows && column < columns) result(matrix, row, column) = narrow<Result>(sum);
  }
}
