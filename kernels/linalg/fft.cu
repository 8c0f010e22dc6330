// One radix-2 or radix-4 pass of a Stockham FFT, for rows whose length is a power of two.
//
// Before the pass, a row is length / done transforms of `done` points, one after another. A thread takes the
// same frequency from RADIX of them, multiplies each by its twiddle, and transforms the RADIX points in
// registers. Reads are coalesced and the output is in order, so no pass reverses bits. A twiddle's angle is
// an exact fraction of pi, which keeps long transforms accurate.
//
// Needs: T, THREADS.

struct alignas(2 * sizeof(T)) Complex {
  T re, im;
  __device__ Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  __device__ Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  __device__ Complex operator*(Complex b) const { return {re * b.re - im * b.im, re * b.im + im * b.re}; }
};

__device__ inline void sine_and_cosine(float half_turns, float* sine, float* cosine) {
  sincospif(half_turns, sine, cosine);
}

__device__ inline void sine_and_cosine(double half_turns, double* sine, double* cosine) {
  sincospi(half_turns, sine, cosine);
}

__device__ inline void transform(Complex (&x)[2]) {
  const Complex sum = x[0] + x[1];
  x[1] = x[0] - x[1];
  x[0] = sum;
}

__device__ inline void transform(Complex (&x)[4]) {
  Complex even[] = {x[0], x[2]}, odd[] = {x[1], x[3]};
  transform(even);
  transform(odd);
  odd[1] = {odd[1].im, -odd[1].re};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    x[i] = even[i] + odd[i];
    x[i + 2] = even[i] - odd[i];
  }
}

template <int RADIX>
__device__ inline void run_pass(const Complex* x, Complex* result, i64 rows, i64 length, i64 done) {
  const i64 per_row = length / RADIX, count = rows * per_row;
  const T half_turns = T(-2) / (done * RADIX);

  for (i64 index = thread_index(); index < count; index += thread_count()) {
    const i64 in_row = index & (per_row - 1), frequency = index & (done - 1);
    Complex points[RADIX];
#pragma unroll
    for (int i = 0; i < RADIX; ++i) {
      points[i] = x[(index - in_row) * RADIX + in_row + i * per_row];
      if (i > 0) {
        Complex twiddle;
        sine_and_cosine(half_turns * (i * frequency), &twiddle.im, &twiddle.re);
        points[i] = points[i] * twiddle;
      }
    }
    transform(points);
#pragma unroll
    for (int i = 0; i < RADIX; ++i) result[(index - frequency) * RADIX + frequency + i * done] = points[i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fourier_radix2(Ptr<const Complex> x, Ptr<Complex> result, Size rows, Size length, Size done) {
  await_previous_kernel();
  run_pass<2>(x, result, rows, length, done);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fourier_radix4(Ptr<const Complex> x, Ptr<Complex> result, Size rows, Size length, Size done) {
  await_previous_kernel();
  run_pass<4>(x, result, rows, length, done);
}
