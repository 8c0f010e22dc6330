// Compares a candidate kernel's output with the general variant's, for the autotuner, in a grid-stride loop.
//
// Floats agree within `tolerance * (|expected| + floor)`, or where both are NaN or the same infinity. Any other
// type is compared byte by byte. One kernel takes every type, so a compiled model needs only this one.
//
// Needs: THREADS, TALLY_FIELDS, and the values of `type` for FLOAT16, BFLOAT16, FLOAT32 and FLOAT64.

// Each warp writes its own, and the host adds them up.
struct Tally {
  double mismatches, finite, squares;  // the last two are of the expected values
};
static_assert(sizeof(Tally) == TALLY_FIELDS * sizeof(double));

__device__ inline double element(const u8* data, i64 index, int type) {
  switch (type) {
    case FLOAT16: return widen(reinterpret_cast<const f16*>(data)[index]);
    case BFLOAT16: return widen(reinterpret_cast<const bf16*>(data)[index]);
    case FLOAT32: return reinterpret_cast<const float*>(data)[index];
    case FLOAT64: return reinterpret_cast<const double*>(data)[index];
    default: return data[index];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    compare(const u8* actual, const u8* expected, i64 count, int type, double tolerance, double floor,
            Tally* tallies) {
  await_previous_kernel();
  Tally own{};
  for (i64 index = thread_index(); index < count; index += thread_count()) {
    const double got = element(actual, index, type), wanted = element(expected, index, type);
    if (isfinite(wanted)) {
      own.mismatches += !(fabs(got - wanted) <= tolerance * (fabs(wanted) + floor));
      own.finite += 1;
      own.squares += wanted * wanted;
    } else {
      own.mismatches += got != wanted && !(isnan(got) && isnan(wanted));
    }
  }
  const Tally total{warp_sum(own.mismatches), warp_sum(own.finite), warp_sum(own.squares)};
  if (threadIdx.x % WARP == 0) tallies[thread_index() / WARP] = total;
}
