// Packed half2 and bfloat162 arithmetic, for elementwise chains that have no other type.
//
// Packed sums and products have the bits that float arithmetic gives after rounding, in an eighth of the
// instructions. A chain's loop takes `LANES` elements at a time, and the same source serves one or two.
#pragma once

#include "common/mma.cuh"
#include "elementwise/scalar.cuh"

namespace scalar {

// A word, since the compiler would split and rejoin a struct of two halves.
template <class T>
struct Pair {
  u32 bits;

  __device__ float operator[](int i) const {
    const u16 half = bits >> 16 * i;
    return reinterpret_cast<const T&>(half);
  }
};

// With `.rn`, no product is fused into a sum.
#define PAIRED(FUNCTION, INSTRUCTION)                                        \
  template <class T>                                                         \
  __device__ inline Pair<T> FUNCTION(Pair<T> a, Pair<T> b) {                 \
    if constexpr (is_same<T, f16>) {                                         \
      asm(INSTRUCTION ".f16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));    \
    } else {                                                                 \
      asm(INSTRUCTION ".bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));   \
    }                                                                        \
    return a;                                                                \
  }
PAIRED(operator+, "add.rn")
PAIRED(operator-, "sub.rn")
PAIRED(operator*, "mul.rn")
PAIRED(maximum, "max.NaN")
PAIRED(minimum, "min.NaN")
#undef PAIRED

template <int WIDTH>
constexpr int LANES = WIDTH % 2 == 0 && __CUDA_ARCH__ >= 900 ? 2 : 1;

template <class T>
__device__ inline Pair<T> as(Pair<T> x) {
  return x;
}

// The next COUNT values from `first` on, or with a `step` of 0 that one repeated.
template <class T, int COUNT, class From>
__device__ inline auto take(const From* first, int step = 1) {
  if constexpr (COUNT == 1) {
    return *first;
  } else if constexpr (is_same<From, T>) {
    if (step == 0) return Pair<T>{reinterpret_cast<const u16&>(*first) * 0x10001u};
    Pair<T> pair;
    memcpy(&pair, first, sizeof pair);
    return pair;
  } else {
    return Pair<T>{pack_halves<T>(first[0], first[step])};
  }
}

template <class T, class Value>
__device__ inline void put(T* first, Value value) {
  if constexpr (is_same<Value, Pair<T>>) {
    memcpy(first, &value, sizeof value);
  } else {
    *first = narrow<T>(value);
  }
}

// Applies, element by element, an operation that has no packed form.
template <class Function, class... Floats>
__device__ inline auto in_floats(Function function, float x, Floats... others) {
  return function(x, others...);
}

template <class Function, class T, class... Pairs>
__device__ inline Pair<T> in_floats(Function function, Pair<T> x, Pairs... others) {
  return {pack_halves<T>(function(x[0], others[0]...), function(x[1], others[1]...))};
}

}  // namespace scalar
