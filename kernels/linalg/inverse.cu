// Matrix inverses by Gauss-Jordan elimination with partial pivoting, with one thread block for each matrix.
//
// The result starts as the identity, and takes the row operations that make the matrix diagonal in place. For
// each column, the first warp finds the pivot and swaps the rows, and then each warp eliminates some of the
// other rows. Dividing by the diagonal comes last. A zero pivot makes the whole inverse NaN.
//
// Needs: MAX_WARPS.

#include "linalg/elimination.cuh"

extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP)
    inverse(Ptr<double> matrices_at, Ptr<double> results_at, Size matrix_count, Size matrix_size) {
  await_previous_kernel();
  double* matrices = matrices_at;
  double* results = results_at;
  const i64 count = matrix_count, size = matrix_size;

  for (i64 index = blockIdx.x; index < count; index += gridDim.x) {
    double* matrix = matrices + index * size * size;
    double* result = results + index * size * size;
    for (i64 row = threadIdx.y; row < size; row += blockDim.y) {
      for (i64 column = threadIdx.x; column < size; column += WARP) {
        result[row * size + column] = row == column;
      }
    }
    __syncthreads();

    bool is_singular = false;
    for (i64 k = 0; k < size; ++k) {
      if (threadIdx.y == 0) {
        const i64 chosen = find_pivot(matrix, size, k);
        __syncwarp();
        swap_rows(matrix, size, k, chosen, k);
        swap_rows(result, size, k, chosen, 0);
      }
      __syncthreads();

      const double pivot = matrix[k * size + k];
      is_singular |= pivot == 0;
      for (i64 row = threadIdx.y; row < size; row += blockDim.y) {
        if (row == k) continue;
        const double factor = matrix[row * size + k] / pivot;
        subtract_row(matrix, size, row, k, factor, k + 1);
        subtract_row(result, size, row, k, factor, 0);
      }
      __syncthreads();
    }

    for (i64 row = threadIdx.y; row < size; row += blockDim.y) {
      const double diagonal = is_singular ? nan("") : matrix[row * size + row];
      for (i64 column = threadIdx.x; column < size; column += WARP) result[row * size + column] /= diagonal;
    }
  }
}
