// Determinants by Gaussian elimination with partial pivoting, in place, with one thread block for each
// matrix.
//
// For each column, the first warp finds the pivot and swaps the rows, and then each warp eliminates some of
// the rows below. The product of the pivots is kept as a fraction and an exponent, since it may overflow a
// double on its way to a result that does not.
//
// Needs: MAX_WARPS.

#include "linalg/elimination.cuh"

extern "C" __global__ void __launch_bounds__(MAX_WARPS* WARP)
    determinant(Ptr<double> matrices_at, Ptr<double> result_at, Size matrix_count, Size matrix_size) {
  await_previous_kernel();
  double* matrices = matrices_at;
  double* result = result_at;
  const i64 count = matrix_count, size = matrix_size;

  for (i64 index = blockIdx.x; index < count; index += gridDim.x) {
    double* matrix = matrices + index * size * size;
    double fraction = 1;  // only the first warp's has the sign of the swaps
    int exponent = 0;
    for (i64 k = 0; k < size; ++k) {
      if (threadIdx.y == 0) {
        const i64 chosen = find_pivot(matrix, size, k);
        __syncwarp();
        swap_rows(matrix, size, k, chosen, k);
        if (chosen != k) fraction = -fraction;
      }
      __syncthreads();

      const double pivot = matrix[k * size + k];
      int shift;
      fraction = frexp(fraction * pivot, &shift);
      exponent += shift;
      for (i64 row = k + 1 + threadIdx.y; pivot != 0 && row < size; row += blockDim.y) {
        subtract_row(matrix, size, row, k, matrix[row * size + k] / pivot, k + 1);
      }
      __syncthreads();
    }
    if (threadIdx.x == 0 && threadIdx.y == 0) result[index] = ldexp(fraction, exponent);
  }
}
