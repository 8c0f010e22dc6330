// Inclusive scan (prefix sum) along rows. A warp takes a piece of a row, 32 elements at a time, scans them by
// shuffles, and carries the total on to the next 32. Floats are carried in double, so that a long row does
// not drift.
//
// Where whole rows would leave SMs idle, the host splits each into `splits` pieces, and this is
// reduce-then-scan: `total_pieces` runs first, and each piece then starts from the totals of those before it.
//
// Needs: T, Total, Result, THREADS, and those of reductions/reduce_ops.cuh.

#include "reductions/reduce_ops.cuh"

// Each lane gets the total of its own value and those of the lanes below it.
__device__ inline Total warp_scan(Total total) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const Total earlier = __shfl_up_sync(ALL_LANES, +total, distance);
    if (threadIdx.x >= distance) total = combine(earlier, total);
  }
  return total;
}

template <class Element>
__device__ inline Total warp_total(const Element* x, i64 count, Total identity) {
  Total total = identity;
  for (i64 i = threadIdx.x; i < count; i += WARP) total = combine<Total>(total, widen(x[i]));
  return warp_reduce(total, combine<Total>);
}

// Calls visit(piece, first, count) for each of this warp's pieces.
template <class Visit>
__device__ inline void each_piece(i64 rows, i64 length, i64 splits, Visit visit) {
  const i64 most = ceil_div(length, splits), step = i64(gridDim.x) * blockDim.y;
  for (i64 piece = i64(blockIdx.x) * blockDim.y + threadIdx.y; piece < rows * splits; piece += step) {
    const i64 start = min(piece % splits * most, length);
    visit(piece, piece / splits * length + start, min(most, length - start));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    total_pieces(Ptr<const T> x_at, Ptr<Total> totals_at, Size rows, Size length, Size splits, Total identity) {
  await_previous_kernel();
  const T* x = x_at;
  Total* totals = totals_at;
  each_piece(rows, length, splits, [&](i64 piece, i64 first, i64 count) {
    const Total total = warp_total(x + first, count, identity);
    if (threadIdx.x == 0) totals[piece] = total;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    scan(Ptr<const T> x_at, Ptr<const Total> totals_at, Ptr<Result> result_at, Size rows, Size length,
         Size splits, Total identity) {
  await_previous_kernel();
  const T* x = x_at;
  const Total* totals = totals_at;
  Result* result = result_at;
  each_piece(rows, length, splits, [&](i64 piece, i64 first, i64 count) {
    const i64 earlier = piece % splits;
    Total carried = earlier == 0 ? identity : warp_total(totals + piece - earlier, earlier, identity);
    for (i64 start = 0; start < count; start += WARP) {
      const i64 i = start + threadIdx.x;
      const Total total = combine(carried, warp_scan(i < count ? Total(widen(x[first + i])) : identity));
      if (i < count) result[first + i] = narrow<Result>(total);
      carried = __shfl_sync(ALL_LANES, +total, WARP - 1);
    }
  });
}
