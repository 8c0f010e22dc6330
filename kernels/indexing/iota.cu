// Writes 0, 1, 2 and so on in a grid-stride loop. A range of fixed length is folded into a constant instead.
//
// Needs: THREADS.

extern "C" __global__ void __launch_bounds__(THREADS) iota(Ptr<i64> result_at, Size size) {
  await_previous_kernel();
  i64* result = result_at;
  const i64 count = size;
  for (i64 index = thread_index(); index < count; index += thread_count()) result[index] = index;
}
