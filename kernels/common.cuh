// What every kernel shares: type names, argument types, vector loads and stores, warp reductions, and
// programmatic dependent launch.
//
// A kernel is captured into a CUDA graph once, and replayed with other lengths and other caller buffers. So
// an argument is a constant plus, if it can change, the content of a slot in the run's parameter block.
// Convert each argument to a local variable once: the conversion is a load.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f16 = __half;
using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

// An integer argument that may change between replays of a graph.
struct Size {
  i64 constant;
  const i64* slot;
  __device__ operator i64() const { return slot ? constant + __ldg(slot) : constant; }

  // The value through a pure load, which the compiler may merge with others and hoist out of loops. That is
  // for kernels with registers to spare.
  __device__ i64 once() const {
    i64 change;
    asm("{ .reg .pred p; setp.ne.u64 p, %1, 0; mov.b64 %0, 0; @p ld.global.nc.b64 %0, [%1]; }"
        : "=&l"(change)
        : "l"(slot));
    return constant + change;
  }
};

// Tells the compiler that this is global memory, which it cannot know of an integer. It avoids
// __cvta_global_to_generic, after which NVRTC 13.0 never finishes optimising some kernels.
template <class T>
__device__ inline T* global_pointer(i64 address) {
  char* pointer = reinterpret_cast<char*>(address);  // NVRTC fails on the assumption for some other types
  asm("" : "+l"(pointer));                           // and drops it for a pointer that it sees is an integer
  __builtin_assume(__isGlobal(pointer));
  return reinterpret_cast<T*>(pointer);
}

template <class T>
struct Ptr {
  Size address;  // 0 for an absent operand
  __device__ operator T*() const { return global_pointer<T>(address); }
  __device__ T* once() const { return global_pointer<T>(address.once()); }
};

// A tensor argument. Strides are in elements, and are 0 along an axis that is broadcast.
template <class T, int RANK>
struct Strided {
  Ptr<T> data;
  Size strides[RANK];
};

// A scalar inside a struct argument, padded as the host packs it.
template <class T>
struct Value {
  T value;
  char padding[sizeof(Size) - sizeof(T)];
};

// Fails the run with a message that the host chose. The kernel goes on, and must stay inside its buffers.
struct Check {
  i64 id;
  volatile i64* record;  // in pinned host memory

  __device__ void fail(i64 value) const {
    if (record[0] == 0) {  // an earlier failure is the likelier cause
      record[1] = value;
      record[0] = id;
    }
  }

  template <class T>
  __device__ T require(T value, bool condition) const {
    if (!condition) fail(value);
    return condition ? value : T(0);
  }
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool CONDITION, class Yes, class No>
struct Choice {
  using Type = No;
};
template <class Yes, class No>
struct Choice<true, Yes, No> {
  using Type = Yes;
};
template <bool CONDITION, class Yes, class No>
using Conditional = typename Choice<CONDITION, Yes, No>::Type;

template <class T>
constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;

#include "common/narrow_types.cuh"

// Arithmetic on half precision is done in float. A narrow type becomes a float or an int.
template <class T>
__device__ inline auto widen(T x) {
  if constexpr (is_half<T>) {
    return float(x);
  } else if constexpr (is_narrow<T>) {
    return x.value();
  } else {
    return x;
  }
}

template <class T>
using Wide = decltype(widen(T()));

// An integer as a float that rounds to fewer bits as the integer itself would: an inexact one is made odd.
template <class Integer>
__device__ inline float rounded_to_odd(Integer x) {
  const float toward_zero = Integer(-1) < 0 ? __ll2float_rz(x) : __ull2float_rz(x);
  return __uint_as_float(__float_as_uint(toward_zero) | (Integer(toward_zero) != x));
}

// Converts to T with a single rounding.
template <class T, class From>
__device__ inline T narrow(From x) {
  if constexpr (is_same<T, bf16> && sizeof(From) >= 4 && !is_same<From, float> && !is_same<From, double>) {
    return T(rounded_to_odd(x));
  } else if constexpr (is_half<T> && !is_same<From, double>) {
    return T(float(x));
  } else {
    return T(x);
  }
}

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// A vector of N elements, which is loaded and stored up to 16 bytes at a time.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T elements[N];
  __device__ T& operator[](int i) { return elements[i]; }
  __device__ const T& operator[](int i) const { return elements[i]; }
};

template <class P, class T>
__device__ inline bool is_aligned_for(const T* address) {
  return reinterpret_cast<u64>(address) % alignof(P) == 0;
}

// Loads `count` elements `stride` apart, as one vector where it can. The rest of the pack is zero.
template <int N, class T>
__device__ inline Pack<T, N> load_pack(const T* source, int count = N, i64 stride = 1) {
  if (stride == 1 && count == N && is_aligned_for<Pack<T, N>>(source)) {
    return *reinterpret_cast<const Pack<T, N>*>(source);
  }
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = i < count ? source[i * stride] : T{};
  return pack;
}

template <int N, class T>
__device__ inline void store_pack(T* target, const Pack<T, N> pack, int count = N, i64 stride = 1) {
  if (stride == 1 && count == N && is_aligned_for<Pack<T, N>>(target)) {
    *reinterpret_cast<Pack<T, N>*>(target) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < count) target[i * stride] = pack[i];
  }
}

__device__ inline void prefetch_to_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

__device__ inline void prefetch_to_l1(const void* source) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

// A butterfly shuffle: every lane gets the result for its aligned group of LANES lanes.
template <int LANES = WARP, class T, class Combine>
__device__ inline T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    value = combine(value, T(__shfl_xor_sync(ALL_LANES, +value, distance)));
  }
  return value;
}

template <int LANES = WARP, class T>
__device__ inline T warp_sum(T value) {
  return warp_reduce<LANES>(value, [](T a, T b) { return a + b; });
}

constexpr bool HAS_DEPENDENT_LAUNCH = __CUDA_ARCH__ >= 900;

// The two halves of `await_previous_kernel`, for a kernel that knows a better moment for the second.
__device__ inline void await_previous_grid() {
  if constexpr (HAS_DEPENDENT_LAUNCH) asm volatile("griddepcontrol.wait;" ::: "memory");
}
__device__ inline void launch_next_grid() {
  if constexpr (HAS_DEPENDENT_LAUNCH) asm volatile("griddepcontrol.launch_dependents;");
}

// Programmatic dependent launch: a kernel may start while the one before it still runs. Until a thread has
// called this, it may read only weights and the parameter block, and write only shared memory. Every block
// calls it, even one that has no work: otherwise a third kernel could overlap the first.
__device__ inline void await_previous_kernel() {
  await_previous_grid();
  launch_next_grid();
}

// For grid-stride loops.
__device__ inline i64 thread_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 thread_count() { return i64(gridDim.x) * blockDim.x; }
