// The row operations of Gaussian elimination with partial pivoting. One warp does each, on a square matrix.
#pragma once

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

// Swaps rows `a` and `b` from column `first` on.
__device__ inline void swap_rows(double* matrix, i64 size, i64 a, i64 b, i64 first) {
  for (i64 column = first + threadIdx.x; column < size; column += WARP) {
    const double displaced = matrix[a * size + column];
    matrix[a * size + column] = matrix[b * size + column];
    matrix[b * size + column] = displaced;
  }
}

// Subtracts a multiple of row `k` from `row`, from column `first` on.
__device__ inline void subtract_row(double* matrix, i64 size, i64 row, i64 k, double factor, i64 first) {
  for (i64 column = first + threadIdx.x; column < size; column += WARP) {
    matrix[row * size + column] -= factor * matrix[k * size + column];
  }
}
