// Wrappers for mma.sync, ldmatrix and cp.async, and 3xTF32, for every architecture from sm_75 on.
//
// A fragment is an 8x8 matrix of 16-bit values in one register of each lane: lane 4r + c holds columns 2c and
// 2c + 1 of row r. A float accumulator has the same layout, in two registers.
#pragma once

#include "common.cuh"

template <class T>
constexpr bool has_tensor_cores = is_same<T, f16> || (is_same<T, bf16> && __CUDA_ARCH__ >= 800);

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts copying 16 aligned bytes from global to shared memory. Only the first `bytes` are read, and the rest
// become zero. The source of an empty copy may be any address. Before sm_80 the copy is made at once.
template <class T>
__device__ inline void copy_async(T* target, const T* source, int bytes = 16) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(__cvta_generic_to_global(source)), "r"(bytes)
               : "memory");
#else
  constexpr int COUNT = 16 / sizeof(T);
  *reinterpret_cast<Pack<T, COUNT>*>(target) = load_pack<COUNT>(source, bytes / sizeof(T));
#endif
}

// Closes a group of this thread's copies. An empty group counts too.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest PENDING. Other threads see the data after a barrier.
template <int PENDING = 0>
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Loads four fragments (ldmatrix). Lane 8m + r gives the 16-byte-aligned address of row r of matrix m.
template <bool TRANSPOSE = false>
__device__ inline void load_matrices(u32 (&matrices)[4], const void* row) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Rounds a lane's two columns of an accumulator into its register of a 16-bit matrix.
template <class Half>
__device__ inline u32 pack_halves(float even, float odd) {
  if constexpr (is_same<Half, f16>) {
    const __half2_raw pair = __floats2half2_rn(even, odd);
    return pair.x | u32(pair.y) << 16;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(even, odd);
    return pair.x | u32(pair.y) << 16;
  }
}

// Rounds fragments of floats to TF32. Tensor cores would truncate their last 13 bits.
__device__ inline void round_to_tf32(u32 (&matrices)[4]) {
#pragma unroll
  for (u32& bits : matrices) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
}

// C (16x8) += A (16x16) B (16x8). `top` and `bottom` are C's rows 0 to 7 and 8 to 15. A's four matrices go
// down and then across. B's two are transposed: their rows are C's columns. Floats are taken as TF32,
// from sm_80 on, and their K is 8.
template <class T>
__device__ inline void mma(float (&top)[2], float (&bottom)[2], const u32 (&a)[4], u32 b_near, u32 b_far) {
  static_assert(has_tensor_cores<T> || is_same<T, float>);
  if constexpr (is_same<T, float>) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_near), "r"(b_far));
  } else if constexpr (__CUDA_ARCH__ < 800) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
          : "r"(a[2 * step]), "r"(a[2 * step + 1]), "r"(step ? b_far : b_near));
    }
  } else if constexpr (is_same<T, f16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_near), "r"(b_far));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_near), "r"(b_far));
  }
}

// An instruction's name must be a literal, so the types are chosen around it.
#define WITH_TYPES(shape, ...)                                                   \
  if constexpr (is_same<A, i8> && is_same<B, i8>) {                              \
    asm("mma.sync.aligned." shape ".row.col.s32.s8.s8.s32 " __VA_ARGS__);        \
  } else if constexpr (is_same<A, i8>) {                                         \
    asm("mma.sync.aligned." shape ".row.col.s32.s8.u8.s32 " __VA_ARGS__);        \
  } else if constexpr (is_same<B, i8>) {                                         \
    asm("mma.sync.aligned." shape ".row.col.s32.u8.s8.s32 " __VA_ARGS__);        \
  } else {                                                                       \
    asm("mma.sync.aligned." shape ".row.col.s32.u8.u8.s32 " __VA_ARGS__);        \
  }

// C (16x8) += A (16x32) B (32x8), for int8 or uint8 operands, ordered as for `mma`. The sums wrap around.
template <class A, class B>
__device__ inline void mma_int8(u32 (&top)[2], u32 (&bottom)[2], const u32 (&a)[4], u32 b_near, u32 b_far) {
#if __CUDA_ARCH__ >= 800
  WITH_TYPES("m16n8k32", "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
             : "+r"(top[0]), "+r"(top[1]), "+r"(bottom[0]), "+r"(bottom[1])
             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_near), "r"(b_far))
#else
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    u32(&half)[2] = quarter % 2 ? bottom : top;
    WITH_TYPES("m8n8k16", "{%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(half[0]), "+r"(half[1])
               : "r"(a[quarter]), "r"(quarter / 2 ? b_far : b_near))
  }
#endif
}
#undef WITH_TYPES

// 3xTF32: float32's accuracy on tensor cores. An operand is the sum of a high and a low TF32 part, and a
// product is that of the high parts plus the two cross terms.
//
// Both parts are scaled up, which costs nothing and makes those of a subnormal operand normal numbers. In
// return, an operand from 2^92 on or a product from 2^82 on overflows. That, an infinity and a NaN all leave
// a sum that is not finite, which the caller must compute again on CUDA cores. Finite sums are right.
constexpr float SPLIT_TF32_SCALE = 0x1p23f;

template <int N>
struct SplitTf32 {
  u32 high[N], low[N];
};

// Veltkamp's splitting, of the bits of floats. The tensor core cuts at most one bit off the low part.
template <int N>
__device__ inline SplitTf32<N> split_tf32(const u32 (&bits)[N]) {
  SplitTf32<N> parts;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float x = __uint_as_float(bits[i]);
    const float high = fmaf(x, -8192 * SPLIT_TF32_SCALE, __fmul_rn(x, 8193 * SPLIT_TF32_SCALE));
    parts.high[i] = __float_as_uint(high);
    parts.low[i] = __float_as_uint(fmaf(x, SPLIT_TF32_SCALE, -high));
  }
  return parts;
}

// As `mma<float>`, with B's registers at `first` and `first + 1`. Tensor cores truncate their sums, and that
// bias would grow with K. So they start from zero, the small terms first, and CUDA cores keep the totals.
template <int N>
__device__ inline void mma_3xtf32(float (&top)[2], float (&bottom)[2], const SplitTf32<4>& a,
                                  const SplitTf32<N>& b, int first = 0) {
  constexpr float UNSCALE = 1 / (SPLIT_TF32_SCALE * SPLIT_TF32_SCALE);
  float upper[2] = {}, lower[2] = {};
  mma<float>(upper, lower, a.low, b.high[first], b.high[first + 1]);
  mma<float>(upper, lower, a.high, b.low[first], b.low[first + 1]);
  mma<float>(upper, lower, a.high, b.high[first], b.high[first + 1]);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    top[i] = fmaf(upper[i], UNSCALE, top[i]);
    bottom[i] = fmaf(lower[i], UNSCALE, bottom[i]);
  }
}
