// Determinants by Gaussian elimination with partial pivoting, in place, with one thread block for each
// matrix.
//
// For each column, the first warp finds the pivot and swaps the rows, and then each warp eliminates some of
// the rows below. The product of the pivots is kept as a fraction and an exponent, since it may overflow a
// double on its way to a result that does not.
//
// Needs: MAX_WARPS.

// The row, from `k` down, with the largest magnitude in column `k`. A NaN is the largest.
__device__ inline i64 find_pivot(const double* matrix, i64 size, i64 k) {
  const auto magnitude = [&](i64 row) { return __double_as_longlong(matrix[row * size + k]) & (~0ull >> 1); };
  const auto better = [&](i64 a, i64 b) {
    return magnitude(a) > magnitude(b) || (magnitude(a) == magnitude(b) && a < b) ? a : b;
  };
  i64 best = k;
  for (i64 row = k + threadIdx.x; row < size; row += WARP) best = better(best, row);
  return warp_reduce(best, better);
}

extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP)
    determinant(Ptr<double> matrices_at, Ptr<double> result_at, Size matrix_count, Size matrix_size) {
  await_previous_kernel();
  double* matrices = matrices_at;
  double* result = result_at;
  const i64 count = matrix_count, size = matrix_size;

  for (i64 index = blockIdx.x; index < count; index += gridDim.x) {
    double* matrix = matrices + index * size * size;
    double fraction = 1;
    int exponent = 0;
    for (i64 k = 0; k < size; ++k) {
      if (threadIdx.y == 0) {
        const i64 chosen = find_pivot(matrix, size, k);
        __syncwarp();
        for (i64 column = k + threadIdx.x; chosen != k && column < size; column += WARP) {
          const double displaced = matrix[k * size + column];
          matrix[k * size + column] = matrix[chosen * size + column];
          matrix[chosen * size + column] = -displaced;  // which keeps the determinant's sign
        }
      }
      __syncthreads();

      const double pivot = matrix[k * size + k];
      int shift;
      fraction = frexp(fraction * pivot, &shift);
      exponent += shift;
      for (i64 row = k + 1 + threadIdx.y; pivot != 0 && row < size; row += blockDim.y) {
        const double factor = matrix[row * size + k] / pivot;
        for (i64 column = k + 1 + threadIdx.x; column < size; column += WARP) {
          matrix[row * size + column] -= factor * matrix[k * size + column];
        }
      }
      __syncthreads();
    }
    if (threadIdx.x == 0 && threadIdx.y == 0) result[index] = ldexp(fraction, exponent);
  }
}
