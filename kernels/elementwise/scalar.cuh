// The scalar operations that C does not spell as ONNX means them. gpurt/prims/scalars.py lists them all.
#pragma once

#include "common.cuh"

namespace scalar {

template <class T>
constexpr bool is_real = is_same<T, float> || is_same<T, double>;

// The value that T would hold, in the type that arithmetic on T uses. A narrow type has no arithmetic, so it
// stays a code, and moves untouched.
template <class T, class From>
__device__ inline auto as(From x) {
  if constexpr (is_narrow<T> && is_same<T, From>) {
    return x;
  } else if constexpr (is_narrow<T>) {
    return narrow<T>(widen(x));
  } else if constexpr (is_same<T, From>) {
    return widen(x);
  } else {
    return widen(narrow<T>(widen(x)));
  }
}

template <class T>
__device__ inline T remainder(T a, T b) {
  if constexpr (is_real<T>) {
    return fmod(a, b);
  } else {
    return a % b;
  }
}

template <class T>
__device__ inline T modulo(T a, T b) {
  const T rest = scalar::remainder(a, b);
  if constexpr (is_real<T>) {
    if (rest == 0) return copysign(rest, b);
  }
  return rest != 0 && (rest < T(0)) != (b < T(0)) ? rest + b : rest;
}

template <class T>
__device__ inline T power(T base, T exponent) {
  if constexpr (is_real<T>) {
    return pow(base, exponent);
  } else {
    if (exponent < T(0)) return base == T(1) || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
    u64 result = 1;
    for (u64 factor = base; exponent > 0; exponent >>= 1, factor *= factor) {
      if (exponent & 1) result *= factor;
    }
    return result;
  }
}

// Unlike fmax and fmin, these two pass a NaN on.
template <class T>
__device__ inline T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
__device__ inline T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

#if __CUDA_ARCH__ >= 800
__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// For a sum that may have overflowed, and that a gate of zero must still turn into zero.
template <class T>
__device__ inline T above_minus_infinity(T x) {
  return maximum(x, T(-3e38f));
}

template <class T>
__device__ inline T absolute(T x) {
  if constexpr (is_real<T>) {
    return fabs(x);
  } else {
    return x < T(0) ? -x : x;
  }
}

template <class T>
__device__ inline T sign(T x) {
  return x > T(0) ? T(1) : x < T(0) ? T(-1) : x;
}

template <class T>
__device__ inline T binade(T x) {
  int exponent;
  frexp(x, &exponent);
  return x != 0 && isfinite(x) ? ldexp(T(0.5), exponent) : fabs(x);
}

template <class T>
__device__ inline T sigmoid(T x) {
  T result = 1 + exp(-x);
  if constexpr (is_same<T, float>) {
    asm("rcp.approx.f32 %0, %0;" : "+f"(result));  // within an ulp, and a division would branch
    return result;
  } else {
    return 1 / result;
  }
}

template <class T>
__device__ inline T gelu(T x) {
  return T(0.5) * x * (1 + erf(x * T(0.7071067811865476)));
}

// Half the instructions of `erf`, and no cancellation in the negative tail. The polynomial is a minimax fit
// of the normal tail's binary logarithm, which leaves an error of 3e-8, and it falls for ever.
__device__ inline float gelu(float x) {
  constexpr float COEFFICIENTS[] = {-1.76163348e-6f, 2.72809775e-5f, -1.32735964e-4f, -2.55003426e-4f,
                                    7.20116077e-3f,  -5.257833e-2f,  -0.459186137f,   -1.15110707f, -1};
  float tail = COEFFICIENTS[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) tail = fmaf(tail, fabsf(x), COEFFICIENTS[i]);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return __fmul_rn(x, x < 0 ? tail : 1 - tail);
}

template <class T>
__device__ inline T gelu_tanh(T x) {
  return T(0.5) * x * (1 + tanh(T(0.7978845608028654) * (x + T(0.044715) * x * x * x)));
}

template <class T>
__device__ inline T invert(T x) {
  if constexpr (is_same<T, bool>) {
    return !x;
  } else {
    return ~x;
  }
}

// A negative amount, or one past the width, shifts every bit out.
template <class T>
__device__ inline T shift_left(T x, T amount) {
  return u64(amount) < 8 * sizeof(T) ? T(u64(x) << amount) : T(0);
}

template <class T>
__device__ inline T shift_right(T x, T amount) {
  return u64(amount) < 8 * sizeof(T) ? T(x >> amount) : x < T(0) ? T(-1) : T(0);
}

}  // namespace scalar
